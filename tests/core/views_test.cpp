#include <array>

#include "tpkit/core/span.hpp"
#include "tpkit/cpu/eigen.hpp"

#include "support/support.hpp"

#ifdef TPKIT_HAS_DLPACK
#include "tpkit/dlpack/dlpack.hpp"
#endif

namespace tests {
namespace {

template <class Dense>
concept Borrowable = requires { cpu::borrow(std::declval<Dense>()); };

static_assert(Borrowable<Eigen::MatrixXf&> && !Borrowable<Eigen::MatrixXf>);
static_assert(!Borrowable<decltype(Eigen::MatrixXf() + Eigen::MatrixXf())>);

}  // namespace

TEST_SUITE("core") {
  TEST_CASE("pointers and spans are viewed in place") {
    std::array<float, 6> values{0, 1, 2, 3, 4, 5};
    const Tensor matrix = borrow(std::span(values), {2, 3});
    as_span<float>(matrix.select(0, 1))[1] = 9;
    CHECK(values[4] == 9);
    CHECK(matrix.data<float>() == values.data());
    CHECK(as_span<const float>(matrix).size() == 6);
    CHECK(borrow(std::span<const float>(values)).shape() == Shape{6});
    CHECK(as_span<Index>(borrow(std::span<Index>())).empty());

    CHECK_FAILS(InvalidArgument, "needs 8 elements, got 6", borrow(std::span(values), {2, 4}));
    CHECK_FAILS(InvalidArgument, "strides [1, 3]", as_span<float>(matrix.transpose(0, 1)));
    CHECK_FAILS(InvalidArgument, "of f64, got f32", as_span<double>(matrix));
    CHECK_FAILS(InvalidArgument, "device memory",
                as_span<float>(Tensor::borrow(values.data(), {6}, Memory::device)));
  }

  TEST_CASE("Eigen's matrices are viewed in place, in either order") {
    Eigen::MatrixXf columns(2, 3);
    columns << 0, 1, 2, 3, 4, 5;
    CHECK(to_values<float>(cpu::borrow(columns)) == std::vector<float>{0, 1, 2, 3, 4, 5});
    CHECK(to_values<float>(cpu::borrow(columns.row(1))) == std::vector<float>{3, 4, 5});
    const Tensor block = cpu::borrow(columns.rightCols(2).transpose());
    CHECK(to_values<float>(block) == std::vector<float>{1, 4, 2, 5});

    cpu::as_eigen<float>(block)(1, 0) = 9;
    CHECK(columns(0, 2) == 9);
    CHECK(cpu::borrow(cpu::as_eigen<const float>(block)).strides() == block.strides());
    CHECK(cpu::as_eigen<const float>(cpu::borrow(columns).select(0, 1))(2, 0) == 5);

    CHECK_FAILS(InvalidArgument, "[1, 2, 2]", cpu::as_eigen<float>(block.with_batch()));
    CHECK_FAILS(InvalidArgument, "of f64, got f32", cpu::as_eigen<double>(block));
  }

#ifdef TPKIT_HAS_DLPACK
  TEST_CASE("DLPack carries every type and keeps the memory alive") {
    for (std::size_t index = 0; index < detail::dtype_names.size(); ++index) {
      const auto dtype = static_cast<DType>(index);
      Tensor tensor = host_zeros({3, 5}, dtype).slice(1, {1, 3}).transpose(0, 1);
      const std::weak_ptr<const void> memory = tensor.owner();
      Tensor back = dlpack::adopt(dlpack::share(tensor));
      CHECK(back.address() == tensor.address());
      CHECK(back.dtype() == dtype);
      CHECK(back.shape() == Shape{2, 3});
      CHECK(back.strides() == Strides{1, 5});
      tensor = {};
      CHECK(!memory.expired());
      back = {};
      CHECK(memory.expired());
    }
  }

  TEST_CASE("DLPack's offsets, devices and faults") {
    std::array<std::int32_t, 7> values{0, 1, 2, 3, 4, 5, 6};
    std::array<Index, 2> shape{2, 3};
    DLTensor source{values.data(), {kDLCPU, 0}, 2, {kDLInt, 32, 1}, shape.data(), nullptr, 4};
    CHECK(to_values<int>(dlpack::borrow(source)) == std::vector{1, 2, 3, 4, 5, 6});

    source.device = {kDLCUDA, 3};
    DLManagedTensor* on_gpu = dlpack::share(dlpack::borrow(source), 3);
    CHECK(on_gpu->dl_tensor.device.device_id == 3);
    CHECK(dlpack::adopt(on_gpu).memory() == Memory::device);

    int deletions = 0;
    DLManagedTensor managed{source, &deletions,
                            [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
    managed.dl_tensor.dtype = {kDLComplex, 64, 1};
    CHECK_FAILS(InvalidArgument, "code 5 with 64 bits", dlpack::adopt(&managed));
    CHECK(deletions == 1);

    source.device = {kDLVulkan, 0};
    CHECK_FAILS(InvalidArgument, "device type is 7", dlpack::borrow(source));
    std::array<Index, 2> backwards{3, -1};
    source.strides = backwards.data();
    CHECK_FAILS(InvalidArgument, "negative stride -1", dlpack::borrow(source));
    source.ndim = 9;
    CHECK_FAILS(InvalidArgument, "DLPack's has 9", dlpack::borrow(source));
  }
#endif
}

}  // namespace tests
