#include "tpkit/layers/cross_attention.hpp"

#include "layers/attention_trial.hpp"
#include "support/differences.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// Cross-attention to a projected text, with its sizes drawn at random.
struct CrossTrial {
  /// `norm_span` is 0 for no q/k norms, 1 for one head, and 2 for all heads.
  CrossTrial(Random& random, int norm_span) : head_dim(random.integer({2, 7})) {
    const Index kv = head_dim * random.integer({1, 4});
    const Index inner = kv * random.integer({1, 3});
    const Index width = random.integer({2, 9});
    const Index context_width = random.integer({2, 9});
    const Index batch = random.integer({1, 4});
    x = random.normal({batch, random.integer({1, 12}), width});
    text = random.normal({batch, random.integer({4, 9}), 3});
    key_mask =
        tabulate(text.shape().spliced(2, 1, {}), [](Index i) { return i % 4 != 1; }, DType::u8);
    seed = random.normal(x.shape());
    const auto add_linear = [&](const std::string& name, Index outputs, Index inputs) {
      tensors[name + ".weight"] = random.normal({outputs, inputs}, 0.4);
      if (name != "k") tensors[name + ".bias"] = random.normal({outputs}, 0.2);
    };
    add_linear("text", context_width, 3);
    add_linear("q", inner, width);
    add_linear("k", kv, context_width);
    add_linear("v", kv, context_width);
    add_linear("out", width, inner);
    if (norm_span == 0) return;
    tensors["q_norm.weight"] = random.normal({norm_span == 1 ? head_dim : inner}, 0.2);
    tensors["k_norm.weight"] = random.normal({norm_span == 1 ? head_dim : kv}, 0.2);
  }

  static Tensor find(const TensorMap& all, const std::string& name) {
    return all.contains(name) ? all.at(name) : Tensor{};
  }

  Linear linear(const std::string& name) const {
    return {.weight = tensors.at(name + ".weight"),
            .bias = find(tensors, name + ".bias"),
            .name = name};
  }

  AttentionWeights weights() const {
    const auto norm = [&](const std::string& name) {
      return NormWeights{.weight = find(tensors, name + ".weight"), .name = name, .gain_offset = 1};
    };
    return {linear("q"), linear("k"), linear("v"),    linear("out"),
            head_dim,    false,       norm("q_norm"), norm("k_norm")};
  }

  /// The output in float64, with other values for the tensors.
  Tensor reference(const TensorMap& with) const {
    const auto apply = [&](const std::string& name, const Tensor& input) {
      return float64::linear(input, with.at(name + ".weight"), find(with, name + ".bias"));
    };
    const auto heads = [&](const std::string& name, const Tensor& input) {
      Tensor y = apply(name, input);
      if (const Tensor gain = find(with, name + "_norm.weight")) {
        y = float64::times(float64::normalize(y, gain.count(), 1e-5F),
                           float64::plus(gain, filled({1}, 1)));
      }
      return y.unflatten(-1, {y.size(-1) / head_dim, head_dim});
    };
    const Tensor context = apply("text", text);
    const Rows<const std::uint8_t> shown(key_mask);
    const Tensor mixed =
        float64::attention(heads("q", x), heads("k", context), heads("v", context),
                           [&](Index batch, Index, Index key) { return shown[batch][key] != 0; });
    return apply("out", mixed.flatten(-2, -1));
  }

  void check_gradients(const TensorMap& got) const {
    Tensors values;
    Tensors gradients;
    for (const auto& [name, gradient] : got) {
      values.push_back(tensors.at(name));
      gradients.push_back(gradient);
    }
    check_differences(values, seed, gradients, [&](const Tensors& moved) {
      TensorMap with = tensors;
      auto next = moved.begin();
      for (const auto& entry : got) with[entry.first] = *next++;
      return reference(with);
    });
  }

  Index head_dim;
  Tensor x;
  Tensor text;
  Tensor key_mask;
  Tensor seed;  // The output's gradient.
  TensorMap tensors;
};

/// With a `frozen` text projection, the context is on no tape.
void check_trial(const Mesh<World>& mesh, const CrossTrial& trial, bool frozen) {
  const ReplicatedLinear project(mesh, trial.linear("text"));
  const CrossAttention layer(mesh, trial.weights());
  Trainer trainer(mesh, frozen ? layer.parameters() : parameters_of(project, layer),
                  Checkpoint(trial.tensors));
  const Range rows = mesh.rows(trial.x.size(0));
  const TokenShare tokens = mesh.tokens(trial.x.size(1));
  const auto own = [&](const Tensor& whole) {
    return contiguous(mesh.device(), own_tokens(mesh, whole.slice(0, rows), tokens));
  };

  const Tape tape(mesh.device());
  const Tensor text = trial.text.slice(0, rows);
  const Tensor y = layer.forward(tape.constant(own(trial.x)), tokens,
                                 project.forward(frozen ? text : tape.constant(text)),
                                 trial.key_mask.slice(0, rows));
  CHECK(compare(all_tokens(mesh, y.detached(), tokens),
                trial.reference(trial.tensors).slice(0, rows), near_float64));
  tape.backward({y}, {own(trial.seed)});
  const TensorMap gradients = trainer.gradients();
  if (mesh.world().rank() != 0) return;
  CHECK(gradients.size() == trial.tensors.size() - (frozen ? 2 : 0));
  trial.check_gradients(gradients);
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("cross-attention, and its gradients under a trainer, match float64") {
    on_meshes({"tp=1", "tp=2", "tp=5", "sp=3", "ring=4", "tp=2,sp=2,ring=2", "tp=3,sp=2",
               "dp=2,tp=2", "fsdp=2,tp=2,ring=2"},
              [](const Mesh<World>& mesh) {
                Random random(detail::to_size(mesh.world().size()));
                for (int number = 0; number < 6; ++number) {
                  INFO("trial ", number);
                  check_trial(mesh, CrossTrial(random, number % 3), number == 2);
                }
              });
  }

  TEST_CASE("cross-attention takes unequal shares, no batch, no mask and an empty context") {
    on_ranks(4, [](const World& world) {
      Random random(1);
      for (int number = 0; number < 9; ++number) {
        const Mesh mesh(world, random_plan(random, 4), {.overlap_rows = 1});
        CrossTrial trial(random, number % 3);
        if (number == 5) trial.text = trial.text.slice(1, {});
        trial.key_mask = filled(trial.key_mask.shape(), 1, DType::u8);
        const TokenShare tokens = mesh.tokens(trial.x.size(1));
        const Tensor context =
            ReplicatedLinear(mesh, trial.linear("text")).forward(trial.text.select(0, 0));
        const Tensor y =
            CrossAttention(mesh, trial.weights())
                .forward(own_tokens(mesh, trial.x.select(0, 0), tokens), tokens, context);
        CHECK(compare(all_tokens(mesh, y, tokens), trial.reference(trial.tensors).select(0, 0),
                      near_float64));
      }
    });
  }

  TEST_CASE("attention layers refuse masks and contexts that make no sense") {
    on_meshes({"tp=1"}, [](const Mesh<World>& mesh) {
      const Linear square{filled({4, 4}, 0)};
      AttentionWeights weights{square, square, square, square, 2};
      CHECK_FAILS(InvalidArgument, "the input is f32 [1, 3, 4] and the context f32 [2, 5, 4]",
                  CrossAttention(mesh, weights)
                      .forward(filled({1, 3, 4}, 0), mesh.tokens(3), filled({2, 5, 4}, 0)));
      weights.window = 3;
      CHECK_FAILS(InvalidArgument, "cannot be causal or have a window",
                  CrossAttention(mesh, weights));
      CHECK_FAILS(InvalidArgument, "a window of 3 keys needs causal", Attention(mesh, weights));
    });
  }
}

}  // namespace tests
