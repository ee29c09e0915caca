#include <atomic>

#include "decoder/small_decoders.hpp"
#include "support/counting_world.hpp"

namespace tests {
namespace {

const std::vector<std::string> sequence_meshes{"tp=1",      "tp=3", "ring=3", "sp=2,ring=2",
                                               "dp=2,tp=2", "pp=5", "fsdp=3", "dp=2,ring=2,pp=2"};

/// Adds, forks, cuts, frees and steps at random. `check` gets each part's logits, and those of the
/// same tokens in a pass of `alone` over the whole sequence.
void use_a_cache_at_random(const Decoder<World>& model, const Decoder<World>& alone, Random random,
                           const std::function<void(const Tensor&, const Tensor&)>& check) {
  SequenceCache cache = model.sequence_cache({.rewind = random.integer({0, 9}),
                                              .chunk = random.integer({9, 90}),
                                              .tokens = random.integer({0, 2}) * 3000});
  std::map<Sequence, std::vector<Index>> all;
  const auto any_sequence = [&] {
    return std::next(all.begin(), random.integer({0, std::ssize(all)}));
  };
  const auto any_cut = [&](Sequence one) {
    const Index earliest = cache.is_recurrent() ? 0 : cache.earliest_cut(one);
    return cache.latest_cut(one, random.integer({earliest, cache.length(one) + 1}));
  };
  for (int round = 0; round < 7; ++round) {
    all[cache.add()];
    const auto parent = any_sequence();
    const Index shared = any_cut(parent->first);
    all[cache.fork(parent->first, shared)].assign(parent->second.begin(),
                                                  parent->second.begin() + shared);
    const auto cut = any_sequence();
    cut->second.resize(detail::to_size(any_cut(cut->first)));
    cache.truncate(cut->first, std::ssize(cut->second));
    while (all.size() > 4) cache.free(all.extract(any_sequence()).key());

    std::vector<SequenceStep> parts;
    for (auto& [sequence, ids] : all) {
      if (random.uniform() < 0.2) continue;
      const Index count = random.uniform() < 0.5 ? 1 : random.integer({1, 110});
      parts.push_back({sequence, drawn_ids(random, count), {}, random.integer({0, count + 1})});
      ids.insert(ids.end(), parts.back().ids.begin(), parts.back().ids.end());
    }
    const Tensor got = model.step(parts, cache);
    Index row = 0;
    for (const SequenceStep& part : parts) {
      const std::vector<Index>& ids = all.at(part.sequence);
      CHECK(cache.token_ids(part.sequence) == ids);
      cache.save_state(part.sequence);
      check(got.slice(0, {row, row + part.logits}),
            alone.forward({one_row(ids)})
                .select(0, 0)
                .slice(0, {std::ssize(ids) - part.logits, std::ssize(ids)}));
      row += part.logits;
    }
    CHECK(got.size(0) == row);
  }
  for (const auto& [sequence, ids] : all) cache.free(sequence);
  CHECK(cache.pages_in_use() == 0);
}

/// Rows of `width` that hold the `sequences`, a row each, with padding anywhere.
DecoderInputs padded_anywhere(Random& random, const std::vector<std::vector<Index>>& sequences,
                              Index width) {
  const Shape shape{std::ssize(sequences), width};
  const DecoderInputs inputs{random.integers(shape, {0, small_vocabulary}),
                             host_zeros(shape, DType::i64)};
  for (Index row = 0; row < shape[0]; ++row) {
    const std::vector<Index>& ids = detail::at(sequences, row);
    for (Index column = 0, done = 0; column < width; ++column) {
      if (random.integer({0, width - column}) >= std::ssize(ids) - done) continue;
      inputs.input_ids.data<Index>()[row * width + column] = detail::at(ids, done++);
      inputs.attention_mask.data<Index>()[row * width + column] = 1;
    }
  }
  return inputs;
}

}  // namespace

TEST_SUITE("ranks") {
  TEST_CASE("sequences that come and go have the logits that each has alone, on every mesh") {
    std::uint64_t seed = 0;
    for (const char* family : {with_full_attention, with_a_window, with_some_windows, with_experts,
                               with_a_delta_net, with_latents, with_shared_keys}) {
      const Checkpoint weights = small_decoder(family);
      for (const std::string& shape : sequence_meshes) {
        ++seed;
        on_meshes({shape}, [&](const Mesh<World>& mesh) {
          INFO(std::string(family));
          const auto [exact, one] = exact_and_alone(mesh);
          use_a_cache_at_random(Decoder(mesh, weights), Decoder(one, weights), Random(seed),
                                [](const Tensor& got, const Tensor& want) {
                                  CHECK(compare(got, want, {.of_largest = 1e-4}));
                                });
          const ModelOptions narrow{.dtype = DType::bf16};
          use_a_cache_at_random(
              Decoder(exact, weights, narrow), Decoder(one, weights, narrow), Random(seed + 100),
              [](const Tensor& got, const Tensor& want) { CHECK(same_bytes(got, want)); });
        });
      }
    }
  }

  TEST_CASE("a step of sequences gives transformers' ids and log-probabilities") {
    on_meshes({"tp=1", "tp=3,sp=2", "dp=2,pp=2"}, [](const Mesh<World>& mesh) {
      for (const std::string family : {"families/gemma3", "families/qwen2"}) {  // A dynamic rope.
        const Decoder model(mesh, Checkpoint(fixture(family)));
        const Tensor ids = fixture_tensors(family + "/case").at("input_ids");
        const TensorMap want = fixture_tensors(family + "/expected");
        SequenceCache cache = model.sequence_cache({.tokens = 256});
        std::vector<SequenceStep> parts{{cache.add(), {1, 2, 3}}};  // It asks for no token.
        for (Index row = 0; row < 3; ++row)
          parts.push_back({cache.add(), to_values<Index>(ids.select(0, row)), Sampling{}});
        for (Index step = 0; step < 12; ++step) {
          const std::vector<NextToken> got = model.next(parts, cache);
          REQUIRE(got.size() == 3);
          parts.resize(1);
          for (Index row = 0; row < 3; ++row) {
            const NextToken& token = detail::at(got, row);
            CHECK(token.id ==
                  to_values<Index>(want.at("greedy").select(0, row).select(0, step))[0]);
            parts.push_back({token.sequence, {token.id}, Sampling{}});
            if (step > 0) continue;
            const auto logits = to_values<double>(want.at("logits").select(0, row).select(0, 10));
            double total = 0;
            for (const double logit : logits)
              total += std::exp(logit - detail::at(logits, token.id));
            CHECK(std::abs(token.log_probability + std::log(total)) < 1e-4);
          }
        }
      }
    });
  }

  TEST_CASE("each sequence of a step is sampled as it would be alone") {
    const Checkpoint weights = small_decoder(with_full_attention);
    const std::vector<Sampling> samplings{{},
                                          {.temperature = 2, .seed = 1},
                                          {.temperature = 1, .top_k = 3, .seed = 2},
                                          {.temperature = 3, .top_k = 900, .top_p = 0.6, .seed = 3},
                                          {.temperature = 2, .top_k = 17, .seed = 4, .min_p = 0.5},
                                          {.repetition_penalty = 3},
                                          {.temperature = 2, .seed = 1, .stream = 7}};
    on_meshes({"tp=1", "tp=3", "dp=2,sp=2"}, [&](const Mesh<World>& mesh) {
      const auto [exact, one] = exact_and_alone(mesh);
      const Decoder model(exact, weights);
      const Decoder alone(one, weights);
      SequenceCache cache = model.sequence_cache();
      const std::vector<Index> prompt{3, 1, 4, 1, 5};
      std::vector<SequenceStep> parts;
      for (const Sampling& sampling : samplings) parts.push_back({cache.add(), prompt, sampling});
      std::vector<std::vector<Index>> replies(parts.size());
      for (int step = 0; step < 10; ++step) {
        const std::vector<NextToken> got = model.next(parts, cache);
        for (std::size_t i = 0; i < parts.size(); ++i) {
          // A trainer's loss for that one label has the same bits.
          std::vector<Index> ids = cache.token_ids(parts[i].sequence);
          std::vector<Index> labels(ids.size(), -1);
          ids.push_back(got[i].id);
          labels.push_back(got[i].id);
          CHECK(got[i].log_probability == -alone.loss({one_row(ids)}, one_row(labels)));
          parts[i].ids = {got[i].id};
          replies[i].push_back(got[i].id);
        }
      }
      for (std::size_t i = 0; i < parts.size(); ++i)
        CHECK(replies[i] ==
              to_values<Index>(generate(alone, {one_row(prompt)}, {10, samplings[i]})));
      CHECK(replies[1] != replies[6]);
    });
  }

  TEST_CASE("padding is absent wherever it lies, and packing changes no bit") {
    for (const char* family : {with_a_window, with_experts}) {
      const Checkpoint weights = small_decoder(family);
      on_meshes({"tp=1", "tp=2,ring=3", "dp=3,pp=2"}, [&](const Mesh<World>& mesh) {
        const auto [exact, one] = exact_and_alone(mesh);
        const Decoder model(exact, weights, {.dtype = DType::bf16});
        const Decoder alone(one, weights, {.dtype = DType::bf16});
        Random random(4);
        std::vector<std::vector<Index>> sequences;
        std::vector<Index> ids;
        std::vector<Index> keys;
        Tensors logits;
        Tensors replies;
        for (const Index length : {130, 1, 45, 99}) {
          sequences.push_back(drawn_ids(random, length));
          ids.insert(ids.end(), sequences.back().begin(), sequences.back().end());
          keys.resize(ids.size(), 7 - length);
          logits.push_back(alone.forward({one_row(sequences.back())}).select(0, 0));
          replies.push_back(generate(alone, {one_row(sequences.back())}, {.count = 5}));
        }
        const Tensor want = concatenate(one.device(), logits, 0);
        CHECK(same_bytes(model.forward({.input_ids = one_row(ids), .sequence_ids = one_row(keys)}),
                         want.with_batch()));

        const DecoderInputs padded = padded_anywhere(random, sequences, 200);
        std::vector<Index> sources = to_values<Index>(padded.attention_mask);
        for (Index row = 0; Index & source : sources) source = source == 0 ? -1 : row++;
        CHECK(same_bytes(model.forward(padded).flatten(0, 1),
                         take_rows(one.device(), want, from_values(sources))));
        CHECK(
            compare(generate(model, padded, {.count = 5}), concatenate(one.device(), replies, 0)));
      });
    }
  }

  TEST_CASE("a step of ragged rows has the gradients of its sequences, however it is cut") {
    const Checkpoint weights = small_decoder(with_some_windows);
    Random random(5);
    std::vector<std::vector<Index>> sequences;
    for (const Index length : {150, 2, 1, 30, 30, 0, 77, 9})
      sequences.push_back(drawn_ids(random, length));
    const DecoderInputs padded = padded_anywhere(random, sequences, 160);
    on_meshes({"tp=1", "dp=3", "sp=2,ring=2", "fsdp=2,pp=2", "pp=6"}, [&](const Mesh<World>& mesh) {
      const Mesh<World> one(mesh.alone(), Plan());
      const Decoder alone(one, weights);
      Trainer sum(one, alone.parameters(), weights);
      float want = 0;
      for (const std::vector<Index>& ids : sequences) {
        if (ids.size() < 2) continue;
        const float share = static_cast<float>(ids.size() - 1) / (149 + 1 + 29 + 29 + 76 + 8);
        want += share * alone.backward({one_row(ids)}, one_row(ids), {.scale = share});
      }
      const Decoder model(mesh, weights);
      Trainer trainer(mesh, model.parameters(), weights);
      for (const Index most : {2048, 20}) {
        const float loss = model.backward(padded, padded.input_ids, {.microbatch_tokens = most});
        CHECK(std::abs(loss - want) < 1e-4);
        check_named(mesh.world(), trainer.gradients(), sum.gradients(), "");
        trainer.clear_gradients();
      }
    });
  }

  TEST_CASE("replicas that are given different tokens fail, and do not mix their answers") {
    const Checkpoint weights = small_decoder(with_full_attention);
    on_meshes({"dp=2"}, [&](const Mesh<World>& mesh) {
      CHECK_FAILS(MismatchError, "all replicas must share",
                  Decoder(mesh, weights).forward({one_row({1, mesh.world().rank()})}));
      CHECK_FAILS(
          MismatchError, "all replicas must share",
          Decoder(mesh, weights).backward({one_row({1, 2})}, one_row({1, mesh.world().rank()})));
    });
  }
}

TEST_SUITE("model") {
  TEST_CASE("replicas and microbatches are balanced by tokens") {
    std::vector<detail::SequenceTokens> all;
    for (const std::size_t length : {10U, 900U, 10U, 400U, 500U, 10U, 10U})
      all.push_back({0, std::vector<Index>(length), std::vector<Index>(length)});
    const auto shares = detail::deal_by_tokens(all, std::vector<double>{1, 1});
    CHECK((detail::tokens_in(all, shares[0]) == 920 && detail::tokens_in(all, shares[1]) == 920));
    CHECK(detail::tokens_in(all, detail::deal_by_tokens(all, std::vector<double>{1, 3})[0]) == 440);
    on_ranks(1, [&](const World& world) {
      const Mesh mesh(world, Plan());
      CHECK(detail::microbatches_of(mesh, all, {}).size() == 1);
      CHECK(detail::microbatches_of(mesh, all, {.microbatch_tokens = 900}).size() == 3);
      CHECK(detail::microbatches_of(mesh, all, {.microbatch_tokens = 1}).size() == all.size());
    });
  }

  TEST_CASE("forks share pages, and a step past the budget is refused and changes nothing") {
    on_ranks(1, [](const World& world) {
      const Decoder model(Mesh(world, Plan()), small_decoder(with_full_attention));
      SequenceCache cache = model.sequence_cache({.tokens = 4 * page_tokens});
      Random random(6);
      const Sequence parent = cache.add();
      model.next({{parent, drawn_ids(random, 2 * page_tokens + 5)}}, cache);
      const Index held = world.device().memory_stats().in_use;
      const Sequence first = cache.fork(parent);
      const Sequence second = cache.fork(parent);
      CHECK(cache.pages_in_use() == 3);
      CHECK_FAILS(InvalidArgument, "does not fit in the cache",
                  model.next({{first, {1}}, {second, {1}}}, cache));
      CHECK_FAILS(InvalidArgument, "has sequence 1 twice",
                  model.next({{first, {1}}, {first, {1}}}, cache));
      CHECK_FAILS(InvalidArgument, "cannot have 41", model.next({{first, {41}}}, cache));
      CHECK_FAILS(InvalidArgument, "at least one token", model.next({{first, {}}}, cache));
      CHECK_FAILS(InvalidArgument, "cannot cut a sequence of 133 tokens to 134",
                  cache.fork(parent, 134));
      CHECK((cache.pages_in_use() == 3 && cache.length(first) == cache.length(parent)));
      const Tensor want = model.step({{first, {1}}}, cache);
      CHECK(cache.pages_in_use() == 4);
      cache.free(parent);
      CHECK(same_bytes(model.step({{second, {1}}}, cache), want));
      CHECK(world.device().memory_stats().in_use < held + 1024);
      CHECK_FAILS(InvalidArgument, "has no sequence 0", cache.length(parent));
      CHECK_FAILS(InvalidArgument, "another model's",
                  Decoder(model.mesh(), small_decoder(with_a_window)).next({{first, {1}}}, cache));
    });
  }

  TEST_CASE("a recurrent sequence goes back only to its latest saved states") {
    on_ranks(1, [](const World& world) {
      const Decoder model(Mesh(world, Plan()), small_decoder(with_a_delta_net));
      SequenceCache cache = model.sequence_cache({.saved_states = 2});
      const Sequence sequence = cache.add();
      for (int step = 0; step < 4; ++step) {
        cache.save_state(sequence);
        model.next({{sequence, {3, 1, 4, 1, 5}}}, cache);
      }
      CHECK(cache.latest_cut(sequence, 19) == 15);
      CHECK(cache.latest_cut(sequence, 9) == 0);
      CHECK_FAILS(InvalidArgument, "go back to a saved state", cache.fork(sequence, 5));
      cache.truncate(sequence, 10);
      model.next({{sequence, {2, 7, 1, 8, 2, 8}}}, cache);
      CHECK(cache.latest_cut(sequence, 15) == 10);
    });
  }

  TEST_CASE("a cache holds latents once among the ranks, and shared keys once among the blocks") {
    const auto bytes_per_token = [](const char* family, const char* shape) {
      constexpr Index tokens = 6144;
      std::atomic<Index> bytes = 0;
      on_meshes({shape}, [&](const Mesh<World>& mesh) {
        const CountingWorld counting{mesh.world()};
        const Decoder model(Mesh<World>(counting, mesh.plan()), small_decoder(family));
        const Index before = counting.own.memory_stats().in_use;
        SequenceCache cache = model.sequence_cache({.tokens = tokens});
        model.next({{cache.add(), {1, 2}}}, cache);
        bytes += counting.own.memory_stats().in_use - before;
      });
      return bytes / tokens;
    };
    for (const char* shape : {"tp=1", "tp=3", "tp=2,sp=3"})
      CHECK(bytes_per_token(with_latents, shape) == 2 * (12 + 4) * 4);
    CHECK(bytes_per_token(with_shared_keys, "tp=1") == 2 * 2 * (8 + 16) * 4);
  }

  TEST_CASE("a window gives its pages back, so a small budget serves any length") {
    on_ranks(1, [](const World& world) {
      const Decoder model(Mesh(world, Plan()), small_decoder(with_a_window));
      SequenceCache cache = model.sequence_cache({.chunk = 50, .tokens = 5 * page_tokens});
      CHECK(cache.longest_sequence() == std::numeric_limits<Index>::max());
      Random random(7);
      const Sequence sequence = cache.add();
      Tensor last;
      for (const Index count : {1000, 1, 1, 700, 1})
        last = model.step({{sequence, drawn_ids(random, count)}}, cache);
      CHECK(cache.pages_in_use() <= 2);
      CHECK(compare(last, model.last_logits({one_row(cache.token_ids(sequence))}),
                    {.of_largest = 1e-4}));
      CHECK_FAILS(InvalidArgument, "its windows allow no less than 1700",
                  cache.truncate(sequence, 1699));
    });
  }
}

}  // namespace tests
