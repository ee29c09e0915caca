#include <numeric>

#include "support/counting_world.hpp"
#include "support/training.hpp"

namespace tests {
namespace {

constexpr Tolerance tolerance{.of_largest = 1e-4};

/// A fixture's decoder, with its inputs and transformers' answers.
struct Loaded {
  Loaded(const Mesh<World>& mesh, const std::string& name)
      : folder(fixture("families") / name),
        model(mesh, checkpoint, read_decoder(checkpoint, decoder_families())) {}

  TensorMap tensors(const std::string& name) const {
    return read_safetensors(folder / (name + ".safetensors")).tensors;
  }

  Path folder;
  Checkpoint checkpoint{folder};
  Decoder<World> model;
  Tensor ids = tensors("case").at("input_ids");
  TensorMap want = tensors("expected");
};

void on_some_meshes(const std::function<void(const Mesh<World>&)>& check) {
  on_meshes({"tp=1", "tp=3", "ring=3", "sp=2,ring=2", "pp=3,tp=2"}, check);
}

/// What transformers' filters leave of softmax(logits / temperature), in float64.
std::vector<double> probabilities(const std::vector<double>& logits, const Sampling& sampling) {
  std::vector<std::size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater{}, [&](std::size_t word) { return logits[word]; });
  if (sampling.top_k > 0) order.resize(std::min(order.size(), detail::to_size(sampling.top_k)));
  double all = 0;
  for (const std::size_t word : order) all += std::exp(logits[word] / sampling.temperature);
  std::vector<double> kept(logits.size());
  double total = 0;
  for (const std::size_t word : order) {
    total += kept[word] = std::exp(logits[word] / sampling.temperature) / all;
    if (total >= sampling.top_p) break;
  }
  for (double& share : kept) share /= total;
  return kept;
}

struct CountingDownloads : cpu::Device {
  Tensor download(const Tensor& tensor) const {
    ++*count;
    return cpu::Device::download(tensor);
  }

  std::shared_ptr<int> count = std::make_shared<int>();
};

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("steps of any length give transformers' logits, in chunks of any size") {
    on_some_meshes([](const Mesh<World>& mesh) {
      for (const char* name : {"qwen3", "gemma3"}) {
        const Loaded loaded(mesh, name);
        const Tensor logits = loaded.want.at("logits");
        for (const Index chunk : {1, 1024}) {
          DecoderCache cache = loaded.model.cache({.chunk = chunk});
          for (const Range part : {Range{0, 7}, {7, 8}, {8, 11}}) {
            CHECK(compare(loaded.model.step({loaded.ids.slice(1, part)}, cache),
                          logits.select(1, part.stop - 1), tolerance));
          }
          cache.truncate(0);
          CHECK(compare(loaded.model.forward({loaded.ids}, cache), logits, tolerance));
          CHECK(cache.length() == 11);
        }
      }
    });
  }

  TEST_CASE("a cache remembers masks and packed sequences from step to step") {
    on_some_meshes([](const Mesh<World>& mesh) {
      const Loaded loaded(mesh, "gemma3");
      const Tensor mask = loaded.tensors("padded_case").at("attention_mask");
      DecoderCache cache = loaded.model.cache();
      loaded.model.step({loaded.ids.slice(1, {0, 2}), mask.slice(1, {0, 2})}, cache);
      Tensor ids = loaded.model.next({loaded.ids.slice(1, {2, 11}), mask.slice(1, {2, 11})}, cache);
      for (Index step = 0; step < 4; ++step, ids = loaded.model.next({ids}, cache))
        CHECK(compare(ids.select(1, 0), loaded.want.at("padded_greedy").select(1, step)));

      const Tensor positions = loaded.tensors("packed_case").at("position_ids");
      cache.truncate(0);
      for (const Range part : {Range{0, 4}, {4, 7}, {7, 11}}) {
        CHECK(compare(
            loaded.model.forward({loaded.ids.slice(1, part), {}, positions.slice(1, part)}, cache),
            loaded.want.at("packed_logits").slice(1, part), tolerance));
      }
    });
  }

  TEST_CASE("a cache that is cut back goes on as if the rest had never been read") {
    on_some_meshes([](const Mesh<World>& mesh) {
      for (const char* name : {"qwen3", "mistral"}) {
        const Loaded loaded(mesh, name);
        DecoderCache cache = loaded.model.cache({.rewind = 79});
        loaded.model.step({loaded.ids.slice(1, {0, 6})}, cache);
        generate(loaded.model, {loaded.ids}, {.count = 1});  // Another cache is no concern of it.
        for (Index step = 0; step < 80; ++step)
          loaded.model.step({filled({3, 1}, 1, DType::i64)}, cache);
        cache.truncate(6);
        CHECK(compare(loaded.model.forward({loaded.ids.slice(1, {6, 11})}, cache),
                      loaded.want.at("logits").slice(1, {6, 11}), tolerance));
      }
    });
  }

  TEST_CASE("what a cache cannot do is refused on all ranks, and leaves it as it was") {
    on_meshes({"pp=3"}, [](const Mesh<World>& mesh) {
      const Loaded loaded(mesh, "gemma3");
      DecoderCache cache = loaded.model.cache();
      loaded.model.step({filled({3, 80}, 1, DType::i64)}, cache);
      loaded.model.step({filled({3, 2}, 1, DType::i64)}, cache);
      CHECK_FAILS(InvalidArgument, "82 tokens to 7; its windows allow no less than 6",
                  cache.truncate(7));
      CHECK(cache.length() == 82);
      cache.truncate(0);
      loaded.model.step({loaded.ids.slice(1, {0, 10})}, cache);
      CHECK_FAILS(InvalidArgument, "10 tokens to 11", cache.truncate(11));
      CHECK_FAILS(InvalidArgument, "has 1 rows, but the cache holds 3",
                  loaded.model.step({loaded.ids.slice(0, {0, 1})}, cache));
      CHECK_FAILS(InvalidArgument, "top_p must be from 0 to 1, got 2",
                  loaded.model.next({loaded.ids}, cache, {.top_p = 2}));
      CHECK(compare(loaded.model.step({loaded.ids.slice(1, {10, 11})}, cache),
                    loaded.want.at("logits").select(1, 10), tolerance));
    });
  }

  TEST_CASE("a draw is the same on every mesh, and is that of the whole logits") {
    on_meshes({"tp=1", "tp=8", "tp=2,sp=2", "tp=2,ring=2,pp=2"}, [](const Mesh<World>& mesh) {
      const Loaded loaded(mesh, "qwen3");
      const Loaded alone(Mesh(mesh.axis("none"), Plan()), "qwen3");
      for (const Sampling sampling :
           {Sampling{1.5, 0, 1, 7}, {2, 5, 1, 8}, {2, 0, 0.6, 9}, {3, 100, 0.8, 10}}) {
        const Tensor ids = generate(loaded.model, {loaded.ids}, {6, sampling});
        CHECK(!compare(ids, loaded.want.at("greedy").slice(1, {0, 6})));
        DecoderCache cache = alone.model.cache();
        for (Index step = 0; step < 6; ++step) {
          const Tensor logits =
              alone.model.step({step == 0 ? loaded.ids : ids.slice(1, {step - 1, step})}, cache);
          CHECK(compare(choose_words(mesh.device(), logits, sampling, cache.next_positions()),
                        ids.slice(1, {step, step + 1})));
        }
      }
    });
  }

  TEST_CASE("rows end at an end id, and generation stops when all have") {
    on_meshes({"tp=2,pp=2"}, [](const Mesh<World>& mesh) {
      const Loaded loaded(mesh, "qwen3");
      const Tensor greedy = loaded.want.at("greedy");
      const auto word = [&](Index row, Index step) {
        return to_values<Index>(greedy.select(0, row).select(0, step))[0];
      };
      const EndIds end{{word(0, 0), word(1, 2), word(2, 3)}, 99};
      const Tensor got = generate(loaded.model, {loaded.ids}, {.count = 12, .end = end});
      Index longest = 0;
      for (Index row = 0; row < 3; ++row) {
        std::vector<Index> want{word(row, 0)};
        while (!end.contains(want.back())) want.push_back(word(row, std::ssize(want)));
        longest = std::max(longest, std::ssize(want));
        want.resize(detail::to_size(got.size(1)), 99);
        CHECK(to_values<Index>(got.select(0, row)) == want);
      }
      CHECK(got.size(1) == longest);
    });
  }

  TEST_CASE("logits that are not finite are an error on all ranks") {
    on_meshes({"tp=3", "ring=2,pp=2"}, [](const Mesh<World>& mesh) {
      const Checkpoint stored(fixture("families/qwen3"));
      TensorMap weights = stored.tensors();
      const Tensor head = weights["lm_head.weight"] =
          host_clone(weights["lm_head.weight"], DType::f32);
      head.data<float>()[head.count() - 1] = NAN;
      const Decoder model(mesh, Checkpoint(weights), read_decoder(stored, decoder_families()),
                          {DType::f16});
      for (const double temperature : {0.0, 1.0}) {
        CHECK_FAILS(Error,
                    "the logits of row 0 are not finite; f16 overflows easily, try bf16 or f32",
                    generate(model, {filled({1, 2}, 1, DType::i64)}, {1, Sampling{temperature}}));
      }
    });
  }
}

TEST_SUITE("model") {
  TEST_CASE("draws follow the filtered softmax, over rows, positions and seeds") {
    const cpu::Device device;
    const Tensor one_row = Random(3).normal({1, 19}, 1.5);
    constexpr Index rows = 500;
    constexpr Index rounds = 40;
    const Tensor logits = concatenate(device, Tensors(rows, one_row), 0);
    for (Sampling sampling :
         {Sampling{1}, {0.5, 6}, {2, 0, 0.7}, {1.3, 9, 0.85}, {1, 1}, {1, 0, 0}, {1, 50}}) {
      std::vector<double> counts(19);
      for (Index round = 0; round < rounds; ++round) {
        sampling.seed = detail::to_size(round % 5);
        for (const Index word : to_values<Index>(
                 choose_words(device, logits, sampling, std::vector<Index>(rows, round / 5))))
          ++detail::at(counts, word);
      }
      const std::vector<double> want = probabilities(to_values<double>(one_row), sampling);
      for (std::size_t word = 0; word < want.size(); ++word) {
        const double mean = rows * rounds * want[word];
        CHECK(std::abs(counts[word] - mean) <= 4.5 * std::sqrt(mean * (1 - want[word])) + 1e-6);
      }
    }
  }

  TEST_CASE("the lowest of equal words wins, and a logit of -infinity rules a word out") {
    const cpu::Device device;
    const auto choice = [&](const std::vector<float>& logits, const Sampling& sampling) {
      return to_values<Index>(
          choose_words(device, from_values(logits).with_batch(), sampling, {0}))[0];
    };
    CHECK(choice({1, 3, 3, -INFINITY}, {}) == 1);
    CHECK(choice({-INFINITY, -1e30F, -INFINITY}, {1e9, 2, 0.9}) == 1);
    CHECK(choice({1, 1.001F, 1}, {1e-300}) == 1);
    CHECK_FAILS(Error, "not finite", choice({-INFINITY, -INFINITY}, {}));
    CHECK_FAILS(Error, "not finite", choice({0, INFINITY}, {1}));
  }

  TEST_CASE("top-p keeps the likeliest of many words, up to the one that reaches p") {
    for (const double mean : {-30.0, 0.0, 30.0}) {
      const Tensor logits = Random(5).normal({1, 3000}, 3, mean);
      const std::vector<double> values = to_values<double>(logits);
      for (const double top_p : {0.3, 0.9, 0.999}) {
        // With the others ruled out beforehand, each draw must be the same.
        const std::vector<double> shares = probabilities(values, {4, 0, top_p});
        const Tensor kept = host_clone(logits, DType::f32);
        for (std::size_t word = 0; word < shares.size(); ++word) {
          if (shares[word] == 0) kept.data<float>()[word] = -INFINITY;
        }
        const cpu::Device device;
        const auto draws = [&](const Tensor& row, double p) {
          return choose_words(device, concatenate(device, Tensors(100, row), 0), {4, 0, p},
                              std::vector<Index>(100));
        };
        CHECK(compare(draws(logits, top_p), draws(kept, 1)));
      }
    }
  }

  TEST_CASE("a choice waits for the device once") {
    for (const Sampling& sampling :
         {Sampling{}, Sampling{1}, Sampling{1, 3}, Sampling{1, 3, 0.5}}) {
      const CountingDownloads device;
      choose_words(device, Random(1).normal({2, 9}), sampling, {0, 0});
      CHECK(*device.count == 1);
    }
  }

  TEST_CASE("a row that is not finite is named, whatever is drawn for the others") {
    for (const float bad : {NAN, INFINITY}) {
      const Tensor logits = floats({1, 2, 3, 1, bad, 3}, {2, 3});
      CHECK_FAILS(Error, "row 1 are not", choose_words(cpu::Device(), logits, {1, 2, 0.5}, {0, 0}));
    }
  }

  TEST_CASE("a step that samples sends far fewer bytes than the vocabulary has") {
    DecoderSpec spec = qwen3_spec(Config::parse(R"({"vocab_size": 30000, "hidden_size": 8,
        "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 4})",
                                                "the config"));
    const WeightSource shapes = WeightSource::shapes();
    spec.weights(shapes);
    const Checkpoint weights(random_weights(shapes.statement().schema(), 1));
    on_ranks(4, [&](const World& world) {
      const CountingWorld counting{world};
      const Decoder model(Mesh<World>(counting, MeshShape::parse("tp=2,pp=2")), weights, spec);
      for (const Sampling sampling : {Sampling{}, {1, 0, 0.5}, {1, 50, 0.9}}) {
        *counting.sent = 0;
        generate(model, {filled({1, 1}, 1, DType::i64)}, {1, sampling});
        CHECK(*counting.sent < 2000);
      }
    });
  }

  TEST_CASE("end ids come from generation_config.json, and else from config.json") {
    const TemporaryFolder folder;
    write_safetensors(folder / "model.safetensors", {{"a", filled({1}, 0)}});
    folder.write("config.json", R"({"eos_token_id": 2})");
    const auto read = [&] { return EndIds::read(Checkpoint(folder.path())); };
    CHECK((read().ids == std::vector<Index>{2} && read().padding == 2));
    folder.write("generation_config.json", R"({"eos_token_id": null, "pad_token_id": 0})");
    CHECK((read().ids == std::vector<Index>{2} && read().padding == 0));
    folder.write("generation_config.json", R"({"eos_token_id": [7, 0]})");
    CHECK(read().ids == std::vector<Index>{7, 0});
    folder.write("generation_config.json", R"({"eos_token_id": ["</s>"]})");
    CHECK_FAILS(FileError, R"(generation_config.json: eos_token_id is "</s>")", read());
  }
}

}  // namespace tests
