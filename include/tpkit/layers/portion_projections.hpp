#pragma once

#include <functional>
#include <vector>

#include "tpkit/layers/attention_heads.hpp"
#include "tpkit/layers/parallel_attention.hpp"

// The linears before and after attention, one chunk of heads at a time. In a short sequence they
// are most of the work, so only they are long enough to overlap with sp's and the ring's transfers.

namespace tpkit::detail {

/// Whether a projection with this many `features` is worth cutting into `products` matmuls, each of
/// which reads all the tokens again. With tp the projections overlap with tp's exchanges instead,
/// and with `fixed_order` their sums may not be split.
template <Communicator Comm>
bool worth_slicing(const Mesh<Comm>& mesh, Index features, Index products) {
  return !runs_in_waves<Comm> && mesh.tp().size() == 1 && !mesh.fixed_order() &&
         features / products >= mesh.options().overlap_rows;
}

/// Projects `x` by the `layers` q, k and v, for only the heads that are asked for.
template <Communicator Comm>
HeadSource<typename Comm::Device> projected_heads(const Mesh<Comm>& mesh,
                                                  const AttentionRoute& route, const Tensor& x,
                                                  const std::vector<Linear>& layers,
                                                  const AttentionHeads<Comm>& heads,
                                                  const Rotation& rotation) {
  const auto wire = wire_of_sp(mesh, x);
  const auto take = [&device = mesh.device(), &route, wire, x, layers, rotation,
                     head_dim = heads.head_dim(),
                     norms = heads.norms_by_head(x)](Range parts, Index portion) {
    const Ranges places = places_of(route, portion, parts.start);
    std::vector<Linear> slices;
    for (Index part = parts.start; part < parts.stop; ++part) {
      for (const Range run : places) {
        if (!run.empty())
          slices.push_back(select_outputs(at(layers, part), {run.scaled(head_dim)}));
      }
    }
    Tensors outputs;
    if (share_input(x, slices)) {
      outputs = apply_together(device, x, slices, std::identity{});
    } else {
      for (const Linear& slice : slices) outputs.push_back(linear(device, x, slice));
    }

    std::vector<PlacedHeads> projected;
    const Index each = std::ssize(outputs) / parts.size();
    for (Index part = parts.start; part < parts.stop; ++part) {
      const auto first = outputs.begin() + (part - parts.start) * each;
      Tensor y = each == 1 ? *first : concatenate(device, Tensors(first, first + each), -1);
      y = y.unflatten(-1, {total_length(places), head_dim});
      if (part < 2) y = normalize_and_rotate(device, y, at(norms, part), rotation);
      projected.push_back({wire.encode(y), end_to_end(places)});
    }
    return projected;
  };
  return {wire, {kv_parts, q_part}, take};
}

/// Sums `terms` in place into the first, which is safe since no backward reads a matmul's output.
template <Device D>
Tensor sum_into_first(const D& device, const Tensors& terms) {
  if (terms.size() == 1) return terms[0];
  return record(Tensors{reduce_into(device, terms[0].detached(), terms)}, terms,
                [count = terms.size()](const Tensors& d) { return Tensors(count, d[0]); })[0];
}

/// Adds the projection of each portion's result by `layer` to the f32 `total`.
template <Device D>
HeadSink projecting_sink(const D& device, const AttentionRoute& route, const Linear& layer,
                         Tensor& total) {
  return [&device, &route, layer, &total](Index portion, const Tensor& result) {
    Tensors terms = total ? Tensors{total} : Tensors{};
    for_each_run(route, portion, result, [&](Range heads, const Tensor& run) {
      const Linear slice = slice_inputs(layer, heads.scaled(run.size(-1))).linear;
      terms.push_back(linear(device, run.flatten(-2, -1), slice, DType::f32));
      if (terms.size() == 3) terms = {sum_into_first(device, terms)};
    });
    total = sum_into_first(device, terms);
  };
}

}  // namespace tpkit::detail
