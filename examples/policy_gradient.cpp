// Teaches a model to add, by group-relative policy gradients:
//   build/bin/policy_gradient MODEL SAMPLER_MESH TRAINER_MESH STEPS LEARNING_RATE
// It samples on one mesh and trains on the other, in bf16. Each step prints the mean reward, and
// how many of the sampler's log-probabilities the trainer recomputed to the bit.

#include <cmath>
#include <functional>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include <tpkit/all.hpp>

using tpkit::Index;
using Model = tpkit::Decoder<tpkit::AnyCommunicator<tpkit::cpu::Device>>;

constexpr Index questions = 8;      // In each step.
constexpr Index group = 8;          // The replies to each question.
constexpr Index prompt_tokens = 5;  // Such as 1 3 + 5 =
constexpr Index reply_tokens = 2;

struct Episode {
  std::vector<Index> ids;     // The prompt, and then the reply.
  std::vector<Index> answer;  // The right reply.
  std::vector<float> log_probabilities{};

  /// The share of the reply's digits that are right.
  double reward() const {
    return std::inner_product(answer.rbegin(), answer.rend(), ids.rbegin(), 0.0, std::plus{},
                              std::equal_to{}) /
           reply_tokens;
  }
};

/// `group` copies of each of the step's questions. A digit, + and = are one token each.
std::vector<Episode> ask(const tpkit::Config& vocabulary, Index step) {
  const auto ids_of = [&](const std::string& text) {
    std::vector<Index> ids;
    for (const char letter : text) ids.push_back(vocabulary.size({&letter, 1}, 0).value_or(-1));
    return ids;
  };
  tpkit::Random random(static_cast<std::uint64_t>(step));
  std::vector<Episode> episodes;
  for (Index question = 0; question < questions; ++question) {
    const Index a = random.integer({10, 20});
    const Index b = random.integer({1, 10});
    episodes.insert(
        episodes.end(), group,
        {ids_of(std::to_string(a) + '+' + std::to_string(b) + '='), ids_of(std::to_string(a + b))});
  }
  return episodes;
}

/// Adds a reply to each episode. All ranks get all replies.
void sample(const Model& sampler, std::vector<Episode>& episodes, Index step) {
  tpkit::SequenceCache cache = sampler.sequence_cache();
  std::vector<tpkit::SequenceStep> parts;
  for (const Episode& episode : episodes) {
    const auto seed = static_cast<std::uint64_t>(step * questions * group) + parts.size();
    parts.push_back({cache.add(), episode.ids, tpkit::Sampling{.temperature = 1, .seed = seed}});
  }
  for (Index token = 0; token < reply_tokens; ++token) {
    const std::vector<tpkit::NextToken> next = sampler.next(parts, cache);
    for (std::size_t i = 0; i < parts.size(); ++i) {
      parts[i].ids = {next[i].id};
      episodes[i].ids.push_back(next[i].id);
      episodes[i].log_probabilities.push_back(next[i].log_probability);
    }
  }
}

/// How much better than the others of its group the episode in `row` is, in standard deviations.
double advantage(const std::vector<Episode>& episodes, Index row) {
  double mean = 0;
  double variance = 0;
  const std::span others(episodes.begin() + row / group * group, group);
  for (const Episode& other : others) mean += other.reward() / group;
  for (const Episode& other : others) variance += std::pow(other.reward() - mean, 2) / group;
  return (episodes.begin()[row].reward() - mean) / (std::sqrt(variance) + 1e-4);
}

/// Adds the policy gradient to the model's parameters. Returns how many log-probabilities this
/// rank found equal to the sampler's, and how many it did not.
std::vector<Index> learn(const Model& policy, const std::vector<Episode>& episodes) {
  std::vector<Index> ids;
  std::vector<Index> labels;
  for (const Episode& episode : episodes) {
    ids.insert(ids.end(), episode.ids.begin(), episode.ids.end());
    labels.insert(labels.end(), prompt_tokens, -100);
    labels.insert(labels.end(), episode.ids.begin() + prompt_tokens, episode.ids.end());
  }
  std::vector<Index> counts(2);
  const auto loss = [&](const tpkit::ScoredLabels& reply) {
    const std::vector<float>& now = reply.log_probabilities;
    const auto slope = static_cast<float>(-advantage(episodes, reply.row) / (questions * group));
    for (std::size_t i = 0; i < now.size() && policy.mesh().replica().rank() == 0; ++i)
      ++counts[now[i] == episodes.begin()[reply.row].log_probabilities[i] ? 0 : 1];
    return tpkit::LossTerm{slope * std::reduce(now.begin(), now.end()),
                           std::vector(now.size(), slope)};
  };
  const tpkit::Shape shape{questions * group, prompt_tokens + reply_tokens};
  // Replicas take whole microbatches, so two of those give each of two replicas one.
  policy.backward_with(loss, {tpkit::from_values(ids, shape)}, tpkit::from_values(labels, shape),
                       {.microbatch_tokens = shape.count() / 2});
  return counts;
}

int main(int argc, char** argv) try {
  if (argc != 6)
    throw tpkit::Error(
        "usage: policy_gradient MODEL SAMPLER_MESH TRAINER_MESH STEPS LEARNING_RATE");
  const tpkit::Checkpoint weights(argv[1]);
  const tpkit::Config vocabulary = tpkit::Config::read(tpkit::Path(argv[1]) / "vocab.json");
  const tpkit::MeshShape sampling = tpkit::MeshShape::parse(argv[2]);
  const tpkit::MeshShape training = tpkit::MeshShape::parse(argv[3]);
  const Index steps = std::stoll(argv[4]);
  const tpkit::AdamW adamw{.learning_rate = std::stod(argv[5])};

  return tpkit::cpu::run(sampling.ranks(), [&](const tpkit::cpu::Communicator& world) {
    const tpkit::ModelOptions bf16{.dtype = tpkit::DType::bf16};
    const Model sampler(tpkit::Mesh(world, sampling, {.exact = true}), weights, bf16);
    const Model policy(tpkit::Mesh(world, training, {.exact = true}), weights, bf16);
    tpkit::Trainer trainer(policy.mesh(), policy.parameters(), weights,
                           {.adamw = adamw, .max_gradient_norm = 1});
    const tpkit::WeightMover mover(world, &trainer, sampler.parameters());

    for (Index step = 0; step < steps; ++step) {
      std::vector<Episode> episodes = ask(vocabulary, step);
      sample(sampler, episodes, step);
      const tpkit::Tensor own_counts = tpkit::from_values(learn(policy, episodes));
      trainer.step();
      mover.move();

      const auto counts = tpkit::to_values<Index>(all_reduce(world, own_counts));
      double reward = 0;
      for (const Episode& episode : episodes) reward += episode.reward() / (questions * group);
      if (world.rank() != 0) continue;
      std::cout << "step " << step + 1 << ": reward " << reward
                << ", log-probabilities: " << counts[0] << " equal, " << counts[1] << " not\n"
                << std::flush;
    }
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
