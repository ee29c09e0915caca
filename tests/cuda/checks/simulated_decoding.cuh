#pragma once

#include "tpkit/models/families.hpp"
#include "tpkit/nccl/run.cuh"
#include "tpkit/train/trainer.hpp"
#include "tpkit/train/weight_mover.hpp"

#include "checks/harness.cuh"
#include "simulator/control.hpp"

// Decoding steps on simulated GPUs: their launches, exchanges and waits, and their graphs.

namespace tpkit::checks {

using World = AnyCommunicator<cuda::Device>;

inline constexpr Index vocabulary = 23;

/// A Llama, or with `experts` a Mixtral.
inline Checkpoint small_model(Index blocks, Index experts = 0) {
  TensorMap tensors;
  const auto add = [&](const std::string& name, const Shape& shape) {
    const auto seed = static_cast<unsigned>(tensors.size());
    tensors[name + ".weight"] =
        random_tensor(shape, DType::bf16, seed, shape.dims() == 1 ? 1 : 0.3);
  };
  add("model.embed_tokens", {vocabulary, 16});
  add("model.norm", {16});
  for (Index block = 0; block < blocks; ++block) {
    const std::string prefix = concat("model.layers.", block, '.');
    for (const char* norm : {"input_layernorm", "post_attention_layernorm"})
      add(prefix + norm, {16});
    add(prefix + "self_attn.q_proj", {32, 16});
    for (const char* name : {"self_attn.k_proj", "self_attn.v_proj"}) add(prefix + name, {16, 16});
    add(prefix + "self_attn.o_proj", {16, 32});
    const auto mlp = [&](const std::string& place, const std::array<const char*, 3>& names) {
      for (std::size_t i = 0; i < 3; ++i)
        add(place + names[i], i < 2 ? Shape{11, 16} : Shape{16, 11});
    };
    if (experts == 0) mlp(prefix + "mlp.", {"gate_proj", "up_proj", "down_proj"});
    if (experts > 0) add(prefix + "block_sparse_moe.gate", {experts, 16});
    for (Index expert = 0; expert < experts; ++expert)
      mlp(concat(prefix, "block_sparse_moe.experts.", expert, '.'), {"w1", "w3", "w2"});
  }
  const std::string family =
      experts == 0
          ? R"("llama")"
          : concat(R"("mixtral", "num_experts_per_tok": 2, "num_local_experts": )", experts);
  return Checkpoint{
      tensors,
      Config::parse(
          concat(
              R"({"hidden_size": 16, "head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2,
      "intermediate_size": 11, "tie_word_embeddings": true, "vocab_size": )",
              vocabulary, R"(, "num_hidden_layers": )", blocks, R"(, "model_type": )", family, '}'),
          "the config")};
}

/// Runs `body` on each rank of the mesh `axes`, with the threads' own communicator for barriers.
inline void on_mesh(
    const char* axes, bool graphs,
    const std::function<void(const Mesh<World>&, const std::function<void()>&)>& body) {
  const MeshShape shape = MeshShape::parse(axes);
  run_threads(std::vector<cuda::NoDevice>(detail::to_size(shape.ranks())), [&](const auto& host) {
    const cuda::Device gpu({.gpu = host.rank(), .graphs = graphs});
    body(Mesh<World>(nccl::Communicator(host, gpu), shape), [&] { barrier(host); });
  });
}

inline std::vector<SequenceStep> one_token_each(std::span<const Sequence> sequences, Index turn) {
  std::vector<SequenceStep> parts;
  for (const Sequence sequence : sequences)
    parts.push_back(
        {sequence, {(turn * 5 + static_cast<Index>(sequence) * 3) % vocabulary}, Sampling{}});
  return parts;
}

struct StepCost {
  Index launches;
  Index exchanges;
  Index graphs;
  Index waits;
};

/// What the fifth step of some sequences costs one rank, on average.
inline StepCost cost_of_a_step(const Checkpoint& weights, const char* axes, bool graphs,
                               Index sequences, Index prompt = 1) {
  StepCost cost{};
  on_mesh(axes, graphs, [&](const Mesh<World>& mesh, const auto& meet) {
    const Decoder<World> model(mesh, weights, ModelOptions{.dtype = DType::bf16});
    SequenceCache cache = model.sequence_cache({.tokens = 64 * sequences + prompt});
    std::vector<Sequence> all;
    while (std::ssize(all) < sequences) all.push_back(cache.add());
    model.next({{all[0], std::vector<Index>(detail::to_size(prompt), 3)}}, cache);
    for (Index turn = 0; turn < 4; ++turn) model.next(one_token_each(all, turn), cache);
    meet();
    const simulator::Counters before = simulator::counters();
    const Index waits = mesh.device().host_waits();
    meet();
    model.next(one_token_each(all, 4), cache);
    meet();
    const simulator::Counters after = simulator::counters();
    const Index ranks = mesh.world().size();
    if (mesh.world().rank() == 0) {
      cost = {(after.launches + after.products - before.launches - before.products) / ranks,
              (after.nccl_groups - before.nccl_groups) / ranks,
              (after.graph_launches - before.graph_launches) / ranks,
              mesh.device().host_waits() - waits};
    }
    meet();
  });
  return cost;
}

/// The logits of steps whose sequences come and go, fork, and outgrow the cache's pools.
inline Values changing_steps(const Decoder<World>& model) {
  SequenceCache cache = model.sequence_cache();
  std::vector<Sequence> all{cache.add()};
  model.step({{all[0], std::vector<Index>(55, 7)}}, cache);
  Values logits;
  for (Index turn = 0; turn < 22; ++turn) {
    if (turn == 4 || turn == 15) all.insert(all.end(), {cache.add(), cache.fork(all[0])});
    if (turn == 19) cache.truncate(all[0], 30);
    if (turn == 20) all.push_back(cache.fork(all.back()));
    std::ranges::copy(
        values_of(model.mesh().device(), model.step(one_token_each(all, turn), cache)),
        std::back_inserter(logits));
  }
  return logits;
}

TPKIT_CHECK(decoding, a_block_takes_nine_launches) {
  for (const auto& [sequences, prompt] : {std::pair<Index, Index>(1, 300), {20, 1}}) {
    const Index more = cost_of_a_step(small_model(2), "tp=1", false, sequences, prompt).launches -
                       cost_of_a_step(small_model(1), "tp=1", false, sequences, prompt).launches;
    expect(more == 9, "a block took ", more, " launches for ", sequences, " sequences");
  }
}

TPKIT_CHECK(decoding, half_a_block_takes_one_exchange_and_no_wait) {
  for (const Index experts : {0, 5}) {
    const StepCost two = cost_of_a_step(small_model(2, experts), "tp=3", false, 3);
    const Index more =
        two.exchanges - cost_of_a_step(small_model(1, experts), "tp=3", false, 3).exchanges;
    expect(more == 2 && two.waits == 1, "a block with ", experts, " experts took ", more,
           " exchanges, and the step ", two.waits, " waits");
  }
}

TPKIT_CHECK(decoding, the_blocks_of_a_step_are_one_graph) {
  for (const Index experts : {0, 5}) {
    for (const char* axes : {"tp=1", "tp=2"}) {
      const StepCost one = cost_of_a_step(small_model(1, experts), axes, true, 3);
      const StepCost two = cost_of_a_step(small_model(2, experts), axes, true, 3);
      expect(two.graphs == 1 && two.waits == 1, two.graphs, " graphs and ", two.waits, " waits on ",
             axes);
      expect(two.launches == one.launches && two.exchanges == one.exchanges,
             "a block has work outside the graph on ", axes);
    }
  }
}

TPKIT_CHECK(decoding, graphs_follow_the_cache_and_change_no_logit) {
  for (const Index experts : {0, 5}) {
    const Checkpoint weights = small_model(2, experts);
    const auto logits_on = [&](const char* axes, bool graphs, int stages = 1) {
      Values logits;
      on_mesh(axes, graphs, [&](const Mesh<World>& mesh, const auto& /*meet*/) {
        const Values own =
            changing_steps(Decoder<World>(mesh, weights, ModelOptions{.stages_per_rank = stages}));
        if (mesh.world().rank() == 0) logits = own;
      });
      return logits;
    };
    const Values expected = logits_on("tp=1", false);
    expect_close(logits_on("tp=2", true, 6), expected, 1e-5, "stages without blocks");
    for (const char* axes : experts == 0 ? std::vector{"tp=1", "tp=2,pp=2", "ring=2", "sp=2,dp=2"}
                                         : std::vector{"tp=2"}) {
      const Index before = simulator::counters().graph_launches;
      expect_close(logits_on(axes, true), expected, 1e-5, axes);
      expect(simulator::counters().graph_launches > before, "no graph was replayed on ", axes);
    }
  }
}

TPKIT_CHECK(decoding, a_bucket_is_captured_once) {
  on_mesh("tp=1", true, [](const Mesh<World>& mesh, const auto& /*meet*/) {
    const Decoder<World> model(mesh, small_model(1));
    SequenceCache cache = model.sequence_cache({.tokens = 8 * page_tokens});
    std::vector<Sequence> all;
    for (Index turn = 0; turn < 8; ++turn) all.push_back(cache.add());
    for (Index turn = 0; turn < 12; ++turn)
      model.next(one_token_each(std::span(all).last(detail::to_size(5 + turn % 4)), turn), cache);
  });
  const simulator::Counters counted = simulator::counters();
  expect(counted.captures == 1 && counted.graph_launches == 10, counted.captures, " captures and ",
         counted.graph_launches, " launches served twelve steps of 5 to 8 sequences");
}

/// Between its steps, one cache sees the weights trained, then another model, and then weights
/// moved into that.
TPKIT_CHECK(decoding, graphs_follow_the_weights) {
  const Checkpoint weights = small_model(1);
  const auto logits_with = [&](bool graphs) {
    Values logits;
    on_mesh("tp=1", graphs, [&](const Mesh<World>& mesh, const auto& /*meet*/) {
      const Decoder<World> trained(mesh, weights);
      Trainer trainer(mesh, trained.parameters(), weights);
      SequenceCache cache = trained.sequence_cache();
      const std::array only{cache.add()};
      const auto decode = [&](const Decoder<World>& model) {
        for (Index turn = 0; turn < 4; ++turn)
          std::ranges::copy(values_of(mesh.device(), model.step(one_token_each(only, turn), cache)),
                            std::back_inserter(logits));
      };
      decode(trained);
      const Tensor ids = from_values<Index>({1, 5, 2, 9}, {1, 4});
      trained.backward({ids}, ids);
      trainer.step();
      decode(trained);
      const Decoder<World> other(mesh, weights);
      decode(other);
      WeightMover<World>(mesh.world(), &trainer, other.parameters()).move();
      decode(other);
    });
    return logits;
  };
  expect_close(logits_with(true), logits_with(false), 1e-6, "the logits");
  expect(simulator::counters().captures == 4, simulator::counters().captures, " captures");
}

}  // namespace tpkit::checks
