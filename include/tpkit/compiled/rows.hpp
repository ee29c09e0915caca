#pragma once

#include "tpkit/cpu/lanes.hpp"
#include "tpkit/layers/key_pool.hpp"
#include "tpkit/ops/activation.hpp"
#include "tpkit/ops/delta_rule.hpp"
#include "tpkit/ops/elementwise.hpp"
#include "tpkit/ops/norm.hpp"
#include "tpkit/ops/rotary.hpp"
#include "tpkit/ops/softmax.hpp"
#include "tpkit/ops/sums.hpp"
#include "tpkit/ops/token_rounding.hpp"
#include "tpkit/ops/top_k.hpp"
#include "tpkit/ops/wire.hpp"
#include "tpkit/quant/dequantize.hpp"
#include "tpkit/quant/int8.hpp"
#include "tpkit/quant/quantize.hpp"
#include "tpkit/quant/quantize_scaled.hpp"

// tpkit::compiled holds the CPU's loops over the larger functors of `for_rows`. Each is most of
// the code of any operation that uses it.

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a keyword or nothing, and types.
#define TPKIT_ROW_LOOPS(EXTERN, ...)                              \
  EXTERN template void cpu::detail::run_rows(__VA_ARGS__, Range); \
  EXTERN template void cpu::detail::run_rows_plainly(__VA_ARGS__, Range);

#define TPKIT_ROW_LOOPS_OF_TYPE(EXTERN, T)                                                  \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::Activate<T>)                                       \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::ActivateBackward<T>)                               \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::AddAndNormalize<T>)                                \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::AddResidual<T>)                                    \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::Affine<T, T>)                                      \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DecodeBlocks<T, E2M1, tpkit::detail::DecodeNvfp4>) \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DecodeElements<T, E4M3>)                           \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DecodeElements<T, E5M2>)                           \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DecodeElements<T, std::int8_t>)                    \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DecodeFromWire<T>)                                 \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DecodeRuns<T>)                                     \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DivideByLargest<T>)                                \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::EncodeForWire<T>)                                  \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::LargestMagnitude<T>)                               \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::Normalize<T>)                                      \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::NormalizeAndRotate<T>)                             \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::NormalizeBackward<T>)                              \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::QuantizeNvfp4<T>)                                  \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::QuantizeRuns<E4M3, T>)                             \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::QuantizeRuns<std::int8_t, T>)                      \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::Rescale<E4M3, T>)                                  \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::Rescale<E5M2, T>)                                  \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::RotateAndStore<T, T>)                              \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::RotateBackward<T>)                                 \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::RoundToInt8<T>)                                    \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::RowProducts<T>)                                    \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::ScalesForRuns<T>)                                  \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::SelectTop<T>)                                      \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::Softmax<T>)                                        \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::SoftmaxBackward<T>)

#define TPKIT_ROW_INSTANCES(EXTERN)                                       \
  namespace tpkit {                                                       \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DeltaRule)                       \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::DeltaRuleBackward)               \
  TPKIT_ROW_LOOPS(EXTERN, tpkit::detail::RotateAndStore<float, BFloat16>) \
  TPKIT_ROW_LOOPS_OF_TYPE(EXTERN, float)                                  \
  TPKIT_ROW_LOOPS_OF_TYPE(EXTERN, BFloat16)                               \
  TPKIT_ROW_LOOPS_OF_TYPE(EXTERN, Float16)                                \
  }
// NOLINTEND(bugprone-macro-parentheses)

TPKIT_ROW_INSTANCES(extern)
