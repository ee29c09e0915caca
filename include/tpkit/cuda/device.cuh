#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>

#include <nvtx3/nvToolsExt.h>

#include "tpkit/core/profile.hpp"
#include "tpkit/cuda/attention/checked_library.cuh"
#include "tpkit/cuda/attention/forward.cuh"
#include "tpkit/cuda/attention/gradient.cuh"
#include "tpkit/cuda/matmul/grouped.cuh"
#include "tpkit/cuda/matmul/matmul.cuh"
#include "tpkit/cuda/matmul/normed_input.cuh"
#include "tpkit/cuda/rows/for_rows.cuh"
#include "tpkit/cuda/rows/transfer.cuh"
#include "tpkit/quant/matmul.hpp"

namespace tpkit::cuda {

/// How a `cuda::Device` is made.
struct Options {
  int gpu = 0;  ///< The GPU's number among those that this process sees; see `gpu_count`.
  /// The caller's stream, which must outlive the device and its tensors. If absent, the device
  /// makes its own.
  std::optional<cudaStream_t> stream{};
  /// Whether to multiply in int8, FP8 (from compute capability 8.9) and FP4 (from 10.0) when both
  /// operands have that format. Otherwise they are decoded.
  bool narrow_products = true;
  /// About how much of a packed weight exists in decoded form at a time.
  Index decode_tile_bytes = Index{32} << 20;
  /// Optional: serves attention and its backward where it agrees with tpkit's kernels. See
  /// `cudnn_library`.
  AttentionLibrary attention_library{};
  /// Is told when cuBLASLt has no algorithm for a product, once for each pair of types. By default
  /// it prints a note to stderr.
  std::function<void(const std::string&)> report = detail::print_note;
  bool graphs = true;  ///< Whether a decoder captures its steps as CUDA graphs, and replays them.
};

/// One GPU and one stream as a device. Calls queue their work and return; only `download`,
/// `prefetch`, `synchronize` and an `AttentionLibrary`'s trials wait. Use it, and its copies, from
/// one thread at a time. See `tpkit::Device`.
class Device {
 public:
  static constexpr Memory memory = Memory::device;  ///< Its tensors are in the GPU's memory.

  /// All but tasks, since its kernels fill the GPU one after another.
  static constexpr Capabilities capabilities() {
    return {.exact = true,
            .fused_norm = true,
            .graphs = true,
            .grouped_products = true,
            .adjacent_weights = true};
  }

  /// GPU 0, with the default options.
  Device() : Device(Options{}) {}

  /// Throws a DeviceError, saying why, if there is no such GPU or it is older than Ampere.
  explicit Device(const Options& options)
      : state_(std::make_shared<State>(options, capability_of(options.gpu))) {}

  /// A handle on the same pool and stream that uses neither cuBLASLt nor a library's attention, and
  /// never splits a sum by the shape of the work. See `Capabilities::exact`.
  Device exact() const {
    Device handle = *this;
    handle.exact_ = true;
    return handle;
  }

  /// The GPU's number among those that this process sees.
  int gpu() const { return queue()->gpu(); }
  /// The stream that work is queued on. Queue your own there to keep it in order.
  cudaStream_t stream() const { return queue()->stream().get(); }
  /// Ten times the major version plus the minor: 90 on an H100.
  int compute_capability() const { return state_->capability; }
  /// The use of the memory pool that this device and its copies share.
  MemoryStats memory_stats() const { return queue()->memory_stats(); }
  /// The device's profile. Its times are those of queueing the work; Nsight Systems shows the GPU's
  /// own times, under the same names.
  detail::Profile& profile() const { return state_->profile; }

  /// The stream and its pools, for communicators, which order their own streams against it.
  const std::shared_ptr<detail::Queue>& queue() const { return state_->queue; }

  /// Waits for all queued work. Throws if a kernel or a communicator on this device has failed.
  void synchronize() const {
    const Working working(*this, "synchronize", detail::Activity::waiting);
    queue()->synchronize();
  }

  /// A new contiguous tensor on the GPU, from the pool and with undefined contents.
  Tensor empty(const Shape& shape, DType dtype = DType::f32) const {
    return queue()->empty(shape, dtype);
  }

  /// A contiguous copy of `host` on the GPU, converted to `dtype`. `host` is free to change as soon
  /// as this returns.
  Tensor upload(const Tensor& host, DType dtype) const {
    const Tensor staged = queue()->pinned(host.shape(), dtype);
    host_copy(staged, host);
    return queue()->upload(staged);
  }

  /// `upload` of some matrices of one width, into one allocation and in order. `matmul` makes one
  /// product of such weights, if their outputs are side by side too.
  Tensors upload_adjacent(const Tensors& hosts, DType dtype) const {
    Ranges rows;
    for (const Tensor& host : hosts)
      rows.push_back(Range{0, host.size(0)}.shifted(rows.empty() ? 0 : rows.back().stop));
    if (rows.empty()) return {};
    const Tensor staged = queue()->pinned({rows.back().stop, hosts[0].size(1)}, dtype);
    for (std::size_t i = 0; i < rows.size(); ++i) host_copy(staged.slice(0, rows[i]), hosts[i]);
    const Tensor all = queue()->upload(staged);
    Tensors parts;
    for (const Range own : rows) parts.push_back(all.slice(0, own));
    return parts;
  }

  ///@{
  /// See `Capabilities::graphs`. Memory that the captured work uses is kept while the result lives.
  std::function<bool()> capture(const std::function<void()>& work) const {
    return [self = *this, graph = queue()->capture(work)] {
      const Working working(self, "graph");
      return self.queue()->launch(*graph);
    };
  }
  void drop_graphs() const { queue()->drop_graphs(); }
  Index host_waits() const { return queue()->host_waits(); }
  bool uses_graphs() const { return state_->options.graphs; }
  ///@}

  /// Calls `uploads`, whose copies go in a stream of their own; see `tpkit::Device`. It waits
  /// for the copies of the last call but one.
  std::function<void()> prefetch(const std::function<void()>& uploads) const {
    return queue()->prefetch(uploads);
  }

  /// A contiguous copy of `tensor` in pinned host memory. Waits for all queued work.
  Tensor download(const Tensor& tensor) const {
    detail::require_on_gpu(tensor, "the tensor to download");
    Tensor result = queue()->copy_to_pinned(contiguous(*this, tensor.detached()));
    synchronize();
    return result;
  }

  /// The type to keep a dense weight in, which is that of the `activations`: operands of two types
  /// would be widened to f32 on every call.
  static DType weight_dtype(DType /*stored*/, DType activations) { return activations; }

  /// Queues copies, zero fills and reductions, as `cuda::transfer` does.
  void transfer(std::span<const Transfer> transfers, Reduction reduction) const {
    const Working working(*this, "transfer", detail::Activity::packing);
    cuda::transfer(transfers, reduction, stream());
  }

  /// Queues `kernel(row, lanes)` for each of the `rows`; see `tpkit::Device`.
  template <class Kernel>
  void for_rows(Index rows, Index width, const Kernel& kernel) const {
    constexpr std::string_view name = detail::kernel_name<Kernel>();
    const Working working(*this, name);
    cuda::for_rows(rows, width, kernel, stream());
  }

  /// Queues the products of `problem`.
  void matmul(const MatmulProblem& problem) const {
    if (problem.round_x_to_int8) {
      return matmul({round_to_int8(*this, problem.x.codes, detail::int8_block(problem)),
                     problem.outputs, problem.activations});
    }
    for (const MatmulOutput& output : problem.outputs) detail::require_valid(problem.x, output);
    const Working working(*this, "matmul");
    if (!exact_ && detail::multiply_few_rows(problem.x, problem.outputs, stream())) return;
    if (!detail::has_only_built_in_formats(problem)) return detail::matmul_as_dense(*this, problem);
    const bool narrow = state_->options.narrow_products;
    const detail::NarrowFormats narrow_formats{.int8 = narrow,
                                               .fp8 = narrow && compute_capability() >= 89,
                                               .fp4 = narrow && compute_capability() >= 100};
    if (!exact_ && !state_->blas)
      state_->blas = std::make_unique<detail::Blas>(*queue(), state_->options.report);
    for (const MatmulOutput& output : detail::merged(problem.outputs)) {
      if (!exact_ && detail::multiply_few_rows(problem.x, {&output, 1}, stream())) continue;
      detail::Product(*queue(), exact_ ? nullptr : state_->blas.get(), problem, output)
          .run(narrow_formats, state_->options.decode_tile_bytes);
    }
  }

  /// Whether `multiply_groups` can apply `layer` to inputs of the type `dtype`, in one call with an
  /// `other` that it can. The exact handle cannot.
  bool multiplies_groups(DType dtype, const Linear& layer, const Linear& other) const {
    return !exact_ && detail::fits_groups(dtype, layer, other);
  }

  /// Applies each of the `layers`, which have so many `outputs`, to its group of the
  /// rows of `x`. The groups' sizes are the i64 `counts`, which the host does not read. A null
  /// layer must have no rows, and rows after the last group are undefined in the result.
  Tensor multiply_groups(const Tensor& x, const Tensor& counts,
                         std::span<const Linear* const> layers, Index outputs) const {
    const Working working(*this, "multiply_groups");
    return detail::multiply_groups(*this, x, counts, layers, outputs);
  }

  /// Normalises `x` and quantises it for `layer` in one kernel, or declines; see
  /// `Capabilities::fused_norm`. The exact handle always declines, since only some meshes could use
  /// it. It is a template so that its kernels are compiled only for layers.
  template <std::same_as<Linear> Layer>
  std::optional<Matrix> quantize_normed(const Tensor& x, const NormWeights& norm,
                                        const Modulation& modulation, const Layer& layer) const {
    if (exact_ || !detail::fuses_with_norm(x, layer)) return {};
    const Working working(*this, "NormalizeAndQuantize");
    return detail::quantize_normed(*this, x, norm, modulation, layer);
  }

  /// Queues `problem` with the options' library if that takes it, and else with tpkit's
  /// kernels. The exact handle uses only tpkit's.
  void attention(const AttentionProblem& problem) const {
    const Working working(*this, "attention");
    detail::require_valid(problem);
    if (exact_) return attend_in_one_order(problem);
    state_->attention.run(*this, {problem, {}, {}, {}, {}, {}});
  }

  /// Queues the backward of attention, which adds to the three gradients of `problem`.
  void attention_gradient(const AttentionGradientProblem& problem) const {
    const Working working(*this, "attention_gradient");
    detail::require_valid(problem);
    if (exact_) return cuda::attention_gradient(problem, stream());
    state_->attention.run(*this, problem);
  }

 private:
  /// For the length of a call: selects the GPU, and names the work for NVTX and the profile.
  class Working {
   public:
    Working(const Device& device, std::string_view name,
            detail::Activity activity = detail::Activity::compute)
        : current_(device.gpu()), span_(&device.profile(), activity, name) {
      std::array<char, 64> terminated{};
      name.copy(terminated.data(), terminated.size() - 1);
      nvtxRangePushA(terminated.data());
    }
    Working(const Working&) = delete;
    Working& operator=(const Working&) = delete;
    ~Working() { nvtxRangePop(); }

   private:
    detail::UsingGpu current_;
    detail::Profile::Span span_;
  };

  struct State {
    State(const Options& given, int found)
        : options(given),
          capability(found),
          queue(std::make_shared<detail::Queue>(
              given.stream ? detail::Stream::borrow(given.gpu, *given.stream)
                           : detail::Stream::create(given.gpu, /*urgent=*/false))),
          attention(given.attention_library) {
      detail::require(given.decode_tile_bytes > 0, "decode_tile_bytes must be positive, got ",
                      given.decode_tile_bytes);
    }

    Options options;
    int capability;
    std::shared_ptr<detail::Queue> queue;
    detail::CheckedLibrary attention;
    std::unique_ptr<detail::Blas> blas;
    detail::Profile profile;
  };

  /// The kernel follows from the type, the head size and the scale alone: heads that are not
  /// aligned for it are copied.
  void attend_in_one_order(AttentionProblem problem) const {
    if (problem.q.empty()) return;
    if (!detail::suits_tensor_cores(problem))
      return detail::plain_attention(problem, /*splits*/ 1, nullptr, stream());
    for (Tensor* heads : {&problem.q, &problem.k, &problem.v}) {
      if (!detail::rows_aligned(*heads, 16))
        *heads = detail::reduce_into(*this, empty(heads->shape(), heads->dtype()), {*heads});
    }
    const Tensor out = problem.out;
    if (!detail::rows_aligned(out, 16)) problem.out = empty(out.shape(), out.dtype());
    detail::attention_on_tensor_cores(problem, stream());
    if (problem.out.address() != out.address()) copy(*this, out, problem.out);
  }

  static int capability_of(int gpu) {
    const int count = gpu_count();
    detail::require<DeviceError>(0 <= gpu && gpu < count, "there is no GPU ", gpu,
                                 ": this process sees ", count);
    const auto attribute = [gpu](cudaDeviceAttr which) {
      int value = 0;
      detail::check(cudaDeviceGetAttribute(&value, which, gpu), "cudaDeviceGetAttribute");
      return value;
    };
    const int major = attribute(cudaDevAttrComputeCapabilityMajor);
    const int minor = attribute(cudaDevAttrComputeCapabilityMinor);
    detail::require<DeviceError>(major >= 8, "GPU ", gpu, " has compute capability ", major, '.',
                                 minor, "; tpkit needs 8.0 (Ampere) or later");
    return 10 * major + minor;
  }

  std::shared_ptr<State> state_;
  bool exact_ = false;
};

static_assert(tpkit::Device<Device>);

}  // namespace tpkit::cuda
