#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tpkit/comm/redistribute.hpp"

namespace tpkit::detail {

/// A `Pending` whose backward is asynchronous too. The backward of `wait` starts the gradient's
/// exchange and the constructor's backward waits for it, so it overlaps with the work in between.
///
/// In a series of transits, only the first (`opens`) checks that the ranks agree, and in the
/// backward only the last (`closes`): a later check would queue behind the payload, and stall the
/// compute.
template <Communicator Comm>
class Transit {
 public:
  Transit(const Comm& comm, const std::vector<Move>& moves, std::string_view name, bool opens,
          bool closes)
      : pending_(comm, detached(moves), Reduction::sum, name, checked_if(opens)) {
    Tensors inputs;
    for (const Move& move : moves) inputs.push_back(move.local);
    if (!recording_of(inputs)) return;
    inputs_ = std::move(inputs);
    back_ = std::make_shared<Back>(Back{comm, "the gradient of " + std::string(name), closes});
    for (std::size_t i = 0; i < moves.size(); ++i) {
      if (!needs_gradient(inputs_[i])) continue;
      back_->moves.push_back({{}, moves[i].to, moves[i].from});
      back_->places.push_back(i);
    }
    const auto wait_for_gradients = [back = back_, count = moves.size()](const Tensors&) {
      const Tensors moved = back->pending->wait();
      Tensors gradients(count);
      for (std::size_t i = 0; i < moved.size(); ++i) gradients[back->places[i]] = moved[i];
      return gradients;
    };
    record(Tensors{}, inputs_, wait_for_gradients, IfUnused::run);
  }

  /// Returns the result of each move. Call it once.
  Tensors wait() {
    if (!back_) return pending_.wait();
    const auto start_gradients = [back = std::move(back_)](const Tensors& d) {
      std::vector<Move> moves = back->moves;
      for (std::size_t i = 0; i < moves.size(); ++i) moves[i].local = d[back->places[i]];
      back->pending.emplace(back->comm, moves, Reduction::sum, back->name,
                            checked_if(back->checks));
      return Tensors(d.size());
    };
    return record(pending_.wait(), std::exchange(inputs_, {}), start_gradients, IfUnused::run);
  }

 private:
  /// What the two steps of the backward share.
  struct Back {
    Comm comm;
    std::string name;
    bool checks;
    std::vector<Move> moves{};          // The reverse moves of the inputs that need a gradient,
    std::vector<std::size_t> places{};  // and those inputs' indices.
    std::optional<Pending<Comm>> pending{};
  };

  static Agreement checked_if(bool checks) {
    return checks ? Agreement::checked : Agreement::assumed;
  }

  static std::vector<Move> detached(std::vector<Move> moves) {
    for (Move& move : moves) move.local = move.local.detached();
    return moves;
  }

  Pending<Comm> pending_;
  Tensors inputs_;  // Only on a tape.
  std::shared_ptr<Back> back_;
};

}  // namespace tpkit::detail
