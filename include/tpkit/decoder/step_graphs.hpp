#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "tpkit/comm/agreement.hpp"
#include "tpkit/core/function_ref.hpp"

// A decoding step is hundreds of short kernels, and a host launches them more slowly than a GPU
// runs them. So the blocks of a step are captured as a graph, and later steps replay that.

namespace tpkit::detail {

/// The graphs of one cache's steps.
class StepGraphs {
 public:
  /// What the graphs have built in, besides their own inputs.
  struct Setting {
    std::shared_ptr<const void> weights;  ///< Stands for the model.
    std::vector<Index> sizes;             ///< Of the cache's pools and tables.

    friend bool operator==(const Setting&, const Setting&) = default;
  };

  /// The first block, and the number of sequences.
  using Key = std::pair<Index, Index>;
  using Work = FunctionRef<Tensors(const Tensors&)>;

  /// Returns `work(inputs)`, which the next call may overwrite. For one setting and key, `work`
  /// must queue the same kernels whatever the inputs' values. All ranks must call it.
  ///
  /// The first call lets the kernels and the communicators set themselves up. The second shows
  /// whether the work needs the host. If it does on no rank, the third is captured.
  template <Communicator Comm>
  Tensors run(const Comm& comm, const Setting& setting, Key key, const Tensors& inputs, Work work) {
    const auto& device = comm.device();
    if (setting != setting_) entries_.clear();
    setting_ = setting;
    Entry& entry = entries_[key];
    if (entry.replay) {
      device.transfer(copies(entry.inputs, inputs), Reduction::sum);
      if (entry.replay()) return entry.outputs;
      entry = {};
    }
    if (++entry.runs == 3 && holds_on_all(comm, entry.on_device_alone)) {
      for (const Tensor& x : inputs)
        entry.inputs.push_back(x ? reduce_into(device, device.empty(x.shape(), x.dtype()), {x})
                                 : x);
      entry.replay = device.capture([&] { entry.outputs = work(entry.inputs); });
      if (entry.replay()) return entry.outputs;
    }
    const Index waits = device.host_waits();
    Tensors outputs = work(inputs);
    entry.on_device_alone = device.host_waits() == waits;
    return outputs;
  }

 private:
  struct Entry {
    Index runs = 0;
    bool on_device_alone = false;
    Tensors inputs;
    Tensors outputs;
    std::function<bool()> replay;
  };

  static std::vector<Transfer> copies(const Tensors& to, const Tensors& from) {
    std::vector<Transfer> all;
    for (std::size_t i = 0; i < to.size(); ++i) {
      if (to[i]) all.push_back({to[i], {from[i]}});
    }
    return all;
  }

  /// NCCL needs both ends of an exchange to be captured, or neither.
  template <Communicator Comm>
  static bool holds_on_all(const Comm& comm, bool holds) {
    if (comm.size() == 1) return holds;
    Call call("the capture of a decoding step");
    call.values[0] = holds ? 1 : 0;
    return std::ranges::all_of(gather_calls(comm, call),
                               [](const Call& peer) { return peer.values[0] != 0; });
  }

  Setting setting_;
  std::map<Key, Entry> entries_;
};

}  // namespace tpkit::detail
