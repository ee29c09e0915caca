#include "tpkit/cpu/run.hpp"
#include "tpkit/layers/block.hpp"
#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/models/h3/final_layer.hpp"

#include "layers/attention_trial.hpp"

namespace tests {
namespace {

Mesh<World> tensor_parallel(const World& world) { return {world, MeshShape{{"tp", world.size()}}}; }
Mesh<World> alone(const World& world) { return {world.split(world.rank(), 0), Plan()}; }

/// A layer's whole output for a whole input.
Tensor run_whole(const Mesh<World>& mesh, const auto& layer, const Tensor& x) {
  const TokenShare tokens = mesh.tokens(x.size(-2));
  return all_tokens(mesh, layer.forward(own_tokens(mesh, x, tokens), tokens), tokens);
}

Tensor run_row_parallel(const Mesh<World>& mesh, const Linear& whole, const Tensor& x) {
  const RowParallelLinear layer(mesh, whole, x.dtype());
  const TokenShare tokens = mesh.tokens(x.size(-2));
  return all_tokens(mesh, layer.forward(x.slice(-1, layer.inputs()), tokens), tokens);
}

}  // namespace

TEST_SUITE("models") {
  TEST_CASE("at ten times the tokens a block takes ten times the memory, and no more") {
    for (const char* axis : {"tp", "sp", "ring"}) {
      const auto peak = [&](Index tokens) {
        Index bytes = 0;
        cpu::run_threads(2, [&](const World& world) {
          const Linear layer{filled({32, 32}, 0)};
          const Mesh mesh(world, MeshShape{{axis, 2}});
          const TransformerBlock block(
              mesh, BlockWeights{NormWeights{}, AttentionWeights{layer, layer, layer, layer, 16},
                                 NormWeights{}, MlpWeights{layer, layer, layer}});
          block.forward(filled({1, tokens / 2, 32}, 1), mesh.tokens(tokens));
          if (world.rank() == 0) bytes = world.device().memory_stats().peak_in_use;
        });
        return bytes;
      };
      CHECK(peak(5120) <= 10 * peak(512));
    }
  }

  TEST_CASE("a causal ring gives its ranks equal work") {
    for (const int ranks : {2, 3, 8, 13}) {
      for (const Index tokens : {1000, 4097}) {
        std::vector<double> pairs;
        for (const Ranges& block :
             Plan(MeshShape{{"ring", ranks}}).tokens(0, tokens, TokenOrder::zigzag).ring) {
          double& work = pairs.emplace_back();
          for (const Index position : indices_of(block)) work += static_cast<double>(position + 1);
        }
        CHECK(std::ranges::max(pairs) <= 1.03 * std::ranges::min(pairs));
      }
    }
  }
}

TEST_SUITE("ranks") {
  TEST_CASE("tensor-parallel attention takes its heads from each third of a fused weight") {
    for (const int ranks : {2, 6}) {
      on_ranks(ranks, [](const World& world) {
        Random random(1);
        const Tensor x = random.normal({17, 16});
        const Linear fused{random.normal({168, 16})};
        const std::vector<LinearPart> qkv = unfuse(fused, {56, 56, 56});
        const AttentionWeights weights{qkv[0], qkv[1], qkv[2], random_linear(random, 16, 56), 4};
        const Mesh mesh = tensor_parallel(world);
        const Mesh one = alone(world);
        const Tensor got = run_whole(mesh, Attention(mesh, weights), x);
        CHECK(compare(got, run_whole(one, Attention(one, weights), x), {2e-5, 2e-5}));
        const Tensor parts = apply64(x, fused).reshape({1, 17, 3, 14, 4});
        const Tensor mixed =
            float64::attention(parts.select(2, 0), parts.select(2, 1), parts.select(2, 2));
        CHECK(compare(got, apply64(mixed.reshape({17, 56}), weights.out), near_float64));
      });
    }
  }

  TEST_CASE("tensor-parallel SwiGLU cuts both halves of a fused weight alike") {
    for (const int ranks : {2, 6}) {
      on_ranks(ranks, [](const World& world) {
        Random random(2);
        const Tensor x = random.normal({17, 16});
        const Linear fused{random.normal({448, 16})};
        const std::vector<LinearPart> halves = unfuse(fused, {224, 224});
        const MlpWeights weights{halves[0], halves[1], random_linear(random, 16, 224)};
        const Mesh mesh = tensor_parallel(world);
        const Mesh one = alone(world);
        const Mlp layer(mesh, weights);
        CHECK(layer.features() ==
              detail::at(aligned_balanced_ranges(224, world.size(), 32), world.rank()));
        const Tensor got = run_whole(mesh, layer, x);
        CHECK(compare(got, run_whole(one, Mlp(one, weights), x), {1e-4, 2e-4}));
        const Tensor inner = apply64(x, fused);
        CHECK(compare(got,
                      apply64(float64::swiglu(inner.slice(1, {0, 224}), inner.slice(1, {224, 448})),
                              weights.down),
                      near_float64));
      });
    }
  }

  TEST_CASE("attention and MLP match float64 on random meshes, with and without a KV cache") {
    for (int ranks = 1; ranks <= 8; ++ranks) {
      on_ranks(ranks, [](const World& world) {
        Random random(detail::to_size(world.size()));
        for (int number = 0; number < 30; ++number) {
          const Mesh mesh(world, random_plan(random, world.size()), {.overlap_rows = number % 2});
          const AttentionTrial trial(random);
          INFO("trial ", number, " on ", mesh.plan().mesh());
          const Index count = trial.x.size(1);
          const Attention layer(mesh, trial.weights);
          CHECK(compare(trial.run(mesh, layer, {0, count}, nullptr), trial.want, near_float64));

          KvCache cache;
          std::vector<Tensor> steps;
          while (trial.weights.causal && cache.length() < count) {
            const Index length = std::min(random.integer({1, 9}), count - cache.length());
            steps.push_back(
                trial.run(mesh, layer, Range{0, length}.shifted(cache.length()), &cache));
          }
          if (trial.weights.causal)
            CHECK(compare(concatenate(world.device(), steps, 1), trial.want, near_float64));

          const Linear up = random_linear(random, random.integer({1, 100}), trial.x.size(2));
          const MlpWeights plain{
              {}, up, random_linear(random, 5, up.out_features()), Activation::relu};
          const Tensor inner = float64::zip(apply64(trial.x, up), filled({1}, 0),
                                            [](double a, double b) { return std::max(a, b); });
          CHECK(compare(run_whole(mesh, Mlp(mesh, plain), trial.x), apply64(inner, plain.down),
                        near_float64));
        }
      });
    }
  }

  TEST_CASE("FP8 on the wire stays near float64, in portions or whole") {
    on_ranks(4, [](const World& world) {
      Random random(3);
      for (int number = 0; number < 10; ++number) {
        const MeshShape shape =
            number % 2 == 0 ? MeshShape{{"sp", 4}} : MeshShape{{"tp", 2}, {"sp", 2}};
        const AttentionTrial trial(random);
        const auto run = [&](Index overlap_rows) {
          const Mesh mesh(world, shape, {overlap_rows, true});
          return trial.run(mesh, Attention(mesh, trial.weights), {0, trial.x.size(1)}, nullptr);
        };
        const Tensor whole = run(0);
        CHECK(compare(whole, trial.want, {.of_largest = 0.15}));
        CHECK(!compare(whole, trial.want, near_float64));
        CHECK(compare(run(1), whole, near_float64));
      }
    });
  }

  TEST_CASE("once warm, a block asks for no memory and works out no route") {
    on_ranks(8, [](const World& world) {
      Random random(4);
      const auto layer = [&] { return random_linear(random, 32, 32); };
      const Mesh mesh(world, MeshShape{{"tp", 2}, {"sp", 2}, {"ring", 2}}, {.overlap_rows = 2});
      const TransformerBlock block(
          mesh,
          BlockWeights{NormWeights{}, AttentionWeights{layer(), layer(), layer(), layer(), 4, true},
                       NormWeights{}, MlpWeights{layer(), layer(), layer()}});
      const auto effort = [&] {
        run_whole(mesh, block, filled({1, 37, 32}, 1));
        barrier(world);
        return std::array{world.device().memory_stats().system_allocations,
                          mesh.tp().routes().built(), mesh.sp().routes().built()};
      };
      effort();
      const std::array warm = effort();
      CHECK(std::ranges::count(warm, 0) == 0);
      CHECK(mesh.ring().routes().built() == 0);  // Its passes need none.
      for (int pass = 0; pass < 5; ++pass) CHECK(effort() == warm);
    });
  }

  TEST_CASE("a row-parallel bias is added once") {
    for (const int ranks : {1, 3, 8}) {
      on_ranks(ranks, [](const World& world) {
        const Linear layer{filled({2, 6}, 1), floats({10, 20}, {2})};
        CHECK(compare(run_row_parallel(tensor_parallel(world), layer, filled({3, 6}, 1)),
                      floats({16, 26, 16, 26, 16, 26}, {3, 2})));
      });
    }
  }

  TEST_CASE("bf16 partial sums are rounded once, whatever the rank count") {
    for (const int ranks : {1, 2, 3, 4, 9}) {
      on_ranks(ranks, [](const World& world) {
        for (const auto& [terms, sum] : {std::pair<Index, float>{9, 264}, {4, 260}}) {
          const Tensor x =
              tabulate({1, terms}, [](Index i) { return i == 0 ? 256 : 1; }, DType::bf16);
          CHECK(same_bytes(run_row_parallel(tensor_parallel(world), {filled({1, terms}, 1)}, x),
                           filled({1, 1}, sum, DType::bf16)));
        }
      });
    }
  }

  TEST_CASE("a q/k norm across heads uses every rank's heads") {
    on_ranks(2, [](const World& world) {
      const Range heads = detail::at(balanced_ranges(3, 2), world.rank());
      const Tensor q = floats({1, 1, 1, 1, 4, 4}, {1, 3, 2}).slice(1, heads);
      const Tensor mean_square =
          all_reduce(world, detail::sum_squares(world.device(), q.flatten(1, 2), 6));
      const Tensor got = normalize_and_rotate(world.device(), q,
                                              {filled({heads.size(), 2}, 1), 0, mean_square}, {});
      CHECK(compare(got, filled(q.shape(), world.rank() == 0 ? 0.408248F : 1.632993F),
                    {.absolute = 1e-6}));
    });
  }

  TEST_CASE("a vocabulary that the ranks do not divide is not padded") {
    on_ranks(2, [](const World& world) {
      const Mesh mesh = tensor_parallel(world);
      const TokenShare tokens = mesh.tokens(1);
      for (const Index words : {7, 50257}) {
        const VocabParallelHead head(mesh, Linear{filled({words, 2}, 0)});
        CHECK(head.own_ids().size() == words / 2 + 1 - world.rank());
        const Tensor logits = head.forward(own_tokens(mesh, filled({1, 1, 2}, 1), tokens), tokens);
        CHECK(head.all_logits(logits, tokens).shape() == Shape{1, 1, words});
        CHECK(compare(head.losses(logits, filled({1, 1}, 6, DType::i64), tokens),
                      tabulate({1, 1}, [&](Index) { return std::log(words); }), {1e-6}));
      }
    });
  }

  TEST_CASE("losses in chunks, of only the labels that count, are those of all the logits") {
    Random random(5);
    const Linear weights{random.normal({11, 6}), random.normal({11})};
    const Tensor x = random.normal({2, 7, 6});
    const std::vector<Index> ids{-1, -1, 3, 10, 0, -1, -1, -1, -100, 7, 7, 2, -1, -1};
    std::vector<double> want;
    for (Index row = 0; row < 14; ++row) {
      const std::vector<double> in = to_values<double>(x.flatten(0, 1).select(0, row));
      std::vector<double> logits = to_values<double>(weights.bias);
      double total = 0;
      for (Index id = 0; id < 11; ++id) {
        double& logit = detail::at(logits, id);
        logit = std::inner_product(in.begin(), in.end(),
                                   weights.weight.codes.data<float>() + 6 * id, logit);
        total += std::exp(logit);
      }
      const Index label = detail::at(ids, row);
      want.push_back(label < 0 ? 0 : std::log(total) - detail::at(logits, label));
    }
    on_ranks(6, [&](const World& world) {
      // The first and the last sp member have no label that counts.
      for (const bool exact : {false, true}) {
        const Mesh mesh(world, Plan({{"tp", 2}, {"sp", 3}}, {1, 1, 2, 1, 1, 1}), {.exact = exact});
        const TokenShare tokens = mesh.tokens(7);
        const auto results = [&](Index most_logits) {
          const VocabParallelHead head(mesh, weights);
          const Tape tape(mesh.device());
          const Tensor own = tape.watch(contiguous(mesh.device(), own_tokens(mesh, x, tokens)));
          const Tensor labels = from_values(ids, {2, 7});
          const Tensor losses = most_logits == 0
                                    ? head.losses(head.forward(own, tokens), labels, tokens)
                                    : head.forward_losses(own, labels, tokens, most_logits);
          tape.backward(sum(mesh.device(), losses));
          return Tensors{losses, tape.gradient(own), head.parameters()[0].gradient(),
                         head.parameters()[1].gradient()};
        };
        const Tensors whole = results(0);
        for (const Index most_logits : {1, 14, 1000}) {
          const Tensors got = results(most_logits);
          CHECK(compare(got[0], from_values(want, {2, 7}).slice(1, tokens.gathered[0]),
                        {1e-5, 1e-6}));
          CHECK(to_values<float>(got[0]) == to_values<float>(whole[0]));
          for (std::size_t i = 1; i < got.size(); ++i)
            CHECK(compare(got[i], whole[i], {1e-5, 1e-6}));
        }
      }
    });
  }

  TEST_CASE("an embedding and its tied head work with more ranks than words") {
    on_ranks(5, [](const World& world) {
      const Mesh mesh = tensor_parallel(world);
      const TokenShare tokens = mesh.tokens(4);
      const Tensor table = Random(3).normal({3, 6});
      const VocabParallelEmbedding embedding(mesh, table);
      const Tensor x = embedding.forward(from_values<int>({2, 0, 1, 2}, {1, 4}), tokens);
      const Tensor want = detail::select_rows(table, Ranges{{2, 3}, {0, 3}}).with_batch();
      CHECK(compare(all_tokens(mesh, x, tokens), want));
      const VocabParallelHead head(mesh, embedding);
      CHECK(compare(head.all_logits(head.forward(x, tokens), tokens), float64::linear(want, table),
                    near_float64));
      CHECK_FAILS(InvalidArgument, "input_ids[0, 1] is 3, outside the vocabulary of 3",
                  embedding.forward(from_values<int>({0, 3, 0, 0}, {1, 4}), tokens));
    });
  }

  TEST_CASE("H3's final layer gives whole outputs from each rank's own rows") {
    on_ranks(2, [](const World& world) {
      for (const double size : {0.0, 1.0}) {
        Random random(4);
        const H3FinalWeights weights{{random.normal({1025, 2}, size)},
                                     {random.normal({4})},
                                     random_linear(random, 8, 2, size),
                                     random_linear(random, 3, 4),
                                     random_linear(random, 2, 4)};
        const Tensor x = random.normal({9, 4});
        const std::vector<float> times{0.25F, 0.75F};
        const Segment video{3, 9, 0};
        const Segment audio{0, 3, 1};
        const Mesh mesh(world, MeshShape{{"sp", 2}});
        const TokenShare tokens = mesh.tokens(9);
        const H3FinalLayer layer(mesh, weights);
        const H3Outputs got = layer.forward_sequence_parallel(own_tokens(mesh, x, tokens), tokens,
                                                              times, video, audio);
        const H3Outputs one = H3FinalLayer(alone(world), weights).forward(x, times, video, audio);
        CHECK(compare(got.video, one.video, {1.3e-6, 1e-5}));
        CHECK(compare(got.audio, one.audio, {1.3e-6, 1e-5}));

        const auto expected = [&](Segment segment, Index table_row, const Linear& head) {
          const Tensor both = apply64(weights.time.table.select(0, table_row), weights.modulation);
          const Tensor normed =
              float64::times(float64::normalize(x.slice(0, {segment.start, segment.stop}), 4, 1e-5),
                             weights.norm.weight);
          return apply64(
              float64::plus(float64::plus(normed, float64::times(normed, both.slice(0, {4, 8}))),
                            both.slice(0, {0, 4})),
              head);
        };
        CHECK(compare(got.video, expected(video, 256, weights.video), near_float64));
        CHECK(compare(got.audio, expected(audio, 768, weights.audio), near_float64));
      }
    });
  }
}

}  // namespace tests
