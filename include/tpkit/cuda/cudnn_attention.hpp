#pragma once

#include <array>
#include <bit>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include <cudnn_frontend.h>

#include "tpkit/cuda/attention/library.hpp"

// cuDNN's fused attention, which uses instructions of Hopper and Blackwell that tpkit's kernels do
// not. cudnn-frontend is slow to compile: include this in one source file only.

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

/// A `FusedAttention` as a graph, in which a tensor's id is its place in `operands` plus one.
class CudnnGraph {
 public:
  using Operand = Tensor FusedAttention::*;
  using F = FusedAttention;
  static constexpr std::array<Operand, 10> operands{&F::q,           &F::k,    &F::v,     &F::out,
                                                    &F::log_sum_exp, &F::bias, &F::d_out, &F::d_q,
                                                    &F::d_k,         &F::d_v};

  /// For the current GPU or, without needing one, for a compute `capability`.
  static std::shared_ptr<frontend::graph::Graph> of(const F& fused, int capability = 0) {
    auto graph = std::make_shared<frontend::graph::Graph>();
    if (capability > 0) graph->set_sm_version(capability);
    graph->set_io_data_type(type_of(fused.q))
        .set_intermediate_data_type(frontend::DataType_t::FLOAT)
        .set_compute_data_type(frontend::DataType_t::FLOAT);
    const auto input = [&](Operand operand) {
      Attributes attributes;
      return graph->tensor(lay_out(attributes, fused, operand));
    };
    const auto output = [&](const std::shared_ptr<Attributes>& attributes, Operand operand) {
      lay_out(*attributes, fused, operand).set_output(true);
    };
    // The band is given from the top left corner, since cuDNN takes no bias with the other corner.
    // Its left bound counts the diagonal, and its right bound does not.
    const auto configured = [&](auto options) {
      options.set_attn_scale(fused.scale);
      options.set_diagonal_alignment(frontend::DiagonalAlignment_t::TOP_LEFT);
      if (fused.ahead) options.set_diagonal_band_right_bound(static_cast<int>(*fused.ahead));
      if (fused.behind) options.set_diagonal_band_left_bound(static_cast<int>(*fused.behind + 1));
      if (fused.bias) options.set_bias(input(&F::bias));
      return options;
    };
    if (fused.d_out) {
      const auto [d_q, d_k, d_v] = graph->sdpa_backward(
          input(&F::q), input(&F::k), input(&F::v), input(&F::out), input(&F::d_out),
          input(&F::log_sum_exp),
          configured(
              frontend::graph::SDPA_backward_attributes().set_deterministic_algorithm(true)));
      output(d_q, &F::d_q);
      output(d_k, &F::d_k);
      output(d_v, &F::d_v);
    } else {
      const auto [out, log_sum_exp] =
          graph->sdpa(input(&F::q), input(&F::k), input(&F::v),
                      configured(frontend::graph::SDPA_attributes().set_generate_stats(true)));
      output(out, &F::out);
      output(log_sum_exp, &F::log_sum_exp);
    }
    return graph;
  }

  /// All that `of` reads.
  static std::vector<Index> key_of(const F& fused) {
    std::vector<Index> key{static_cast<Index>(fused.q.dtype()),
                           std::bit_cast<std::int32_t>(fused.scale), fused.ahead.value_or(-1),
                           fused.behind.value_or(-1)};
    for (const Operand operand : operands) {
      const Tensor& tensor = fused.*operand;
      key.push_back(tensor.dims());
      key.insert(key.end(), tensor.shape().begin(), tensor.shape().end());
      key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
    }
    return key;
  }

  static std::unordered_map<std::int64_t, void*> addresses_of(const F& fused) {
    std::unordered_map<std::int64_t, void*> addresses;
    for (const Operand operand : operands) {
      if (fused.*operand) addresses[id_of(operand)] = (fused.*operand).address();
    }
    return addresses;
  }

 private:
  using Attributes = frontend::graph::Tensor_attributes;

  static std::int64_t id_of(Operand operand) {
    return std::ranges::find(operands, operand) - operands.begin() + 1;
  }

  static frontend::DataType_t type_of(const Tensor& tensor) {
    if (tensor.dtype() == DType::f32) return frontend::DataType_t::FLOAT;
    return tensor.dtype() == DType::bf16 ? frontend::DataType_t::BFLOAT16
                                         : frontend::DataType_t::HALF;
  }

  static Attributes& lay_out(Attributes& attributes, const F& fused, Operand operand) {
    const Tensor view = (fused.*operand).transpose(1, 2);  // cuDNN counts heads before tokens.
    return attributes.set_uid(id_of(operand))
        .set_data_type(type_of(view))
        .set_dim({view.shape().begin(), view.shape().end()})
        .set_stride({view.strides().begin(), view.strides().end()});
  }
};

/// A cuDNN handle, and the plans that it has built.
class Cudnn {
 public:
  /// Returns why cuDNN has no kernel for `fused` on this GPU, or nothing once it is queued.
  std::string run(const FusedAttention& fused, cudaStream_t stream, const Allocator& allocate) {
    if (!handle_) {
      cudnnHandle_t handle = nullptr;
      check(cudnnCreate(&handle), "cudnnCreate");
      handle_ = {handle, cudnnDestroy};
    }
    check(cudnnSetStream(handle_.get(), stream), "cudnnSetStream");
    const Plan& plan = plan_for(fused);
    if (!plan.graph) return plan.refusal;
    std::int64_t bytes = 0;
    check(plan.graph->get_workspace_size(bytes), "sizing cuDNN's workspace");
    const Tensor workspace = allocate(bytes);
    auto addresses = CudnnGraph::addresses_of(fused);
    check(plan.graph->execute(handle_.get(), addresses, workspace.address()), "cuDNN's attention");
    return {};
  }

 private:
  struct Plan {
    std::shared_ptr<frontend::graph::Graph> graph;
    std::string refusal;
  };

  static constexpr std::size_t most_remembered = 256;

  const Plan& plan_for(const FusedAttention& fused) {
    const std::vector<Index> key = CudnnGraph::key_of(fused);
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (plans_.size() >= most_remembered) plans_.clear();
    const auto graph = CudnnGraph::of(fused);
    frontend::error_t status = graph->build(handle_.get(), {frontend::HeurMode_t::A});
    if (status.is_good()) return plans_[key] = {graph, {}};
    const std::string message = status.get_message();  // Later lines list each engine's refusal.
    return plans_[key] = {nullptr, concat("version ", cudnnGetVersion(),
                                          " has no plan: ", message.substr(0, message.find('\n')))};
  }

  std::shared_ptr<cudnnContext> handle_;
  std::map<std::vector<Index>, Plan> plans_;
};

}  // namespace detail

/// For `Options::attention_library`: cuDNN's attention and its backward, with every kind of mask.
inline AttentionLibrary cudnn_library() {
  return {"cuDNN",
          [cudnn = detail::Cudnn{}](const FusedAttention& fused, cudaStream_t stream,
                                    const Allocator& allocate) mutable {
            const std::string refusal = cudnn.run(fused, stream, allocate);
            detail::require<DeviceError>(refusal.empty(), refusal);
          },
          detail::print_note, /*least_ragged_flop*/ 1e12};
}

}  // namespace tpkit::cuda
