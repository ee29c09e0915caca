#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/layers/head_portions.hpp"

// The linears before and after attention, a portion of the heads at a time.

namespace tpkit::detail {

/// Whether a projection of so many `features` is worth cutting into `products`, each of which makes
/// a pass of its own over the rows. With tp the projections cover tp's exchanges instead, and on an
/// exact mesh their sums may not be cut.
template <Communicator Comm>
bool worth_slicing(const Mesh<Comm>& mesh, Index features, Index products) {
  return !runs_in_waves<Comm> && mesh.tp().size() == 1 && !mesh.fixed_order() &&
         features / products >= mesh.options().overlap_rows;
}

/// Ranges of the same sizes as `ranges`, laid end to end from 0.
inline Ranges end_to_end(Ranges ranges) {
  Index start = 0;
  for (Range& range : ranges) start = (range = Range{0, range.size()}.shifted(start)).stop;
  return ranges;
}

/// Places in a `Qkv`.
inline constexpr Range q_part{0, 1};
inline constexpr Range kv_parts{1, 3};

/// Gives the q, k and v of this rank's gathered tokens, a portion of the heads at a time: out of
/// whole projections, or by projecting only those heads.
template <Communicator Comm>
class QkvSource {
 public:
  /// [batch, tokens, heads, head_dim], and where the heads that were asked for are in it.
  struct Heads {
    Tensor x;
    Ranges places;
  };

  /// `whole` has the heads `share`.
  QkvSource(const Mesh<Comm>& mesh, Qkv whole, HeadShare share)
      : device_(mesh.device()), wire_(wire_of(mesh, whole[0])), share_(share) {
    for (std::size_t part = 0; part < 3; ++part)
      whole_[part] = wire_.encode(std::exchange(whole[part], {}));
  }

  /// For the `layers` q, k and v of `x`, which `may_slice`.
  QkvSource(const Mesh<Comm>& mesh, const Tensor& x, std::vector<Linear> layers,
            const AttentionHeads<Comm>& heads, const Rotation& rotation)
      : device_(mesh.device()),
        wire_(wire_of(mesh, x)),
        share_(heads.share()),
        x_(x),
        layers_(std::move(layers)),
        norms_(heads.norms_by_head(x)),
        rotation_(rotation),
        head_dim_(heads.head_dim()) {}

  /// The parts of a `Qkv` that are made together, in the order to take them in.
  Ranges steps() const { return x_ ? Ranges{kv_parts, q_part} : Ranges{{0, 3}}; }

  /// The wire that `take` encodes its results for.
  const Wire<typename Comm::Device>& wire() const { return wire_; }

  /// The `parts` of q, k and v for each of `shares`. After the `last` portion, the whole is let go.
  std::vector<Heads> take(Range parts, const HeadPortion& shares, bool last) {
    if (x_) return project(parts, places_of(parts.start, shares));
    std::vector<Heads> taken;
    for (Index part = parts.start; part < parts.stop; ++part) {
      Heads heads{at(whole_, part), places_of(part, shares)};
      if (last) at(whole_, part) = {};
      // The gradient of a whole tensor for each portion would be mostly zeros.
      if (recording_of(heads.x) && total_length(heads.places) < heads.x.size(-2))
        heads = {take_ranges(device_, heads.x, -2, heads.places), end_to_end(heads.places)};
      taken.push_back(std::move(heads));
    }
    return taken;
  }

 private:
  static Wire<typename Comm::Device> wire_of(const Mesh<Comm>& mesh, const Tensor& example) {
    return {mesh.device(), mesh.options().fp8_wire && mesh.sp().size() > 1, example};
  }

  Ranges places_of(Index part, const HeadPortion& shares) const {
    Ranges places;
    for (const HeadShare share : shares) {
      places.push_back(share.query.empty() ? Range{}
                       : part == 0         ? share.query.shifted(-share_.query.start)
                                           : share.kv().shifted(-share_.kv().start));
    }
    return places;
  }

  std::vector<Heads> project(Range parts, const Ranges& places) const {
    std::vector<Linear> slices;
    for (Index part = parts.start; part < parts.stop; ++part) {
      for (const Range heads : places) {
        if (!heads.empty())
          slices.push_back(select_outputs(at(layers_, part), {heads.scaled(head_dim_)}));
      }
    }
    Tensors outputs;
    if (share_input(x_, slices)) {
      outputs = apply_together(device_, x_, slices, std::identity{});
    } else {
      for (const Linear& slice : slices) outputs.push_back(linear(device_, x_, slice));
    }

    std::vector<Heads> projected;
    const Index each = std::ssize(outputs) / parts.size();
    for (Index part = parts.start; part < parts.stop; ++part) {
      const auto first = outputs.begin() + (part - parts.start) * each;
      Tensor y = each == 1 ? *first : concatenate(device_, Tensors(first, first + each), -1);
      y = y.unflatten(-1, {total_length(places), head_dim_});
      if (part < 2) y = normalize_and_rotate(device_, y, at(norms_, part), rotation_);
      projected.push_back({wire_.encode(y), end_to_end(places)});
    }
    return projected;
  }

  typename Comm::Device device_;
  Wire<typename Comm::Device> wire_;
  HeadShare share_;
  Qkv whole_;
  // If there is no whole:
  Tensor x_;
  std::vector<Linear> layers_;
  std::array<HeadNorm, 2> norms_;
  Rotation rotation_;
  Index head_dim_ = 0;
};

/// Takes attention's results a portion of the heads at a time, and gives their output projection:
/// of all together at the end, or as the f32 sum of each portion's.
template <Communicator Comm>
class OutputSink {
 public:
  /// `out` reads the heads `share`. If `sliced`, it `may_slice`, and `x` is the layer's input.
  OutputSink(const Mesh<Comm>& mesh, const RowParallelLinear<Comm>& out, HeadShare share,
             const Tensor& x, bool sliced)
      : device_(mesh.device()), out_(out), first_head_(share.query.start), dtype_(x.dtype()) {
    if (sliced) layer_ = out.layer_.value(x);
  }

  /// `x` is [batch, tokens, heads, head_dim], with the heads of `shares` laid end to end.
  void add(const Tensor& x, const HeadPortion& shares) {
    if (!layer_) return void(portions_.emplace_back(x, shares));
    Tensors terms = total_ ? Tensors{total_} : Tensors{};
    for_each_share(x, shares, [&](Range heads, const Tensor& part) {
      const Linear slice = slice_inputs(*layer_, heads.scaled(x.size(-1))).linear;
      terms.push_back(linear(device_, part.flatten(-2, -1), slice, DType::f32));
      if (terms.size() == 3) terms = {sum_into_first(terms)};
    });
    total_ = sum_into_first(terms);
  }

  /// [batch, own tokens, width], once all heads have been added. All ranks must call it.
  Tensor result(const TokenShare& tokens) {
    return layer_ ? out_.with_bias(total_, dtype_) : out_.forward(joined().flatten(-2, -1), tokens);
  }

 private:
  template <class Visit>
  void for_each_share(const Tensor& x, const HeadPortion& shares, Visit visit) const {
    Range place;
    for (const HeadShare share : shares) {
      place = Range{0, share.query.size()}.shifted(place.stop);
      if (!place.empty()) visit(share.query.shifted(-first_head_), x.slice(-2, place));
    }
  }

  Tensor joined() {
    const auto portions = std::exchange(portions_, {});
    if (portions.size() == 1) return portions[0].first;
    std::map<Index, Tensor> by_first_head;
    for (const auto& [x, shares] : portions) {
      for_each_share(x, shares,
                     [&](Range heads, const Tensor& part) { by_first_head[heads.start] = part; });
    }
    Tensors in_order;
    for (const auto& [head, part] : by_first_head) in_order.push_back(part);
    return concatenate(device_, in_order, -2);
  }

  /// No backward reads a product's output, so the first may be written over.
  Tensor sum_into_first(const Tensors& terms) const {
    if (terms.size() == 1) return terms[0];
    const Transfer sum{terms[0].detached(), terms};
    device_.transfer({&sum, 1}, Reduction::sum);
    return record(Tensors{sum.to}, terms,
                  [count = terms.size()](const Tensors& d) { return Tensors(count, d[0]); })[0];
  }

  typename Comm::Device device_;
  const RowParallelLinear<Comm>& out_;
  Index first_head_;
  DType dtype_;
  std::optional<Linear> layer_;                           // If sliced,
  Tensor total_;                                          // and the sum so far.
  std::vector<std::pair<Tensor, HeadPortion>> portions_;  // If not.
};

}  // namespace tpkit::detail
