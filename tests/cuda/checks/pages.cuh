#pragma once

#include "tpkit/layers/kv_cache.hpp"

#include "checks/exact.cuh"

// Attention over a paged cache, with the pages and the stores of the library's own page table.

namespace tpkit::checks {

/// Three sequences grow by different amounts in each pass, so their pages interleave.
inline void expect_pages(const cuda::Device& usual, DType dtype, Index head_dim, Index window) {
  const std::vector<std::vector<Index>> passes{{70, 1, 3}, {1, 1, 1}, {130, 66, 1}, {1, 1, 1}};
  const std::array<Index, 3> lengths{202, 69, 6};
  const AttentionOptions options{{.causal = true, .window = window}, 0.2F};
  const std::string what =
      concat("pages of ", dtype, " heads of ", head_dim, " with a window of ", window);
  Tensors qkv;
  Tensors want;
  for (unsigned i = 0; i < 3; ++i) {
    const Tensor all = random_tensor({1, lengths[i], 4, head_dim}, dtype, i);
    qkv.push_back(upload(usual, all));
    const Tensor q = all.slice(2, {0, 2});
    const Values out =
        reference_attention(
            {{}, {}, q, all.slice(2, {2, 3}), all.slice(2, {3, 4}), options.mask, 0.2F, 2, 0})
            .out;
    want.push_back(from_values(out, q.shape()));
  }
  const auto attend = [&](const auto& with, const Tensor& x) {
    return with(x.slice(2, {0, 2}), x.slice(2, {2, 3}), x.slice(2, {3, 4}));
  };

  for (const bool exact : {false, true}) {
    const cuda::Device device = exact ? usual.exact() : usual;
    Tensors in_a_row;
    for (const Tensor& x : qkv)
      in_a_row.push_back(
          attend([&](const auto&... three) { return attention(device, three..., options); }, x));
    tpkit::detail::PageTable<> table(window);
    tpkit::detail::KeyPool pool;
    for (const std::vector<Index>& counts : passes) {
      std::vector<tpkit::detail::Growth> pass;
      Ranges added;
      for (Index i = 0; i < 3; ++i) {
        pass.push_back({i, at(counts, i)});
        added.push_back(Range{0, at(counts, i)}.shifted(table.length(i)));
      }
      const auto of_pass = [&](const auto& on, const Tensors& all) {
        return concatenate(
            on, {all[0].slice(1, added[0]), all[1].slice(1, added[1]), all[2].slice(1, added[2])},
            1);
      };
      table.grow(pass);
      const Tensor got = attend(
          [&](const Tensor& q, const Tensor& k, const Tensor& v) {
            return pool.append(device, table.upload_pass(device, pass), k, v, options.mask.window)
                .attend(device, q, options, dtype)
                .out;
          },
          of_pass(device, qkv));
      Values expected;
      for (std::size_t i = 0; i < 3; ++i)
        std::ranges::copy(to_values<double>(want[i].slice(1, added[i])),
                          std::back_inserter(expected));
      expect_close(values_of(device, got), expected, 2 * rounding_of(dtype), what);
      if (exact) expect_same_bytes(device, got, of_pass(device, in_a_row), what);
    }
  }
}

TPKIT_CHECK(attention, pages) {
  expect_pages(device, DType::f32, 12, 0);
  expect_pages(device, DType::bf16, 32, 0);
  expect_pages(device, DType::f16, 32, 41);
  expect_pages(device, DType::bf16, 128, 0);
}

}  // namespace tpkit::checks
