#pragma once

#include <algorithm>
#include <iostream>
#include <numeric>
#include <vector>

#include "job.hpp"
#include "terminal.hpp"

namespace cli {

/// How evenly the routers of one rank's layers have spread their tokens over the ranks.
class ExpertLoads {
 public:
  /// The job's, with which a model reports here. This object must outlive the model's passes.
  tpkit::ExpertOptions watching(const Job& job) {
    tpkit::ExpertOptions options = job.options.experts;
    // The host of a GPU would have to wait for the loads in every layer of every step.
    if (job.options.device == DeviceKind::cuda && job.options.generate.count) return options;
    options.on_loads = [this](const std::vector<Index>& loads) {
      busiest_ += std::ranges::max(loads) * std::ssize(loads);
      all_ += std::accumulate(loads.begin(), loads.end(), Index{0});
    };
    return options;
  }

  /// Rank 0 prints the figure for all layers and passes so far. All ranks must call it.
  template <tpkit::Communicator Comm>
  void print(const Comm& world, const Job& job) const {
    if (job.model.sizes.experts.blocks.empty()) return;
    const tpkit::Tensor own =
        tpkit::upload(world.device(), tpkit::from_values(std::vector{busiest_, all_}));
    const auto sums = tpkit::to_values<double>(world.device().download(all_reduce(world, own)));
    if (world.rank() != 0 || sums[1] == 0) return;
    std::cout << text("experts: the busiest rank has ", std::fixed, std::setprecision(2),
                      sums[0] / sums[1], " times the mean of the ranks' tokens\n");
  }

 private:
  using Index = tpkit::Index;

  Index busiest_ = 0;  // As if every rank of the group had had as many.
  Index all_ = 0;
};

}  // namespace cli
