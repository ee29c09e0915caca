#pragma once

#include "tpkit/quant/quantize.hpp"

// Activations in FP8 while they are exchanged. Each row travels as its E4M3 codes and then its own
// f32 scale, so ranks share no scale, and the result does not depend on the number of ranks.

namespace tpkit::detail {

inline constexpr Index wire_scale_bytes = sizeof(float);

template <class T>
struct EncodeForWire {
  Rows<const T> x;
  Rows<E4M3> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const T* in = x[row];
    E4M3* to = out[row];
    const float step =
        lanes.max(width, [&](Index i) { return magnitude(in[i]); }) / E4M3::largest();
    const float scale = step > 1e-37F ? step : 1e-37F;
    lanes.for_each(width, [&](Index i) { to[i] = E4M3(in[i] / scale); });
    lanes.for_each(1, [&](Index) { memcpy(static_cast<void*>(to + width), &scale, sizeof scale); });
  }
};

template <class T>
struct DecodeFromWire {
  Rows<const E4M3> codes;
  Rows<T> out;
  Index width;

  TPKIT_HOST_DEVICE void operator()(Index row, auto lanes) const {
    const E4M3* in = codes[row];
    const auto scale = load<float>(in + width);
    T* to = out[row];
    lanes.for_each(width, [&](Index i) { to[i] = T(in[i] * scale); });
  }
};

/// How some activations travel: in FP8, or as they are.
template <Device D>
class Wire {
 public:
  /// If `example` is on a tape, the activations are never encoded, whatever `fp8` says.
  Wire(const D& device, bool fp8, const Tensor& example)
      : device_(device), dtype_(example.dtype()), fp8_(fp8 && !recording_of(example)) {}

  /// The elements that a row of `width` takes on the wire.
  Index width(Index width) const { return fp8_ ? width + wire_scale_bytes : width; }

  Tensor encode(const Tensor& x) const {
    if (!fp8_) return x;
    const Tensor matrix = as_matrix(device_, x);
    const Tensor out = device_.empty({matrix.size(0), width(x.size(-1))}, DType::e4m3);
    dispatch(dtype_, [&]<class T>(T) {
      device_.for_rows(out.size(0), x.size(-1),
                       EncodeForWire<T>{Rows<const T>(matrix), Rows<E4M3>(out), x.size(-1)});
    });
    return out.reshape(x.shape().with(-1, out.size(1)));
  }

  Tensor decode(const Tensor& x) const {
    if (!fp8_) return x;
    const Tensor matrix = as_matrix(device_, x);
    const Tensor out = device_.empty({matrix.size(0), x.size(-1) - wire_scale_bytes}, dtype_);
    dispatch(dtype_, [&]<class T>(T) {
      device_.for_rows(out.size(0), out.size(1),
                       DecodeFromWire<T>{Rows<const E4M3>(matrix), Rows<T>(out), out.size(1)});
    });
    return out.reshape(x.shape().with(-1, out.size(1)));
  }

 private:
  D device_;
  DType dtype_;
  bool fp8_;
};

}  // namespace tpkit::detail
