#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "tpkit/io/tensor_names.hpp"
#include "tpkit/ops/parameter.hpp"

namespace tpkit::detail {

/// The prefix of `name` through its first numeric part, such as "model.layers.3", or else empty.
inline std::string_view block_of(std::string_view name) {
  for (const std::string_view component : components_of(name)) {
    if (is_number(component)) return {name.begin(), component.end()};
  }
  return {};
}

/// Under fsdp, all-gathers a whole block's parameters when one of them is needed, and frees the
/// previous block's. It also prefetches the block that came next in the previous training step.
template <Communicator Comm>
class Prefetcher {
 public:
  Prefetcher(const Mesh<Comm>& mesh, const Parameters& parameters) : mesh_(mesh) {
    if (mesh.axis("fsdp").size() == 1) return;
    std::map<std::string_view, std::size_t> numbers;
    for (const Parameter& parameter : parameters) {
      const std::string_view name =
          parameter.state().adapts.empty() ? parameter.name() : parameter.state().adapts;
      const std::string_view block = block_of(name);
      const std::size_t number =
          numbers
              .try_emplace(block.empty() ? name.substr(0, name.rfind('.')) : block, numbers.size())
              .first->second;
      blocks_.resize(numbers.size());
      const auto gather = [this, number, place = blocks_[number].size()] {
        if (current_ != number) switch_to(number);
        return values_[place];
      };
      blocks_[number].push_back({parameter, std::exchange(parameter.state().gather, gather)});
    }
  }

  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;

  ~Prefetcher() {
    for (const std::vector<Member>& block : blocks_) {
      for (const Member& member : block) member.parameter.state().gather = member.own_gather;
    }
  }

  /// Frees all gathered parameters. Call it before the weights change.
  void release() {
    take_prefetch();
    values_.clear();
    current_.reset();
    if (!order_.empty()) last_order_ = std::exchange(order_, {});
  }

 private:
  struct Member {
    Parameter parameter;
    std::function<Tensor()> own_gather;
  };

  Pending<Comm> start(std::size_t block) const {
    std::vector<Move> moves;
    for (const Member& member : blocks_[block]) {
      const ParameterState& state = member.parameter.state();
      moves.push_back({state.stored,
                       Layout(state.shape).split(0, fsdp_shares(mesh_.plan(), state.shape[0])),
                       Layout(state.shape)});
    }
    return {mesh_.axis("fsdp"), moves, Reduction::sum,
            "the gather of " + blocks_[block][0].parameter.name()};
  }

  /// Waits for the prefetched block and returns its parameters; empty if there is no prefetch.
  Tensors take_prefetch() {
    std::optional<Pending<Comm>> ahead = std::exchange(ahead_, {});
    return ahead ? ahead->wait() : Tensors{};
  }

  void switch_to(std::size_t block) {
    values_.clear();
    const std::size_t place = order_.size();
    const bool foreseen = place < last_order_.size() && last_order_[place] == block;
    if (!foreseen) take_prefetch();
    values_ = ahead_ ? take_prefetch() : start(block).wait();
    current_ = block;
    order_.push_back(block);
    if (foreseen && place + 1 < last_order_.size()) ahead_.emplace(start(last_order_[place + 1]));
  }

  Mesh<Comm> mesh_;
  std::vector<std::vector<Member>> blocks_;
  std::optional<std::size_t> current_;
  Tensors values_;
  std::optional<Pending<Comm>> ahead_;
  std::vector<std::size_t> order_;
  std::vector<std::size_t> last_order_;
};

}  // namespace tpkit::detail
