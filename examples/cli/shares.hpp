#pragma once

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "tpkit/models/any_model.hpp"

#include "terminal.hpp"

namespace cli {

/// Asks each rank what it really holds of `model`, and prints that on rank 0.
template <tpkit::Communicator Comm>
void print_shares(const tpkit::Mesh<Comm>& mesh, const tpkit::AnyModel<Comm>& model,
                  tpkit::Index tokens, tpkit::DType dtype) {
  using tpkit::Index;
  const auto [own_tokens, heads, features, blocks, experts] = model.share(tokens);
  const tpkit::Range one_run = experts.size() == 1 ? experts[0] : tpkit::Range{};
  const std::vector<Index> mine{
      own_tokens,     heads.query.start, heads.query.stop, heads.kv().start,      heads.kv().stop,
      features.start, features.stop,     blocks,           total_length(experts), one_run.start,
      one_run.stop};
  const tpkit::Tensor row = tpkit::upload(mesh.device(), tpkit::from_values(mine).with_batch());
  const tpkit::Tensor all =
      mesh.device().download(tpkit::all_gather_along_dim(mesh.world(), row, 0));
  if (mesh.world().rank() != 0) return;

  const auto share = [](Index start, Index stop) {
    return start == stop ? "0" : text(stop - start, ' ', tpkit::Range{start, stop});
  };
  std::vector<std::vector<std::string>> table{
      {"rank", "tokens", "heads", "KV heads", "MLP features", "blocks", "experts"}};
  for (Index rank = 0; rank < all.size(0); ++rank) {
    const std::vector<Index> got = tpkit::to_values<Index>(all.select(0, rank));
    table.push_back({text(rank), text(got[0]), share(got[1], got[2]), share(got[3], got[4]),
                     share(got[5], got[6]), text(got[7]),
                     got[9] < got[10] ? share(got[9], got[10]) : text(got[8])});
  }
  const bool has_experts = std::ranges::max(tpkit::to_values<Index>(all.select(1, 8))) > 0;
  for (std::vector<std::string>& line : table) {
    if (mesh.pp().size() == 1) line.erase(line.end() - 2);
    if (!has_experts) line.pop_back();
  }
  std::cout << text(tokens, " tokens in ", dtype, " on ", all.size(0),
                    all.size(0) == 1 ? " rank" : " ranks", ", mesh ", mesh.plan().mesh(), ":\n");
  print_table(std::cout, table);
  std::cout.flush();
}

}  // namespace cli
