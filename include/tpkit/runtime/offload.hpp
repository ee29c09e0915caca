#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "tpkit/io/checkpoint.hpp"
#include "tpkit/ops/parameter.hpp"

namespace tpkit {

/// Which weights stay in the checkpoint, and are fetched to the device for each use. Each level
/// includes the previous one. Results do not change, but an offloaded model cannot be trained.
enum class Offload : std::uint8_t {
  none,       ///< All weights stay on the device.
  used_once,  ///< Weights that sampling needs only once per clip, such as the modulations'.
  blocks,     ///< The weights of every block.
};

namespace detail {

/// The mapped files of a checkpoint.
class CheckpointPages {
 public:
  explicit CheckpointPages(const Checkpoint& checkpoint) {
    for (const auto& [name, tensor] : checkpoint.tensors()) {
      if (is_mapping(tensor.owner())) mappings_.insert(tensor.owner());
    }
  }

  /// Runs `read` while releasing the mapped pages periodically, so that resident memory stays low.
  void release_during(const std::function<void()>& read) const {
    if (mappings_.empty()) return read();
    std::future<void> releasing;
    std::promise<void> reading;  // Its destruction, also by an exception, stops the loop.
    releasing = std::async(std::launch::async, [this, over = reading.get_future()] {
      for (bool last = false; !last;) {
        last = over.wait_for(std::chrono::milliseconds(20)) == std::future_status::ready;
        for (const auto& mapping : mappings_) release_pages(mapping);
      }
    });
    read();
  }

 private:
  std::set<std::shared_ptr<const void>> mappings_;
};

}  // namespace detail

/// A rank's blocks, by their number in the model. Either all stay on the device, or all are
/// offloaded and rebuilt for each use. A cheap handle, for one thread at a time.
template <class Block>
class BlockStore {
 public:
  /// Makes the block that has that number in the model.
  using Build = std::function<Block(Index number)>;

  /// Builds the blocks with these `numbers` now, and keeps them. They are in the order of their
  /// use.
  BlockStore(std::vector<Index> numbers, const Build& build) {
    state_->numbers = std::move(numbers);
    for (const Index number : state_->numbers) state_->resident.emplace(number, build(number));
  }

  /// Offloads the blocks with these `numbers`, and builds none yet. `build` must copy a block from
  /// `checkpoint` to `device` and do no other device work. `build` is stored, and may run on
  /// another thread, so it must capture by value.
  template <Device D>
  BlockStore(std::vector<Index> numbers, Build build, const D& device,
             const Checkpoint& checkpoint) {
    state_->numbers = std::move(numbers);
    state_->fetch = [device, build = std::make_shared<const Build>(std::move(build)),
                     pages = detail::CheckpointPages(checkpoint)](Index number) {
      const auto block = std::make_shared<std::optional<Block>>();
      const auto uploads = [block, build, pages, number] {
        const auto read = [&] { block->emplace((*build)(number)); };
        D::memory == Memory::host ? pages.release_during(read) : read();
      };
      return Fetch{number, block, device.prefetch(uploads)};
    };
  }

  /// The numbers of this rank's blocks, in the order of their use.
  const std::vector<Index>& numbers() const { return state_->numbers; }
  ///@{
  /// The blocks that stay on the device, as pairs of a number and a block: all, or none if they are
  /// offloaded.
  auto begin() const { return state_->resident.cbegin(); }
  auto end() const { return state_->resident.cend(); }
  std::size_t size() const { return state_->resident.size(); }
  ///@}
  /// The parameters of the blocks that stay on the device.
  Parameters parameters() const { return parameters_of(state_->resident); }

  /// Block `number`, to be used now. An offloaded block stays on the device for as long as the
  /// result lives, and the next block is prefetched meanwhile. Throws an InvalidArgument if the
  /// rank has no such block. Does not communicate.
  std::shared_ptr<const Block> use(Index number) const {
    std::shared_ptr<const Block> block = get(number);
    const auto next = std::ranges::find(numbers(), number) + 1;
    if (state_->fetch && next != numbers().end()) state_->ahead = state_->fetch(*next);
    return block;
  }

  /// Block `number`, as `use` gives it, but without fetching the next one.
  std::shared_ptr<const Block> get(Index number) const {
    detail::require(std::ranges::count(numbers(), number) > 0, "this rank has no block ", number);
    if (!state_->fetch) return {state_, &state_->resident.at(number)};
    std::optional<Fetch> fetch = std::exchange(state_->ahead, {});
    if (fetch && fetch->number != number) fetch.reset();
    if (!fetch) fetch = state_->fetch(number);
    fetch->arrival();
    return {fetch->block, &fetch->block->value()};  // NOLINT(bugprone-unchecked-optional-access)
  }

 private:
  struct Fetch {
    Index number;
    std::shared_ptr<std::optional<Block>> block;
    std::function<void()> arrival;
  };

  struct State {
    std::vector<Index> numbers;
    std::map<Index, Block> resident;
    std::function<Fetch(Index number)> fetch;
    std::optional<Fetch> ahead;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tpkit
