#pragma once

#include <array>
#include <functional>
#include <memory>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/quant/matmul.hpp"

// The two products of a linear's backward, with the bits of one rank. By default each rank sums
// over its own outputs or tokens, and the ranks add those partial sums. Here they exchange the
// operands instead: a rank computes a slice of the result over all the terms, and leaves zeros in
// the rest. The arithmetic stays divided, and whatever then adds the ranks' results adds only
// zeros.

namespace tpkit::detail {

/// Each takes dense or FP8 matrices, and returns f32.
struct ExactProducts {
  /// d_out weight. The rows of `weight` are the layer's outputs from number `first` on.
  std::function<Tensor(const Matrix& d_out, const Matrix& weight, Index first)> to_input;
  /// d_out^T x
  std::function<Tensor(const Matrix& d_out, const Matrix& x)> to_weight;
  /// `transform(x)`, for a transform whose backward mixes the columns of `to_input`'s result.
  std::function<Tensor(const Tensor& x, const std::function<Tensor(const Tensor&)>& transform)>
      through;
};

/// The products for a layer's share that starts at output `first`. Empty for the default ones.
struct ExactBackward {
  std::shared_ptr<const ExactProducts> products{};
  Index first = 0;
};

/// The transpose of `matrix`, with `codes` for its own. A single column gets a gap after each
/// element, or its transpose would pass for a row, which a device may multiply in another order.
template <Device D>
Matrix transposed_with(const D& device, Matrix matrix, const Tensor& codes) {
  matrix.codes = codes.detached();
  if (codes.size(1) == 1) {
    const Tensor spaced = device.empty(codes.shape().with(1, 2), codes.dtype()).slice(1, {0, 1});
    matrix.codes = reduce_into(device, spaced, {matrix.codes});
  }
  return transposed(std::move(matrix));
}

/// The ranks of `comm` hold the same tokens and different outputs. If several hold an output, all
/// but one must have zeros in any element of its gradient.
template <Communicator Comm>
Tensor exact_input_gradient(const typename Comm::Device& device, const Comm& comm, Matrix d_out,
                            const Matrix& weight, Index first) {
  Tensor rows = weight.codes.detached();
  const Shape shape{d_out.codes.size(0), rows.size(1)};
  const Ranges columns = even_shares(comm, shape[1]);
  if (comm.size() > 1) {
    Call call("the exact gradient of a linear's input", shape, d_out.codes.dtype());
    call.values = {first, first + rows.size(0)};
    Ranges held;
    Ranges owned;
    Index outputs = 0;
    for (const Call& peer : gather_calls(comm, call)) {
      const Range share = held.emplace_back(Range{peer.values[0], peer.values[1]});
      owned.push_back({std::clamp(outputs, share.start, share.stop), share.stop});
      if (!share.empty()) outputs = std::max(outputs, share.stop);
    }
    const Layout of_d({shape[0], extent_of(held)});
    const Layout of_weight({extent_of(held), shape[1]});
    const std::array moves{
        Move{d_out.codes.detached(), Layout(of_d).split(1, held), of_d},
        Move{rows.slice(0, at(owned, comm.rank()).shifted(-first)),
             Layout(of_weight).split(0, owned), Layout(of_weight).split(1, columns)}};
    const Tensors moved =
        Pending(comm, moves, Reduction::sum, call.name(), Agreement::assumed).wait();
    d_out.codes = moved[0];
    d_out.columns = moved[0].size(1);
    rows = moved[1];
  }
  Tensor out = comm.size() > 1 ? zeros(device, shape) : device.empty(shape, DType::f32);
  tpkit::matmul(device, out.slice(1, at(columns, comm.rank())), d_out,
                transposed_with(device, weight, rows));
  return out;
}

/// The ranks of `comm` hold the same outputs and different tokens, in the order of the ranks. They
/// divide the wider operand, and gather the other.
template <Communicator Comm>
Tensor exact_weight_gradient(const typename Comm::Device& device, const Comm& comm,
                             const Matrix& d_out, const Matrix& x) {
  Tensors operands{d_out.codes.detached(), x.codes.detached()};
  const Shape shape{operands[0].size(1), operands[1].size(1)};
  const int wider = shape[0] >= shape[1] ? 0 : 1;
  const Ranges slices = even_shares(comm, shape[wider]);
  if (comm.size() > 1) {
    constexpr std::string_view name = "the exact gradient of a linear's weight";
    const Ranges tokens = exchange_lengths(comm, operands[0], 0, name);
    std::vector<Move> moves;
    for (const int side : {0, 1}) {
      const Layout whole({extent_of(tokens), shape[side]});
      moves.push_back({at(operands, side), Layout(whole).split(0, tokens),
                       side == wider ? Layout(whole).split(1, slices) : whole});
    }
    operands = Pending(comm, moves, Reduction::sum, name, Agreement::assumed).wait();
  }
  Tensor out = comm.size() > 1 ? zeros(device, shape) : device.empty(shape, DType::f32);
  tpkit::matmul(device, out.slice(wider, at(slices, comm.rank())),
                transposed_with(device, d_out, operands[0]),
                transposed_with(device, x, operands[1]));
  return out;
}

/// The backward of `transform` gets the whole gradient on every rank, and each keeps its own
/// columns of the result.
template <Communicator Comm>
Tensor exact_transform(const Comm& comm, const Tensor& x,
                       const std::function<Tensor(const Tensor&)>& transform) {
  const auto& device = comm.device();
  const auto keep_own = [comm](const Tensor& d) {
    const Range own = at(even_shares(comm, d.size(-1)), comm.rank());
    const Tensor kept = zeros(comm.device(), d.shape());
    copy(comm.device(), kept.slice(-1, own), d.slice(-1, own));
    return Tensors{kept};
  };
  const Tensor y = transform(record(contiguous(device, x.detached()), {x}, keep_own));
  const auto gather = [comm](const Tensor& d) { return Tensors{all_reduce(comm, d)}; };
  return record(contiguous(device, y.detached()), {y}, gather, IfUnused::run);
}

/// For a linear whose outputs are divided over `outputs`, and whose tokens over `tokens`. The
/// products run on `device`, which is exact.
template <Communicator Comm>
std::shared_ptr<const ExactProducts> exact_products(const typename Comm::Device& device,
                                                    const Comm& outputs, const Comm& tokens) {
  return std::make_shared<const ExactProducts>(
      ExactProducts{[=](const Matrix& d_out, const Matrix& weight, Index first) {
                      return exact_input_gradient(device, outputs, d_out, weight, first);
                    },
                    [=](const Matrix& d_out, const Matrix& x) {
                      return exact_weight_gradient(device, tokens, d_out, x);
                    },
                    [=](const Tensor& x, const auto& transform) {
                      return exact_transform(outputs, x, transform);
                    }});
}

}  // namespace tpkit::detail
