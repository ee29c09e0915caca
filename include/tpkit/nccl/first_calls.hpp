#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "tpkit/comm/call.hpp"

namespace tpkit::nccl::detail {

/// Comparing a call makes the host wait for the GPU, so ranks compare each distinct call only once.
/// A job's later steps repeat the calls of its first, and then cost nothing.
class FirstCalls final : public tpkit::detail::CallLog {
 public:
  bool is_new(const tpkit::detail::Call& call) override {
    auto found = by_name_.find(call.name());
    if (found == by_name_.end()) found = by_name_.try_emplace(std::string(call.name())).first;
    std::vector<tpkit::detail::Call>& alike = found->second;
    const auto is_it = [&](const tpkit::detail::Call& known) { return known.agrees_with(call); };
    if (alike.size() == most_of_a_name || std::ranges::any_of(alike, is_it)) return false;
    alike.push_back(call);
    return true;
  }

 private:
  /// Some calls never repeat, such as those that send tokens to experts.
  static constexpr std::size_t most_of_a_name = 64;

  std::map<std::string, std::vector<tpkit::detail::Call>, std::less<>> by_name_;
};

}  // namespace tpkit::nccl::detail
