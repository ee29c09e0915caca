#pragma once

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/core/base.hpp"
#include "tpkit/core/error.hpp"

namespace tpkit {

/// One named direction of a mesh of ranks.
struct Axis {
  std::string name;  ///< Such as "tp" or "dp". `MeshShape` says what the names mean.
  int size = 1;      ///< The number of ranks along the axis; at least 1.

  friend bool operator==(const Axis&, const Axis&) = default;
};

/// Ranks arranged along named axes. The layers use "tp", "sp" and "ring", and pipelines "pp". Along
/// any other, such as "dp", ranks are replicas that take different items of a batch; along "fsdp"
/// they also shard the parameters. An axis that is not listed has size one.
///
/// In whatever order the axes are given, neighbouring ranks differ in tp, then sp, ring, fsdp, the
/// others by name and last pp, so that the axis with the most traffic gets the fastest links.
class MeshShape {
 public:
  /// The most ranks that a mesh can have.
  static constexpr int max_ranks = 1 << 20;

  /// A mesh of one rank, with no axes.
  MeshShape() = default;
  /// A mesh written as `{{"tp", 2}, {"sp", 3}}`. Throws if a size is below 1 or a name is repeated.
  MeshShape(std::initializer_list<Axis> axes) : MeshShape(std::vector<Axis>(axes)) {}

  /// A mesh of `axes`, in any order. Throws if a size is below 1 or a name is repeated.
  explicit MeshShape(std::vector<Axis> axes) : axes_(std::move(axes)) {
    for (const Axis& axis : axes_) {
      const std::string name = printable(axis.name);
      detail::require(axis.size >= 1, "mesh axis ", name, " needs a size of at least 1, got ",
                      axis.size);
      detail::require(std::ranges::count(axes_, axis.name, &Axis::name) == 1, "mesh axis ", name,
                      " is given twice");
      detail::require(axis.size <= max_ranks / ranks_, "a mesh has at most ", max_ranks, " ranks");
      ranks_ *= axis.size;
    }
    const auto before = [](const Axis& a, const Axis& b) {
      return place_of(a) != place_of(b) ? place_of(a) < place_of(b) : a.name < b.name;
    };
    // There are few axes, and std::sort would slow every compilation.
    for (auto next = axes_.begin(); next != axes_.end(); ++next)
      std::iter_swap(next, std::min_element(next, axes_.end(), before));
  }

  /// Reads a mesh from text such as "tp=2,sp=3". Throws if the text is not of that form.
  static MeshShape parse(std::string_view text) {
    detail::require(text.size() <= 1000, "a mesh is written in at most 1000 characters, got ",
                    text.size());
    std::vector<Axis> axes;
    for (std::size_t start = 0, stop = 0; start <= text.size(); start = stop + 1) {
      stop = std::min(text.find(',', start), text.size());
      const std::string_view item = text.substr(start, stop - start);
      const std::size_t equals = std::min(item.find('='), item.size());
      const std::string_view size = trimmed(item.substr(std::min(equals + 1, item.size())));
      Axis axis{std::string(trimmed(item.substr(0, equals)))};
      const auto [end, error] = std::from_chars(size.data(), size.data() + size.size(), axis.size);
      detail::require(
          !axis.name.empty() && error == std::errc{} && end == size.data() + size.size(),
          "cannot read \"", printable(item), "\" in the mesh \"", printable(text),
          "\"; write it like tp=2,sp=3");
      axes.push_back(std::move(axis));
    }
    return MeshShape(std::move(axes));
  }

  /// A mesh for any number of `ranks`. Its tp size, which also shards the weights, is the largest
  /// divisor of `ranks` that is at most `heads`. The remaining factor is the ring's size.
  static MeshShape automatic(int ranks, Index heads) {
    detail::require(ranks >= 1 && heads >= 1, "cannot make a mesh of ", ranks, " ranks for ", heads,
                    " heads");
    auto tp = static_cast<int>(std::min<Index>(ranks, heads));
    while (ranks % tp != 0) --tp;
    if (tp == ranks) return {{"tp", tp}};
    return {{"tp", tp}, {"ring", ranks / tp}};
  }

  /// The number of ranks: the product of the axes' sizes.
  int ranks() const { return ranks_; }

  /// The axes that were given, with the one that varies fastest between ranks first.
  const std::vector<Axis>& axes() const { return axes_; }

  /// The number of ranks along the axis `name`; 1 if the mesh does not list it.
  int size(std::string_view name) const {
    const auto axis = std::ranges::find(axes_, name, &Axis::name);
    return axis == axes_.end() ? 1 : axis->size;
  }

  /// How far apart in rank two neighbours along the axis `name` are.
  int stride(std::string_view name) const {
    int stride = 1;
    for (auto axis = axes_.begin(); axis != axes_.end() && axis->name != name; ++axis) {
      stride *= axis->size;
    }
    return stride;
  }

  /// The place of `rank` along the axis `name`, from 0. Throws if the mesh has no such rank.
  int coordinate(int rank, std::string_view name) const {
    detail::require(0 <= rank && rank < ranks_, "the mesh ", *this, " has no rank ", rank);
    return rank / stride(name) % size(name);
  }

  friend bool operator==(const MeshShape&, const MeshShape&) = default;
  friend std::ostream& operator<<(std::ostream& out, const MeshShape& shape) {
    if (shape.axes_.empty()) return out << "tp=1";
    const char* separator = "";
    for (const Axis& axis : shape.axes_) {
      out << separator << printable(axis.name) << '=' << axis.size;
      separator = ",";
    }
    return out;
  }

 private:
  static int place_of(const Axis& axis) {
    int place = 0;
    for (const char* name : {"tp", "sp", "ring", "fsdp"}) {
      if (axis.name == name) return place;
      ++place;
    }
    return axis.name == "pp" ? place + 1 : place;
  }

  static std::string_view trimmed(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    return text.substr(0, text.find_last_not_of(' ') + 1);
  }

  std::vector<Axis> axes_;
  int ranks_ = 1;
};

}  // namespace tpkit
