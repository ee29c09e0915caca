#pragma once

#include <map>
#include <string>
#include <vector>

#include "tpkit/ops/parameter.hpp"
#include "tpkit/partition/axes.hpp"

// A layer knows only its own rank's part of a weight. The census gathers every rank's, for
// training.

namespace tpkit::detail {

/// One parameter of one pipeline rank, and which part of the tensor each rank there holds.
struct ParameterUse {
  int pp;  ///< The pp coordinate of the ranks that have the parameter.
  int dim;
  DType dtype;
  std::vector<Ranges> held;  ///< Indices along `dim`, for each position along the tensor's `axes`.
  Parameter local;           ///< Absent on other pp coordinates.
};

/// One of a model's tensors. It has several uses if it is fused or tied.
struct TensorUses {
  Shape whole;
  AxisNames axes;  ///< The mesh axes that it is split over: tp, or the experts' axes.
  bool of_linear = false;
  std::vector<ParameterUse> uses{};
};

using Census = std::map<std::string, TensorUses, std::less<>>;

/// Serialises lists of numbers, each prefixed with its length.
class NumberStream {
 public:
  template <class Numbers>
  void put(const Numbers& list) {
    numbers_.push_back(std::distance(list.begin(), list.end()));
    numbers_.insert(numbers_.end(), list.begin(), list.end());
  }

  std::vector<Index> take() {
    const auto first = numbers_.begin() + read_ + 1;
    read_ += 1 + first[-1];
    return {first, numbers_.begin() + read_};
  }

  void put_ranges(const Ranges& ranges) {
    std::vector<Index> bounds;
    for (const Range range : ranges) bounds.insert(bounds.end(), {range.start, range.stop});
    put(bounds);
  }

  Ranges take_ranges() {
    const std::vector<Index> bounds = take();
    Ranges ranges;
    for (std::size_t i = 0; i < bounds.size(); i += 2) ranges.push_back({bounds[i], bounds[i + 1]});
    return ranges;
  }

  std::string take_text() {
    std::string text;
    for (const Index letter : take()) text += static_cast<char>(letter);
    return text;
  }

  Shape take_shape() {
    Shape shape;
    for (const Index size : take()) shape.push_back(size);
    return shape;
  }

  /// All-gathers the streams of the ranks of `comm`, concatenated in rank order.
  template <Communicator Comm>
  void gather(const Comm& comm) {
    const Tensor all = all_gather_along_dim(comm, upload(comm.device(), from_values(numbers_)), 0);
    numbers_ = to_values<Index>(comm.device().download(all));
  }

 private:
  std::vector<Index> numbers_;
  Index read_ = 0;
};

inline void put_parameter(NumberStream& stream, const MeshShape& mesh,
                          const ParameterState& state) {
  const ParameterShare& share = state.share;
  require(!share.name.empty(), "a parameter of shape ", share.whole,
          " has no name; give the weights that its layer is built from a `name`");
  stream.put(share.name);
  stream.put(share.whole);
  stream.put(Shape{share.dim, static_cast<Index>(state.dtype), state.of_linear ? 1 : 0});
  stream.put_ranges(share.held);
  std::vector<Index> axes;  // By their number in the mesh.
  for (Index number = 0; number < std::ssize(mesh.axes()); ++number) {
    const std::string& name = at(mesh.axes(), number).name;
    if (state.axes.empty() ? name == "tp" : std::ranges::count(state.axes, name) > 0)
      axes.push_back(number);
  }
  stream.put(axes);
}

/// The parameters of one pipeline rank, in order: a tensor's name, and an index into its `uses`.
using UseList = std::vector<std::pair<std::string, std::size_t>>;

/// Adds the next parameter of `stream` to the census, as held by `rank` of the stage `pp`. `number`
/// is the parameter's index in `listed`, which is filled from the stage's first rank.
inline void take_parameter(NumberStream& stream, const MeshShape& mesh, Census& census, int pp,
                           int rank, std::size_t number, UseList& listed) {
  const std::string name = stream.take_text();
  const Shape whole = stream.take_shape();
  const std::vector<Index> facts = stream.take();
  const Ranges held = stream.take_ranges();
  AxisNames axes;
  for (const Index axis : stream.take()) axes.push_back(at(mesh.axes(), axis).name);

  TensorUses& tensor = census.try_emplace(name, TensorUses{whole, axes}).first->second;
  require(tensor.axes == axes, "two parameters are named ", name, ", but cut along different axes");
  require(tensor.whole == whole, "two parameters are named ", name, ", of shapes ", tensor.whole,
          " and ", whole);
  tensor.of_linear = tensor.of_linear || facts[2] != 0;
  if (number == listed.size()) {
    listed.emplace_back(name, tensor.uses.size());
    tensor.uses.push_back({pp, static_cast<int>(facts[0]), static_cast<DType>(facts[1]), {}, {}});
    tensor.uses.back().held.resize(to_size(size_along(mesh, axes)));
  }
  require(listed[number].first == name,
          "the ranks of a stage list different parameters: ", listed[number].first, " and ", name);
  at(tensor.uses[listed[number].second].held, position_along(mesh, axes, rank)) = held;
}

/// Gathers which part of each tensor every rank holds. All ranks must call it.
template <Communicator Comm>
Census take_census(const Mesh<Comm>& mesh, const Parameters& parameters) {
  const MeshShape& shape = mesh.plan().mesh();
  // A stage's first ranks are its first tp group. The other ranks hold copies of that group's
  // parameters, unless experts are split over other axes.
  const bool by_tp = std::ranges::all_of(parameters, [](const Parameter& parameter) {
    return std::ranges::count(parameter.state().axes, "tp") == std::ssize(parameter.state().axes);
  });
  const Comm& distinct = by_tp ? mesh.tp() : mesh.stage();
  NumberStream stream;
  stream.put(Shape{std::ssize(parameters), distinct.size()});
  for (const Parameter& parameter : parameters) put_parameter(stream, shape, parameter.state());
  stream.gather(distinct);
  stream.gather(mesh.pp());

  Census census;
  for (int pp = 0; pp < mesh.pp().size(); ++pp) {
    UseList listed;
    for (int rank = 0, ranks = 1; rank < ranks; ++rank) {
      const std::vector<Index> sizes = stream.take();
      const std::size_t count = to_size(sizes[0]);
      ranks = static_cast<int>(sizes[1]);
      require(rank == 0 || count == listed.size(), "the ranks of a stage list ", listed.size(),
              " and ", count, " parameters");
      for (std::size_t number = 0; number < count; ++number) {
        take_parameter(stream, shape, census, pp, rank, number, listed);
      }
    }
    for (std::size_t i = 0; pp == mesh.pp().rank() && i < listed.size(); ++i) {
      census.at(listed[i].first).uses[listed[i].second].local = parameters[i];
    }
  }
  return census;
}

}  // namespace tpkit::detail
