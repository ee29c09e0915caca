#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "tpkit/io/packed_weights.hpp"
#include "tpkit/io/safetensors.hpp"

#include "support/support.hpp"

namespace tests {

inline constexpr std::array gguf_formats{
    formats::q8_0,   formats::q4_0,   formats::q4_1, formats::q5_0, formats::q5_1,
    formats::q2_k,   formats::q3_k,   formats::q4_k, formats::q5_k, formats::q6_k,
    formats::iq4_nl, formats::iq4_xs, formats::mxfp4};

inline std::vector<Format> formats_with_inline_scales() {
  std::vector<Format> all(gguf_formats.begin(), gguf_formats.end());
  for (const Index group : {16, 32, 64, 128}) all.push_back(formats::int4(group));
  return all;
}

/// Random blocks, each drawn again until its largest value is from 1/64 to 1/4.
inline Matrix random_packed(Random& random, const Format& format, const Shape& shape) {
  const Index size = format.block_bytes;
  const Tensor codes = host_tensor({shape[0], format.blocks(shape[1]) * size}, DType::u8);
  const auto is_usual = [&](std::uint8_t* block) {
    const Matrix one(format, format.block_columns, Tensor::borrow(block, {1, size}));
    float largest = 0;
    for (const float value : to_values<float>(detail::host_values(one)))
      largest = std::isfinite(value) ? std::max(largest, std::abs(value)) : INFINITY;
    return 1.F / 64 < largest && largest < 1.F / 4;
  };
  // A few are drawn, and the rest repeat them in a random order.
  constexpr Index kinds = 7;
  for (Index index = 0; index < codes.count() / size; ++index) {
    std::uint8_t* block = codes.data<std::uint8_t>() + index * size;
    if (index >= kinds) {
      std::copy_n(codes.data<std::uint8_t>() + random.integer({0, kinds}) * size, size, block);
      continue;
    }
    do {
      std::generate_n(block, size,
                      [&] { return static_cast<std::uint8_t>(random.integer({0, 256})); });
      for (Index at = 0; format.name == "int4" && at < size - format.block_columns / 2; at += 5) {
        const auto scale = static_cast<float>((1 + random.uniform()) / 128);
        std::memcpy(block + at, &scale, 4);
        block[at + 4] %= 17;
      }
    } while (!is_usual(block));
  }
  return {format, shape[1], codes};
}

}  // namespace tests
