// Instantiates the kernels other than attention alone, so that their machine code can be read.
#include "tpkit/cuda/matmul/few_rows.cuh"
#include "tpkit/cuda/matmul/normed_input.cuh"
#include "tpkit/cuda/matmul/tiled_product.cuh"
#include "tpkit/cuda/rows/pointwise.cuh"

namespace tpkit::cuda::detail {

template <class... Kernel>
void launch_all(const Kernel&... kernel) {
  (launch(kernel, 1, 0, nullptr), ...);
}

using T = BFloat16;
template void launch_all(const ForRows<Normalize<T>>&, const ForRows<NormalizeAndRotate<T>>&,
                         const ForRows<Activate<T>>&, const ForRows<AddResidual<T>>&,
                         const ForRows<Affine<T, float>>&, const ForRows<LargestMagnitude<T>>&,
                         const ForRows<Rescale<E4M3, T>>&, const FewRows<T, Nvfp4Reader>&,
                         const FewRows<T, ByteReader<E4M3>>&,
                         const FewRows<T, ByteReader<std::int8_t>>&,
                         const FewRows<T, DenseReader<T>>&, const FewRows<T, StridedReader<T>>&,
                         const FewRows<T, RunReader>&);
template void launch_all(const ForRows<NormalizeBackward<T>>&, const ForRows<RotateBackward<T>>&,
                         const ForRows<ActivateBackward<T>>&, const ForRows<GateBackward<T>>&,
                         const ForRows<QuantizeNvfp4<T>>&, const ForRows<NormalizeAndQuantize<T>>&);

}  // namespace tpkit::cuda::detail
