// A decoder with a mixer of a user's own, written with the public names alone.

#include <numeric>

#include "tpkit/all.hpp"

#include "support/meshes.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

/// Mixes tokens by a running mean: h = (h + in(x)) / 2 at each token, and the result is h.
struct RunningMeanSpec {
  Linear weights(const WeightSource& source, Index width) const {
    return source.linear("mean.in_proj", {width, width});
  }
};

template <class Comm>
class RunningMean : public Sublayer {
 public:
  RunningMean(const Mesh<Comm>& mesh, const Linear& weights, DType dtype)
      : mesh_(mesh), in_(mesh, weights, dtype) {}

  Parameters parameters() const override { return in_.parameters(); }

  Tensor forward(const Tensor& x, const SublayerInputs& inputs, LayerState* state) const override {
    const Tensor all = host_clone(all_tokens(mesh_, in_.forward(x), inputs.tokens), DType::f32);
    const Index width = all.size(2);
    std::vector<Tensors> states;
    for (std::size_t number = 0; number < inputs.sequences.size(); ++number) {
      const bool goes_on = state && !state->recurrent.empty() && !state->recurrent[number].empty();
      const Tensor h =
          goes_on ? host_clone(state->recurrent[number][0], DType::f32) : host_zeros({width});
      float* mean = h.data<float>();
      for (const Index token : indices_of({&inputs.sequences[number], 1})) {
        float* value = all.data<float>() + token * width;
        for (Index i = 0; i < width; ++i) value[i] = mean[i] = (mean[i] + value[i]) / 2;
      }
      states.push_back({h});
    }
    if (state) state->recurrent = states;
    return own_tokens(mesh_, all, inputs.tokens);
  }

 private:
  Mesh<Comm> mesh_;
  ReplicatedLinear<Comm> in_;
};

/// A Llama of five blocks, of which those that `is_mean` chooses have that mixer.
DecoderSpec hybrid_spec(const std::function<bool(Index)>& is_mean,
                        StateKind state = StateKind::recurrent) {
  DecoderSpec spec = llama_spec(Config::parse(R"({"vocab_size": 37, "hidden_size": 24,
      "intermediate_size": 19, "num_hidden_layers": 5, "num_attention_heads": 6,
      "num_key_value_heads": 2})",
                                              "the config"));
  spec.edit_block = [=](Index number, BlockSpec& block) {
    if (is_mean(number))
      block.mixer.layer = custom_sublayer<RunningMean, World>(RunningMeanSpec{}, state);
  };
  return spec;
}

Checkpoint seeded_hybrid(const DecoderSpec& spec) {
  const WeightSource source = WeightSource::shapes();
  spec.weights(source);
  return Checkpoint(random_weights(source.statement().schema(), 1));
}

/// The logits of one row by a model that has only running means, in plain float64.
std::vector<double> running_mean_logits(const Checkpoint& weights, const std::vector<Index>& ids) {
  using Row = std::vector<double>;
  const auto values = [&](const std::string& name) {
    return to_values<double>(weights.tensor(name + ".weight"));
  };
  const auto times = [&](const std::string& name, const Row& x) {
    const Row matrix = values(name);
    Row y(matrix.size() / x.size());
    for (std::size_t i = 0; i < matrix.size(); ++i) y[i / x.size()] += matrix[i] * x[i % x.size()];
    return y;
  };
  const auto normed = [&](const std::string& name, Row x) {
    const double square = std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / 24;
    const Row gain = values(name);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] *= gain[i] / std::sqrt(square + 1e-6);
    return x;
  };
  std::vector<Row> means(5, Row(24));
  Row logits;
  for (const Index id : ids) {
    Row x = to_values<double>(weights.tensor("model.embed_tokens.weight").select(0, id));
    for (std::size_t number = 0; number < means.size(); ++number) {
      const std::string block = "model.layers." + std::to_string(number) + '.';
      const Row in = times(block + "mean.in_proj", normed(block + "input_layernorm", x));
      for (std::size_t i = 0; i < x.size(); ++i)
        x[i] += means[number][i] = (means[number][i] + in[i]) / 2;
      const Row second = normed(block + "post_attention_layernorm", x);
      Row gate = times(block + "mlp.gate_proj", second);
      const Row up = times(block + "mlp.up_proj", second);
      for (std::size_t i = 0; i < up.size(); ++i) gate[i] *= up[i] / (1 + std::exp(-gate[i]));
      std::ranges::transform(x, times(block + "mlp.down_proj", gate), x.begin(), std::plus{});
    }
    std::ranges::copy(times("lm_head", normed("model.norm", x)), std::back_inserter(logits));
  }
  return logits;
}

constexpr Tolerance hybrid_tolerance{.of_largest = 1e-4};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("a decoder with a recurrent mixer of a user's own runs and generates on 5 ranks") {
    const DecoderSpec spec = hybrid_spec([](Index) { return true; });
    const Checkpoint weights = seeded_hybrid(spec);
    std::vector<Index> ids{3, 36, 0, 17, 17, 8, 21};
    const Tensor prompt = from_values(ids, {1, 7});
    const Tensor logits = from_values(running_mean_logits(weights, ids), {1, 7, 37});
    for (int step = 0; step < 6; ++step) {
      const std::vector<double> all = running_mean_logits(weights, ids);
      ids.push_back(std::max_element(all.end() - 37, all.end()) - (all.end() - 37));
    }
    on_meshes({"tp=1", "tp=5", "sp=5", "ring=5", "pp=5"}, [&](const Mesh<World>& mesh) {
      const Decoder model(mesh, weights, spec);
      CHECK(compare(model.forward({prompt}), logits, hybrid_tolerance));
      CHECK(compare(generate(model, {prompt}, {.count = 6}),
                    from_values(ids, {1, 13}).slice(1, {7, 13})));
    });
  }

  TEST_CASE("recurrent blocks and attention share a cache, which can then only be emptied") {
    const DecoderSpec spec = hybrid_spec([](Index number) { return number == 3; });
    const Checkpoint weights = seeded_hybrid(spec);
    const Tensor ids = Random(2).integers({2, 11}, {0, 37});
    const Tensor mask = host_clone(filled({2, 11}, 1), DType::i64);
    mask.select(0, 1).data<Index>()[0] = 0;
    const Tensor positions = from_values(indices_of(Ranges{{0, 11}}), {1, 11});
    on_meshes({"tp=5", "ring=5", "pp=5"}, [&](const Mesh<World>& mesh) {
      const Decoder model(mesh, weights, spec);
      const Tensor whole = model.forward({ids, mask, positions});
      DecoderCache cache = model.cache({.chunk = 1});
      const auto check_part = [&](Range part) {
        const Tensor got = model.forward(
            {ids.slice(1, part), mask.slice(1, part), positions.slice(1, part)}, cache);
        CHECK(compare(got, whole.slice(1, part), hybrid_tolerance));
      };
      check_part({0, 7});
      CHECK(cache.earliest_cut() == 7);
      CHECK_FAILS(InvalidArgument, "a recurrent state can only be emptied", cache.truncate(6));
      check_part({7, 11});
      cache.truncate(0);
      check_part({0, 3});
    });
  }
}

TEST_SUITE("models") {
  TEST_CASE("a fork takes a recurrent state along, and the two then go their own ways") {
    const DecoderSpec spec = hybrid_spec([](Index number) { return number % 2 == 1; });
    on_ranks(1, [&](const World& world) {
      const Decoder model(Mesh(world, Plan()), seeded_hybrid(spec), spec);
      SequenceCache cache = model.sequence_cache();
      const Sequence parent = cache.add();
      model.next({{parent, {3, 1, 4}}}, cache);
      CHECK_FAILS(InvalidArgument, "can only be emptied", cache.fork(parent, 2));
      const Sequence child = cache.fork(parent);
      model.next({{parent, {1}}}, cache);
      CHECK(compare(model.step({{child, {9, 2}}, {parent, {5}}}, cache),
                    model.last_logits({from_values<Index>({3, 1, 4, 9, 2, 3, 1, 4, 1, 5}, {2, 5})}),
                    hybrid_tolerance));
    });
  }

  TEST_CASE("a sublayer that hides its state, or a plan for one, is refused") {
    const DecoderSpec spec = hybrid_spec([](Index) { return true; }, StateKind::none);
    CHECK_FAILS(InvalidArgument, "edit_block",
                estimate(planned_outline(spec, WeightSource::shapes(), DType::f32), Plan()));
    on_ranks(1, [&](const World& world) {
      const Decoder model(Mesh(world, Plan()), seeded_hybrid(spec), spec);
      CHECK_FAILS(InvalidArgument, "must say StateKind::recurrent",
                  generate(model, {host_zeros({1, 2}, DType::i64)}, {.count = 1}));
    });
  }
}

}  // namespace tests
