#pragma once

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "tpkit/comm/agreement.hpp"

namespace tpkit {

/// Named values that describe what a rank has loaded or been given: {"the seed", "7"}.
/// `require_same` compares them between ranks, and `facts_of` makes them for a checkpoint or
/// tensors.
using Facts = std::map<std::string, std::string, std::less<>>;

namespace detail {

/// Each name and value ends in a newline, which `printable` keeps out of them.
inline std::string lines_of(const Facts& facts) {
  std::string lines;
  for (const auto& [name, value] : facts) lines += printable(name) + '\n' + printable(value) + '\n';
  return lines;
}

/// Broadcasts the facts of `root`, whose `lines_of` text is `bytes` long.
template <Communicator Comm>
Facts facts_from(const Comm& comm, int root, Index bytes, const std::string& own_lines) {
  if (bytes == 0) return {};
  const Tensor buffer = host_tensor({bytes}, DType::u8);
  if (comm.rank() == root) std::memcpy(buffer.address(), own_lines.data(), own_lines.size());
  share_bytes(comm, buffer, root, Call("require_same"));

  std::istringstream lines({reinterpret_cast<const char*>(buffer.address()), to_size(bytes)});
  Facts facts;
  for (std::string name; std::getline(lines, name);) std::getline(lines, facts[name]);
  return facts;
}

[[noreturn]] inline void fail_on_difference(const Facts& first, int rank, const Facts& other) {
  const auto [a, b] = std::ranges::mismatch(first, other);
  const bool in_first = b == other.end() || (a != first.end() && a->first <= b->first);
  const std::string& name = in_first ? a->first : b->first;
  const auto value_in = [&](const Facts& facts) {
    return facts.contains(name) ? facts.at(name).substr(0, 200) : "none";
  };
  fail<MismatchError>("ranks disagree on ", name, ": rank 0 has ", value_in(first), " but rank ",
                      rank, " has ", value_in(other));
}

}  // namespace detail

/// Throws a MismatchError on every rank unless all have the same `facts`. The error names the first
/// fact that differs, and both values. All ranks must call it; it sends only small messages.
template <Communicator Comm>
void require_same(const Comm& comm, const Facts& facts) {
  const std::string lines = detail::lines_of(facts);
  detail::Fingerprint content;
  content.add(lines);
  detail::Call call("require_same");
  call.values = {std::ssize(lines), static_cast<Index>(content.value)};
  const std::vector<detail::Call> calls = detail::gather_calls(comm, call);
  for (int rank = 1; rank < comm.size(); ++rank) {
    const auto& values = detail::at(calls, rank).values;
    if (values == calls[0].values) continue;
    const Facts first = detail::facts_from(comm, 0, calls[0].values[0], lines);
    const Facts other = detail::facts_from(comm, rank, values[0], lines);
    if (first != other) detail::fail_on_difference(first, rank, other);
  }
}

}  // namespace tpkit
