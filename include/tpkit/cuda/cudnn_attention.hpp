#pragma once

#include <algorithm>
#include <bit>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include <cudnn_frontend.h>

#include "tpkit/cuda/attention_backend.hpp"

// cuDNN's fused attention, which uses instructions of Hopper and Blackwell that tpkit's kernel does
// not. cudnn-frontend takes about a minute to compile: include this in one source file only.

namespace tpkit::cuda {
namespace detail {

namespace frontend = cudnn_frontend;

inline void check(cudnnStatus_t status, std::string_view call) {
  if (status != CUDNN_STATUS_SUCCESS)
    fail<DeviceError>(call, " failed: ", cudnnGetErrorString(status));
}

inline void check(frontend::error_t status, std::string_view call) {
  if (status.is_bad()) fail<DeviceError>(call, " failed: ", status.get_message());
}

class CudnnAttention {
 public:
  using Graph = std::shared_ptr<frontend::graph::Graph>;

  bool operator()(const AttentionProblem& problem, cudaStream_t stream, const Allocator& allocate) {
    if (!can_express(problem)) return false;
    if (!handle_) {
      cudnnHandle_t handle = nullptr;
      check(cudnnCreate(&handle), "cudnnCreate");
      handle_ = {handle, cudnnDestroy};
    }
    check(cudnnSetStream(handle_.get(), stream), "cudnnSetStream");
    if (graphs_.size() > most_remembered) graphs_.clear();
    const std::vector<Index> key = key_of(problem);
    auto found = graphs_.find(key);
    if (found == graphs_.end()) found = graphs_.emplace(key, build(problem)).first;
    if (!found->second) return false;

    std::int64_t bytes = 0;
    check(found->second->get_workspace_size(bytes), "sizing cuDNN's workspace");
    const Tensor workspace = allocate(bytes);
    std::unordered_map<std::int64_t, void*> pointers{
        {q_id, problem.q.address()},
        {k_id, problem.k.address()},
        {v_id, problem.v.address()},
        {out_id, problem.out.address()},
        {log_sum_exp_id, problem.log_sum_exp.address()}};
    check(found->second->execute(handle_.get(), pointers, workspace.address()),
          "cuDNN's attention");
    return true;
  }

  /// Unmasked problems, and causal ones with no window whose diagonal starts or ends in a corner.
  /// Decoding is left out, since each new length would need a new graph.
  static bool can_express(const AttentionProblem& problem) {
    const auto& [out, log_sum_exp, q, k, v, mask, scale, heads_per_kv, first_in_group] = problem;
    const Index lead = mask.query_offset - mask.key_offset;
    const auto aligned = [](const Tensor& tensor) {
      const Index strides = tensor.stride(0) | tensor.stride(1) | tensor.stride(2) | tensor.size(3);
      return strides % 8 == 0 && reinterpret_cast<std::uintptr_t>(tensor.address()) % 16 == 0;
    };
    return q.dtype() != DType::f32 && out.dtype() == q.dtype() && !q.empty() && !k.empty() &&
           q.size(1) > 1 && !mask.key_mask && !mask.sequence_ids && mask.window == 0 &&
           first_in_group == 0 && q.size(2) == heads_per_kv * k.size(2) && scale > 0 &&
           (!mask.causal || lead == 0 || (lead > 0 && lead == k.size(1) - q.size(1))) &&
           aligned(q) && aligned(k) && aligned(v) && aligned(out);
  }

  /// The graph of a problem that `can_express`. This much needs no GPU.
  static Graph describe(const AttentionProblem& problem) {
    using frontend::DataType_t;
    using Attributes = frontend::graph::Tensor_attributes;
    Graph graph = std::make_shared<frontend::graph::Graph>();
    graph
        ->set_io_data_type(problem.q.dtype() == DType::bf16 ? DataType_t::BFLOAT16
                                                            : DataType_t::HALF)
        .set_intermediate_data_type(DataType_t::FLOAT)
        .set_compute_data_type(DataType_t::FLOAT);
    // cuDNN counts heads before tokens.
    const auto lay_out = [](Attributes& attributes, Id id, const Tensor& tensor) -> Attributes& {
      const Tensor view = tensor.transpose(1, 2);
      return attributes.set_uid(id)
          .set_dim({view.shape().begin(), view.shape().end()})
          .set_stride({view.strides().begin(), view.strides().end()});
    };
    const auto input = [&](Id id, const Tensor& tensor) {
      Attributes attributes;
      return graph->tensor(lay_out(attributes, id, tensor));
    };
    auto options =
        frontend::graph::SDPA_attributes().set_generate_stats(true).set_attn_scale(problem.scale);
    if (problem.mask.causal) {
      options.set_diagonal_band_right_bound(0).set_diagonal_alignment(
          problem.mask.query_offset == problem.mask.key_offset
              ? frontend::DiagonalAlignment_t::TOP_LEFT
              : frontend::DiagonalAlignment_t::BOTTOM_RIGHT);
    }
    const auto [out, stats] = graph->sdpa(input(q_id, problem.q), input(k_id, problem.k),
                                          input(v_id, problem.v), options);
    lay_out(*out, out_id, problem.out).set_output(true);
    lay_out(*stats, log_sum_exp_id, problem.log_sum_exp.reshape(problem.q.shape().with(3, 1)))
        .set_output(true)
        .set_data_type(DataType_t::FLOAT);
    return graph;
  }

 private:
  enum Id : std::uint8_t { q_id = 1, k_id, v_id, out_id, log_sum_exp_id };
  static constexpr std::size_t most_remembered = 256;

  static std::vector<Index> key_of(const AttentionProblem& problem) {
    std::vector<Index> key{static_cast<Index>(problem.q.dtype()),
                           std::bit_cast<std::int32_t>(problem.scale), problem.mask.causal,
                           problem.mask.query_offset == problem.mask.key_offset};
    for (const Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.out}) {
      key.insert(key.end(), tensor->shape().begin(), tensor->shape().end());
      key.insert(key.end(), tensor->strides().begin(), tensor->strides().end());
    }
    return key;
  }

  /// Null if cuDNN has no kernel for it on this GPU.
  Graph build(const AttentionProblem& problem) const {
    const Graph graph = describe(problem);
    return graph->build(handle_.get(), {frontend::HeurMode_t::A}).is_good() ? graph : nullptr;
  }

  std::shared_ptr<cudnnContext> handle_;
  std::map<std::vector<Index>, Graph> graphs_;
};

}  // namespace detail

/// For `Options::attention`: cuDNN where it has a kernel, and tpkit's own otherwise. It has not yet
/// run on a GPU, which is why it is not the default.
inline AttentionBackend cudnn_attention() { return detail::CudnnAttention{}; }

}  // namespace tpkit::cuda
