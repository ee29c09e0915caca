#pragma once

#include <map>
#include <string>
#include <vector>

#include "tpkit/ops/parameter.hpp"

// A layer knows only its own rank's part of a weight. Training needs to know everyone's.

namespace tpkit::detail {

/// One parameter of one pipeline rank, with its counterparts along tp.
struct ParameterUse {
  int pp;  ///< The coordinate of the ranks that have it.
  int dim;
  DType dtype;
  std::vector<Ranges> held;  ///< By tp coordinate.
  Parameter local;           ///< Absent on other pp coordinates.
};

/// One of a model's tensors. It has several uses if it is fused or tied.
struct TensorUses {
  Shape whole;
  bool of_linear = false;
  std::vector<ParameterUse> uses{};
};

using Census = std::map<std::string, TensorUses, std::less<>>;

/// Lists of numbers, each led by its length, end to end.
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

  /// Becomes those of all ranks of `comm`, in their order.
  template <Communicator Comm>
  void gather(const Comm& comm) {
    const Tensor all = all_gather_along_dim(comm, upload(comm.device(), from_values(numbers_)), 0);
    numbers_ = to_values<Index>(comm.device().download(all));
  }

 private:
  std::vector<Index> numbers_;
  Index read_ = 0;
};

inline void put_parameter(NumberStream& stream, const ParameterState& state) {
  const ParameterShare& share = state.share;
  require(!share.name.empty(), "a parameter of shape ", share.whole,
          " has no name; give the weights that its layer is built from a `name`");
  stream.put(share.name);
  stream.put(share.whole);
  stream.put(Shape{share.dim, static_cast<Index>(state.dtype), state.of_linear ? 1 : 0});
  std::vector<Index> bounds;
  for (const Range range : share.held) bounds.insert(bounds.end(), {range.start, range.stop});
  stream.put(bounds);
}

/// The parameters of one pipeline rank, in its order: a name, and which use of that tensor it is.
using UseList = std::vector<std::pair<std::string, std::size_t>>;

/// Adds the next parameter of `stream` to the census. It is `number` in the list, which the first
/// rank along tp extends.
inline void take_parameter(NumberStream& stream, Census& census, int pp, std::size_t number,
                           UseList& listed) {
  std::string name;
  for (const Index letter : stream.take()) name += static_cast<char>(letter);
  Shape whole;
  for (const Index size : stream.take()) whole.push_back(size);
  const std::vector<Index> facts = stream.take();
  const std::vector<Index> bounds = stream.take();

  TensorUses& tensor = census.try_emplace(name, TensorUses{whole}).first->second;
  require(tensor.whole == whole, "two parameters are named ", name, ", of shapes ", tensor.whole,
          " and ", whole);
  tensor.of_linear = tensor.of_linear || facts[2] != 0;
  if (number == listed.size()) {
    listed.emplace_back(name, tensor.uses.size());
    tensor.uses.push_back({pp, static_cast<int>(facts[0]), static_cast<DType>(facts[1]), {}, {}});
  }
  require(listed[number].first == name,
          "ranks along tp list different parameters: ", listed[number].first, " and ", name);
  Ranges& held = tensor.uses[listed[number].second].held.emplace_back();
  for (std::size_t i = 0; i < bounds.size(); i += 2) held.push_back({bounds[i], bounds[i + 1]});
}

/// What all ranks hold. All must call it.
template <Communicator Comm>
Census take_census(const Mesh<Comm>& mesh, const Parameters& parameters) {
  NumberStream stream;
  stream.put(Shape{std::ssize(parameters)});
  for (const Parameter& parameter : parameters) put_parameter(stream, parameter.state());
  stream.gather(mesh.tp());
  stream.gather(mesh.pp());

  Census census;
  for (int pp = 0; pp < mesh.pp().size(); ++pp) {
    UseList listed;
    for (int tp = 0; tp < mesh.tp().size(); ++tp) {
      const std::size_t count = to_size(stream.take()[0]);
      require(tp == 0 || count == listed.size(), "ranks along tp list ", listed.size(), " and ",
              count, " parameters");
      for (std::size_t number = 0; number < count; ++number) {
        take_parameter(stream, census, pp, number, listed);
      }
    }
    for (std::size_t i = 0; pp == mesh.pp().rank() && i < listed.size(); ++i) {
      census.at(listed[i].first).uses[listed[i].second].local = parameters[i];
    }
  }
  return census;
}

}  // namespace tpkit::detail
