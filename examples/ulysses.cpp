// Attention over 17 tokens and 56 heads on 6 ranks, which divide neither.

#include <iostream>

#include <tpkit/tpkit.hpp>

int main() try {
  tpkit::cpu::run_threads(6, [](const auto& world) {
    const tpkit::SequenceParallelContext context(world,
                                                 {.tokens = 17, .heads = 56, .head_dim = 128});
    tpkit::Random random(static_cast<std::uint64_t>(world.rank()));
    const tpkit::Shape mine{context.local_token_range().size(), 56, 128};

    // My tokens become my heads, and after attention my tokens again.
    const auto [q, k, v] =
        context.seq_to_heads(random.normal(mine), random.normal(mine), random.normal(mine));
    const tpkit::Tensor out = context.heads_to_seq(tpkit::attention(world.device(), q, k, v));

    if (world.rank() == 0) std::cout << q.shape() << " -> " << out.shape() << '\n';
  });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
