// tpkit._native: the partitions, routes and host collectives that the Python package builds on.
// python/tpkit/_native.pyi gives the types.

#include <optional>
#include <string_view>
#include <tuple>

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/partition/plan.hpp"
#include "tpkit/quant/linear.hpp"

#include "process_group.hpp"
#include "replays.hpp"
#include "shares.hpp"

namespace tpkit::python {
namespace {

using namespace nb::literals;
using Weights = std::vector<double>;

/// A dimension and the ranks' shares of it. Nothing if every rank holds the whole tensor.
using Split = std::optional<std::pair<int, Shares>>;

Layout layout_of(const Sizes& shape, const Split& split) {
  Layout whole(shape_of(shape));
  return split ? std::move(whole).split(split->first, split->second) : whole;
}

void bind_errors(nb::module_& module) {
  const nb::exception<CommError> comm(module, "CommError", PyExc_RuntimeError);
  const nb::exception<MismatchError> mismatch(module, "MismatchError", comm);
  const nb::exception<TimeoutError> timeout(module, "TimeoutError", comm);
  const nb::exception<PeerError> peer(module, "PeerError", comm);
  const nb::exception<InvalidArgument> invalid(module, "InvalidArgument", PyExc_ValueError);
}

void bind_partitions(nb::module_& module) {
  module.def("aligned_balanced_ranges", [](Index total, Index parts, Index unit, bool allow_empty) {
    Ranges ranges = aligned_balanced_ranges(total, parts, unit, EmptyShares::allow);
    // The library's own message names a C++ option.
    detail::require(allow_empty || !ranges.back().empty(), "cannot cut ", total, " into ", parts,
                    " non-empty ranges in units of ", unit,
                    "; pass allow_empty=True if some may be empty");
    return ranges;
  });
  module.def("weighted_ranges", [](Index total, const Weights& weights, Index unit) {
    return weighted_ranges(total, weights, unit);
  });
  module.def("range_lengths", [](const Ranges& ranges) { return range_lengths(ranges); });
  module.def("localize_segments",
             [](const std::vector<Segment>& segments, Index start, Index stop) {
               return localize_segments(segments, start, stop);
             });
  module.def("split_heads", [](Index heads, Index kv_heads, const Weights& weights) {
    std::pair<Ranges, Ranges> shares;
    for (const HeadShare share : split_heads(all_heads(heads, kv_heads), weights)) {
      shares.first.push_back(share.query);
      shares.second.push_back(share.kv());
    }
    return shares;
  });
  module.def("split_features", [](Index width, const Weights& weights, Index alignment) {
    return Plan({{"tp", static_cast<int>(weights.size())}}, weights).features(width, alignment);
  });
  module.def("mesh_axis", [](int tp, int sp, const Weights& shares, std::string_view axis) {
    const Plan plan({{"tp", tp}, {"sp", sp}}, shares);
    std::vector<std::vector<int>> groups(detail::to_size(axis == "tp" ? sp : tp));
    for (int rank = 0; rank < plan.mesh().ranks(); ++rank)
      detail::at(groups, plan.mesh().coordinate(rank, axis == "tp" ? "sp" : "tp")).push_back(rank);
    return std::pair(groups, plan.weights(axis));
  });
}

void bind_shares(nb::module_& module) {
  module.def("scaled", scaled).def("covering", covering).def("sliced", sliced);
  module.def("position", position).def("joined", joined).def("owned", owned);
  module.def("located", located).def("reshaped", reshaped).def("attention_runs", attention_runs);
  nb::class_<Replays>(module, "Replays")
      .def(nb::init<nb::object, nb::handle>())
      .def("run", &Replays::operator());
}

/// A `detail::Route` as tuples, for tensors that only PyTorch can copy. See `Route` in group.py.
auto route(const Sizes& shape, const Split& from, const Split& to, int rank, int ranks) {
  const detail::Route route(layout_of(shape, from), layout_of(shape, to), rank, ranks);
  using Copy = std::tuple<Sizes, Sizes, Sizes>;
  using Source = std::pair<int, Sizes>;
  std::vector<std::tuple<int, Sizes, std::vector<Copy>>> outgoing;
  std::vector<std::pair<int, Sizes>> incoming;
  std::vector<std::tuple<Sizes, Sizes, std::vector<Source>>> cells;
  for (const detail::Parcel& parcel : route.outgoing) {
    std::vector<Copy> copies;
    for (const detail::Overlap& part : parcel.overlaps)
      copies.emplace_back(sizes_of(part.size), sizes_of(part.in_sender), sizes_of(part.in_message));
    outgoing.emplace_back(parcel.peer, sizes_of(parcel.shape), copies);
  }
  for (const detail::Parcel& parcel : route.incoming) {
    if (parcel.peer != rank) incoming.emplace_back(parcel.peer, sizes_of(parcel.shape));
  }
  for (const detail::Cell& cell : route.cells) {
    std::vector<Source> sources;
    for (const detail::Cell::Source& source : cell.sources)
      sources.emplace_back(route.incoming[source.parcel].peer, sizes_of(source.start));
    cells.emplace_back(sizes_of(cell.box.size), sizes_of(cell.box.start), sources);
  }
  return std::tuple(sizes_of(route.input_shape), sizes_of(route.output_shape), outgoing, incoming,
                    cells);
}

nb::object move(const ProcessGroup& group, std::string_view name, const Capsule& local,
                const Sizes& shape, const Split& from, const Split& to) {
  const Move move{tensor_of(local), layout_of(shape, from), layout_of(shape, to)};
  Tensor result;
  {
    const nb::gil_scoped_release unlocked;
    result = from || to
                 ? detail::redistribute_in(detail::describe_moves(name, {&move, 1}, Reduction::sum),
                                           group, move, Reduction::sum)
                 : detail::all_reduce_as(name, group, move.local, Reduction::sum);
  }
  return capsule_of(result);
}

Sizes agree(const ProcessGroup& group, std::string_view name, std::string_view details,
            Index value) {
  detail::Fingerprint fingerprint;
  fingerprint.add(details);
  detail::Call call(name, {}, DType::boolean, fingerprint);
  call.values[0] = value;
  const nb::gil_scoped_release unlocked;
  Sizes values;
  for (const detail::Call& rank : detail::gather_calls(group, call))
    values.push_back(rank.values[0]);
  return values;
}

void bind_collectives(nb::module_& module) {
  module.def("default_timeout", [] { return detail::default_timeout().count(); });
  module.def("route", route, "shape"_a, "source"_a.none(), "target"_a.none(), "rank"_a, "ranks"_a);
  nb::class_<ProcessGroup>(module, "ProcessGroup")
      .def(nb::init<int, std::vector<int>, nb::object>())
      .def_prop_ro("shares_memory", [](const ProcessGroup& group) { return !!group.window(); })
      .def("move", move, "name"_a, "local"_a, "shape"_a, "source"_a.none(), "target"_a.none())
      .def("agree", agree);
}

/// The codes, block scales and `in_features` of an NVFP4 weight.
using Nvfp4Weight = std::tuple<Capsule, Capsule, Index>;

Nvfp4Linear nvfp4_of(const Nvfp4Weight& weight) {
  const auto& [codes, scales, columns] = weight;
  return {{tensor_of(codes), tensor_of(scales), GlobalScale::of(1), columns}};
}

nb::tuple codes_and_scales(const Nvfp4Linear& linear) {
  return nb::make_tuple(capsule_of(linear.weight.codes), capsule_of(linear.weight.scales));
}

void bind_nvfp4(nb::module_& module) {
  module.def("select_nvfp4_outputs", [](const Nvfp4Weight& weight, const Ranges& ranges) {
    return codes_and_scales(select_nvfp4_outputs(nvfp4_of(weight), ranges));
  });
  module.def("slice_nvfp4_inputs", [](const Nvfp4Weight& weight, Index start, Index stop) {
    return codes_and_scales(slice_nvfp4_inputs(nvfp4_of(weight), start, stop).linear);
  });
}

}  // namespace
}  // namespace tpkit::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // Groups last as long as the interpreter.
  tpkit::python::bind_errors(module);
  tpkit::python::bind_partitions(module);
  tpkit::python::bind_shares(module);
  tpkit::python::bind_collectives(module);
  tpkit::python::bind_nvfp4(module);
}
