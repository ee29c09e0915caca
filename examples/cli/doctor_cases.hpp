#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/core/random.hpp"
#include "tpkit/ops/activation.hpp"
#include "tpkit/ops/attention.hpp"
#include "tpkit/ops/linear.hpp"
#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/rotary.hpp"
#include "tpkit/ops/tape.hpp"

#include "terminal.hpp"

// What `tpkit doctor` computes. The operations are those of the models, so no kernel is added.

namespace cli {

/// Neither is a multiple of a kernel's tile, and both allow the tensor cores.
struct CaseSizes {
  tpkit::Index tokens;
  tpkit::Index width;
  tpkit::Index heads;
};

inline constexpr CaseSizes small_cases{67, 96, 2};
inline constexpr CaseSizes large_cases{1031, 1056, 8};

struct Case {
  std::string name;
  double tolerance;  ///< Of each result's largest element.
  std::function<tpkit::Tensors()> compute;
};

inline double rounding_tolerance(tpkit::DType dtype) {
  return dtype == tpkit::DType::bf16 ? 2e-2 : dtype == tpkit::DType::f16 ? 3e-3 : 1e-4;
}

/// The same list, with the same inputs, for every device. It refers to this object.
template <tpkit::Device D>
class KernelCases {
  using DType = tpkit::DType;
  using Index = tpkit::Index;
  using Tensor = tpkit::Tensor;
  using Tensors = tpkit::Tensors;

 public:
  KernelCases(const D& device, const CaseSizes& sizes) : device_(device), sizes_(sizes) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      add_rows(dtype);
      add_attention(dtype);
      add("product", dtype, [this, dtype] {
        return Tensors{linear(device_, input(dtype), {.weight = weight(dtype), .bias = vector(2)})};
      });
    }
    add_packed_products();
  }
  KernelCases(const KernelCases&) = delete;
  KernelCases& operator=(const KernelCases&) = delete;

  const std::vector<Case>& all() const { return cases_; }

 private:
  void add(const std::string& name, DType dtype, std::function<Tensors()> compute) {
    cases_.push_back({text(name, " in ", dtype), rounding_tolerance(dtype), std::move(compute)});
  }

  Tensor random(const tpkit::Shape& shape, DType dtype, std::uint64_t seed) const {
    return upload(device_, tpkit::Random(seed).normal(shape), dtype);
  }
  Tensor input(DType dtype) const { return random({sizes_.tokens, sizes_.width}, dtype, 1); }
  Tensor weight(DType dtype) const { return random({sizes_.width + 8, sizes_.width}, dtype, 2); }
  Tensor vector(std::uint64_t seed) const { return random({sizes_.width + 8}, DType::f32, seed); }
  Tensor heads(Index count, Index head_dim, DType dtype, std::uint64_t seed) const {
    return random({1, sizes_.tokens, count, head_dim}, dtype, seed);
  }

  void add_rows(DType dtype) {
    add("strided copy", dtype,
        [this, dtype] { return Tensors{contiguous(device_, input(dtype).transpose(0, 1))}; });
    add("norms", dtype, [this, dtype] {
      const Tensor gain = random({sizes_.width}, DType::f32, 3);
      return Tensors{
          normalize(device_, input(dtype), {.weight = gain}),
          normalize(device_, input(dtype), {.bias = gain, .kind = tpkit::NormKind::layer})};
    });
    add("activations", dtype, [this, dtype] {
      const Tensor x = input(dtype);
      return Tensors{activate(device_, x, tpkit::Activation::silu, x),
                     activate(device_, x, tpkit::Activation::gelu_tanh)};
    });
    add("head norm and rotation", dtype, [this, dtype] {
      const auto rotation = rotation_by(device_, tpkit::Random(4).normal({sizes_.tokens, 48}));
      return Tensors{normalize_and_rotate(device_, heads(sizes_.heads, 128, dtype, 1),
                                          {.gain = random({128}, DType::f32, 3)}, rotation)};
    });
  }

  /// The result, then the gradients of q, k and v. Two heads share each KV head.
  Tensors attend(DType dtype, Index head_dim, const tpkit::AttentionMask& mask) const {
    const tpkit::Tape tape(device_);
    const Tensor q = tape.watch(heads(sizes_.heads, head_dim, dtype, 1));
    const Tensor k = tape.watch(heads(sizes_.heads / 2, head_dim, dtype, 2));
    const Tensor v = tape.watch(heads(sizes_.heads / 2, head_dim, dtype, 3));
    const Tensor out = attention(device_, q, k, v, {.mask = mask});
    tape.backward({out}, {heads(sizes_.heads, head_dim, DType::f32, 4)});
    return {out.detached(), tape.gradient(q), tape.gradient(k), tape.gradient(v)};
  }

  void add_attention(DType dtype) {
    const bool plain = dtype == DType::f32;
    const Index narrow = plain ? 24 : 64;
    if (!plain) add("attention", dtype, [this, dtype] { return attend(dtype, 128, {}); });
    add("causal attention", dtype,
        [this, dtype, narrow] { return attend(dtype, narrow, {.causal = true}); });
    add("attention with a window and a key mask", dtype, [this, dtype, narrow] {
      const Tensor visible = tpkit::Random(5).integers({1, sizes_.tokens}, {0, 2});
      return attend(dtype, narrow / 2,
                    {.causal = true,
                     .key_mask = upload(device_, visible, DType::u8),
                     .window = sizes_.tokens / 3});
    });
    add("attention of one query", dtype, [this, dtype] {
      const Tensor keys = random({1, 2 * sizes_.tokens, 1, 128}, dtype, 2);
      return Tensors{attention(device_, random({1, 1, sizes_.heads, 128}, dtype, 1), keys, keys)};
    });
  }

  tpkit::Linear packed(const std::string& format) const {
    const Tensor dense = weight(DType::f32);
    const Tensor largest = amax(device_, dense);
    constexpr auto dialect = tpkit::Dialect::modelopt;
    if (format == "fp8") return {quantize_fp8(device_, dense, fp8_scale(device_, largest))};
    if (format == "nvfp4") {
      return {
          quantize_nvfp4(device_, dense, nvfp4_global_scale(device_, largest, dialect), dialect)};
    }
    return {quantize_rows(device_, dense, format == "int8" ? DType::i8 : DType::e4m3)};
  }

  /// One row and many, which take different kernels.
  void add_packed_products() {
    for (const std::string format : {"fp8", "fp8 by row", "int8", "nvfp4"}) {
      for (const bool quantized : {false, true}) {
        const std::string name = format + (quantized ? " weights and inputs" : " weights");
        add("product of " + name, DType::bf16, [this, format, quantized] {
          tpkit::Linear layer = packed(format);
          if (quantized) layer.quantize_input();
          const Tensor x = input(DType::bf16);
          return Tensors{linear(device_, x, layer), linear(device_, x.slice(0, {0, 1}), layer)};
        });
      }
    }
  }

  D device_;
  CaseSizes sizes_;
  std::vector<Case> cases_;
};

/// A case with its answer, on the host.
struct Trial {
  Case given;
  std::function<tpkit::Tensors()> expected;
};

/// On shares that are uneven, against sums in float64. They refer to `world`.
template <tpkit::Communicator Comm>
std::vector<Trial> collective_trials(const Comm& world, const CaseSizes& sizes) {
  using namespace tpkit;
  const int rank = world.rank();
  const int ranks = world.size();
  const Shape shape{sizes.tokens, sizes.width};
  const auto of_rank = [shape](int owner) {
    return Random(static_cast<std::uint64_t>(owner)).normal(shape);
  };
  std::vector<double> sums(static_cast<std::size_t>(shape.count()));
  for (int peer = 0; peer < ranks; ++peer)
    std::ranges::transform(sums, to_values<double>(of_rank(peer)), sums.begin(), std::plus{});
  const Tensor sum = from_values(sums, shape);
  const Tensor common = of_rank(0);
  const Tensor mine = of_rank(rank);
  const Ranges rows = balanced_ranges(sizes.tokens, ranks, EmptyShares::allow);
  const Ranges columns = balanced_ranges(sizes.width, ranks, EmptyShares::allow);
  const auto own = static_cast<std::size_t>(rank);
  const Tensor own_rows = common.slice(0, rows[own]);

  std::vector<Trial> trials;
  const auto add = [&](const char* name, double tolerance, const Tensor& input, const Tensor& want,
                       const std::function<Tensor(const Tensor&)>& collective) {
    const auto compute = [&world, input, collective] {
      return Tensors{collective(upload(world.device(), input))};
    };
    trials.push_back({{name, tolerance, compute}, [want] { return Tensors{want}; }});
  };
  add("all_gather", 0, own_rows, common,
      [&world, rows](const Tensor& x) { return all_gather_along_dim(world, x, 0, rows); });
  add("reduce_scatter", 1e-5, mine, sum.slice(0, rows[own]),
      [&world, rows](const Tensor& x) { return reduce_scatter_along_dim(world, x, 0, rows); });
  add("all_reduce", 1e-5, mine, sum, [&world](const Tensor& x) { return all_reduce(world, x); });
  add("all_to_all", 0, own_rows, common.slice(1, columns[own]),
      [&world, rows, columns](const Tensor& x) {
        return all_to_all(world, x, 0, rows, 1, columns);
      });
  add("broadcast in a split", 0, mine, of_rank(rank % 2),
      [&world, rank](const Tensor& x) { return broadcast(world.split(rank % 2, 0), x, 0); });
  add("send and receive", 0, mine, common, [&world, rank, ranks](const Tensor& x) {
    Tensor got = rank == 0 ? x : receive(world, rank - 1);
    if (rank + 1 < ranks) send(world, got, rank + 1);
    return got;
  });
  return trials;
}

}  // namespace cli
