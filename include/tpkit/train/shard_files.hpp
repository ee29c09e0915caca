#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tpkit/train/shards.hpp"
#include "tpkit/train/snapshot.hpp"

// Moves tensors between the ranks' shards and files, which hold whole tensors.

namespace tpkit {

namespace detail {

/// One of the tensors of a shard, and the prefix of its name in a file.
struct ShardTensor {
  const char* prefix;
  Tensor Shard::* member;
};

inline constexpr std::array optimiser_state{ShardTensor{"weight.", &Shard::master},
                                            ShardTensor{"first_moment.", &Shard::first_moment},
                                            ShardTensor{"second_moment.", &Shard::second_moment}};
inline constexpr std::array weights_alone{ShardTensor{"", &Shard::master}};

/// Throws a NotFiniteError unless the host tensor `name`, which is meant for `path`, is finite.
inline void require_finite(const Tensor& host, const std::string& name, const Path& path) {
  require<NotFiniteError>(is_finite(host), printable(path.native()),
                          " was not written: ", printable(name), " is not finite in ",
                          host.dtype());
}

/// Rank 0 writes the `wanted` tensors of each trained shard, whole and in `dtype`, and the `extra`
/// host tensors. All ranks must call it.
template <class Writer, Communicator Comm>
void write_shards(const Shards<Comm>& shards, const Path& path, std::span<const ShardTensor> wanted,
                  DType dtype, const TensorMap& extra, const Metadata& metadata) {
  const Comm& world = shards.mesh().world();
  std::optional<Writer> writer;
  if (world.rank() == 0) {
    TensorSpecs specs = specs_of(extra);
    for (const Shard* shard : shards.trained()) {
      for (const ShardTensor& kind : wanted)
        specs[kind.prefix + shard->name] = {dtype, shard->whole};
    }
    create_folder(path.parent_path());
    writer.emplace(path, specs, metadata);
    for (const auto& [name, tensor] : extra) writer->write(name, tensor);
  }
  for (const Shard* shard : shards.trained()) {
    for (const ShardTensor& kind : wanted) {
      const std::string name = kind.prefix + shard->name;
      const Tensor whole = shards.whole(*shard, cast(world.device(), shard->*kind.member, dtype));
      if (!writer) continue;
      require_finite(whole, name, path);
      writer->write(name, whole);
    }
  }
  if (writer) writer->commit();
  barrier(world);  // No rank may return before the file has been written.
}

/// Throws a FileError unless `snapshot` holds the state of exactly the `trained` shards.
inline void require_fit(const Snapshot& snapshot, const std::vector<Shard*>& trained) {
  for (const Shard* shard : trained) {
    for (const ShardTensor& kind : optimiser_state)
      snapshot.tensor(kind.prefix + shard->name, shard->whole);
  }
  const std::string_view prefix = optimiser_state[0].prefix;
  for (const auto& [name, tensor] : snapshot.tensors()) {
    if (name.starts_with(prefix) &&
        !std::ranges::binary_search(trained, name.substr(prefix.size()), {}, &Shard::name)) {
      fail_in(snapshot.path().native(), "the model has no use for its tensor ", name,
              "; is it another model's snapshot?");
    }
  }
}

/// Throws a FileError if the run that wrote `snapshot` had other `settings` in its model's config.
inline void require_same_config(const Snapshot& snapshot, const Facts& settings) {
  const Facts saved = snapshot.header().config.value_or(settings);
  const auto value = [](const Facts& in, const std::string& key) {
    return in.contains(key) ? in.at(key) : "absent";
  };
  for (const Facts* keys : {&saved, &settings}) {
    for (const auto& [key, unused] : *keys) {
      if (value(saved, key) == value(settings, key)) continue;
      fail_in(snapshot.path().native(), "the config's ", key, " was ", value(saved, key),
              ", but is now ", value(settings, key),
              "; resume with the original model, or start a new run from the exported weights");
    }
  }
}

/// A snapshot lacks the frozen tensors, so the run that resumes it must bring the same ones.
inline void require_same_frozen(const Snapshot& snapshot, const Facts& frozen) {
  const std::string& file = snapshot.path().native();
  const Facts& saved = snapshot.header().frozen;
  constexpr const char* advice = "; to change that, start a new run from the exported weights";
  for (const auto& [name, summary] : saved) {
    if (!frozen.contains(name)) fail_in(file, name, " was frozen, but is not in this run", advice);
    if (frozen.at(name) != summary) {
      fail_in(file, "the frozen tensor ", name, " was ", summary, ", but this model's is ",
              frozen.at(name), "; is it another model's snapshot?");
    }
  }
  for (const auto& [name, summary] : frozen) {
    if (!saved.contains(name)) fail_in(file, name, " was not frozen, but is in this run", advice);
  }
}

}  // namespace detail
}  // namespace tpkit
