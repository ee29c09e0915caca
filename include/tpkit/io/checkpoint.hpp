#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/io/other_kinds.hpp"
#include "tpkit/io/read_adapter.hpp"
#include "tpkit/io/safetensors.hpp"
#include "tpkit/quant/dialect.hpp"

namespace tpkit {

/// Whether a quantised layer also quantises its input.
enum class ActivationPrecision : std::uint8_t {
  as_stored,  ///< Each layer does as its files say.
  full,       ///< No layer quantises its input (weight-only).
  quantized,  ///< Every quantised layer quantises its input too (W4A4, W8A8).
  int8,       ///< As `full`, but NVFP4 layers round inputs to 8 bits, which is faster on the CPU.
};

/// How to open a `Checkpoint`: what its files leave unsaid, and what to add to them.
struct CheckpointOptions {
  std::optional<Dialect> dialect{};  ///< Assumed for layers whose dialect the files do not tell.
  /// Overrides what the files say about quantising each layer's input.
  ActivationPrecision activations = ActivationPrecision::as_stored;
  /// Settings for the model's family, by name, such as "qkv-order". `read_model` refuses those that
  /// the family does not know.
  Metadata hints{};
  std::vector<AdapterFile> adapters{};  ///< To read too; see `Checkpoint::adapters`.
};

namespace detail {

// Keys of the metadata that tpkit adds to the checkpoints it writes.
inline constexpr const char* version_key = "tpkit.format_version";
inline constexpr const char* config_key = "tpkit.config";
inline constexpr const char* dialect_key = "tpkit.dialect";
inline constexpr const char* shapes_key = "tpkit.shapes";
inline constexpr const char* format_version = "1";

/// Also true of a broken link, which should be reported rather than passed over.
inline bool is_present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
}

inline bool is_folder(const Path& path) {
  std::error_code ignored;
  return std::filesystem::is_directory(path, ignored);
}

/// The safetensors file or index that holds the weights in `folder`.
inline Path find_weights(const Path& folder) {
  for (const char* stem : {"model", "diffusion_pytorch_model"}) {
    for (const char* ending : {".safetensors", ".safetensors.index.json"}) {
      if (Path path = folder / concat(stem, ending); is_present(path)) return path;
    }
  }
  std::error_code error;
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error))
    names.insert(entry.path().filename());
  if (error) fail_in(folder.native(), "cannot list it: ", error.message());
  const auto ending_in = [&](std::string_view ending) {
    std::vector<std::string> found;
    for (const std::string& name : names) {
      if (name.ends_with(ending) && !name.starts_with('.')) found.push_back(name);
    }
    return found;
  };
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    const std::vector<std::string> found = ending_in(ending);
    if (found.size() == 1) return folder / found[0];
    if (found.size() > 1)
      fail_in(folder.native(), "it holds ", join(found), " and no index of them; name one file");
  }
  if (is_folder(folder / "transformer"))
    return find_weights(folder / "transformer");  // A diffusers pipeline.
  for (const char* ending : {".bin", ".pt", ".pth", ".ckpt"}) {
    const std::vector<std::string> found = ending_in(ending);
    if (!found.empty())
      fail_in(folder.native(), found[0], " is a pickle; save the model as safetensors");
  }
  if (const std::vector<std::string> found = ending_in(".gguf"); !found.empty())
    return folder / found[0];  // To be refused for what it is.
  fail_in(folder.native(), "it holds no .safetensors file");
}

/// What a checkpoint says about quantisation outside its config.json, parsed once.
struct QuantizationNotes {
  Config file;    ///< hf_quant_config.json.
  Config header;  ///< The safetensors header's settings for all layers.
  Config comfy;   ///< ComfyUI's entry in the safetensors header.
  Config layers;  ///< The part of `comfy` that gives each layer's format.
  Config shapes;  ///< The true shapes of padded layers, as `convert` records them.
};

}  // namespace detail

/// A model's tensors and settings. Opening a checkpoint maps its files and reads their headers; a
/// layer that is built from it then copies only its own slice. Its tensors are read-only host
/// views, which may outlive it. No member communicates.
class Checkpoint {
 public:
  /// Opens `path`: a safetensors file, an index of shards, or a folder that holds either. Also
  /// reads the config.json beside the weights. Throws a FileError.
  explicit Checkpoint(const Path& path, const CheckpointOptions& options = {}) : options_(options) {
    open(path);
  }

  /// A checkpoint of `tensors` that are already in host memory. Their elements are not copied.
  explicit Checkpoint(TensorMap tensors, Config config = {}, const CheckpointOptions& options = {})
      : name_("the checkpoint"),
        options_(options),
        tensors_(std::move(tensors)),
        config_(std::move(config)) {
    for (const AdapterFile& file : options.adapters) adapters_.push_back(read_adapter(file));
  }

  /// A copy of this checkpoint with `adapter` as the last of its `adapters`.
  [[nodiscard]] Checkpoint with(Adapter adapter) const {
    Checkpoint adapted = *this;
    adapted.adapters_.push_back(std::move(adapter));
    return adapted;
  }

  /// A copy of this checkpoint that holds `tensors` in place of its own.
  [[nodiscard]] Checkpoint with_tensors(TensorMap tensors) const {
    Checkpoint changed = *this;
    changed.tensors_ = std::move(tensors);
    return changed;
  }

  /// Every tensor of a type that `DType` has, by name, from all shards.
  const TensorMap& tensors() const { return tensors_; }
  /// The text entries of the safetensors headers. Of shards that differ, the first read counts.
  const Metadata& metadata() const { return metadata_; }
  /// The config.json beside the weights, or the one inside a converted file. Empty if there is
  /// none.
  const Config& config() const { return config_; }
  /// The options that the checkpoint was opened with.
  const CheckpointOptions& options() const { return options_; }

  /// The model's adapters, in order. A `WeightSource` adds them all to the linears that it gives,
  /// and a `Trainer` trains the last.
  const std::vector<Adapter>& adapters() const { return adapters_; }

  /// Every file that was read: the weights or their index first, then shards, configs and adapters.
  const std::vector<Path>& files() const { return files_; }

  /// Whether there is a tensor called `name`, even one of a type that `DType` lacks.
  bool contains(std::string_view name) const {
    return tensors_.contains(name) || opaque_.contains(name);
  }

  /// The tensor called `name`, or an absent one if there is none. Throws a FileError if it has a
  /// type that `DType` lacks.
  Tensor find(std::string_view name) const {
    if (const auto other = opaque_.find(name); other != opaque_.end())
      fail(other->second.refusal(name));
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? Tensor{} : found->second;
  }

  /// The tensor called `name`. Throws a FileError if it is missing, or of a type that `DType`
  /// lacks.
  Tensor tensor(std::string_view name) const {
    if (!contains(name)) fail("tensor ", name, " is missing");
    return find(name);
  }

  /// Whether another tensor holds a scale for the tensor `name`, under any writer's name for it.
  bool is_scaled(std::string_view name) const {
    const std::string whole(name);
    return contains(whole + "_scale") || contains(whole + "_scale_inv") ||
           (name.ends_with(".weight") &&
            contains(whole.substr(0, whole.rfind('.')) + ".scale_weight"));
  }

  /// The tensor called `name`. Throws a FileError unless it is there, has that `shape`, and holds
  /// floats that no other tensor scales.
  Tensor floats(std::string_view name, const Shape& shape) const {
    Tensor found = tensor(name);
    if (found.shape() != shape)
      fail("tensor ", name, " has shape ", found.shape(), ", but the model needs ", shape);
    if (is_integer(found.dtype()) || is_scaled(name)) {
      fail("tensor ", name, " is quantised or mistyped (", found.dtype(),
           "), and tpkit can use it only as plain floats");
    }
    return found;
  }

  /// Throws a FileError with the checkpoint's name and then the `parts`, streamed in turn. If the
  /// file is an adapter, or is quantised by a method that tpkit does not read, the message says so.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    const std::string kind = detail::other_kind(tensors_, config_);
    if (!kind.empty()) detail::fail_in(name_, kind, " (", parts..., ')');
    detail::fail_in(name_, parts...);
  }

  /// What the files say about quantisation outside config.json. For tpkit's own readers.
  const detail::QuantizationNotes& quantization() const { return quantization_; }
  /// The tensors of types that `DType` lacks, which `convert` copies. For tpkit's own readers.
  const detail::OpaqueTensors& opaque() const { return opaque_; }

 private:
  /// A template, so that tpkit::compiled can hold it.
  template <class Later = void>
  void open(const Path& path);

  void read_shards(const Path& index) {
    const Config map = Config::read(index, detail::index_limits).section("weight_map");
    if (map.empty()) fail("it has no weight_map");
    files_.push_back(index);
    std::map<std::string, detail::WholeSafetensors> shards;
    for (auto item = map.json().begin(); item != map.json().end(); ++item) {
      const Path named = map.text(item.key()).value_or("");
      if (named.empty() || named.is_absolute() || std::ranges::count(named, Path("..")) > 0 ||
          named.native().find('\0') != std::string::npos) {
        map.refuse(item.key(), "a shard must be inside the index's folder");
      }
      const Path shard = named.lexically_normal();  // However it is spelled, it is read once.
      if (!shards.contains(shard)) {
        const Path& path = files_.emplace_back(index.parent_path() / shard);
        if (!detail::is_present(path))
          fail("tensor ", item.key(), ": its shard ", shard.native(), " is missing");
        shards[shard] = detail::read_whole_safetensors(path);
        metadata_.merge(shards[shard].metadata);
      }
      if (!tensors_.insert(shards[shard].tensors.extract(item.key())).inserted &&
          !opaque_.insert(shards[shard].opaque.extract(item.key())).inserted)
        fail("tensor ", item.key(), " is missing from its shard ", shard.native());
    }
  }

  Config read_beside(const Path& weights, const char* name) {
    const Path path = weights.parent_path() / name;
    return detail::is_present(path) ? Config::read(files_.emplace_back(path)) : Config{};
  }

  Config json_metadata(std::string_view key) const {
    const auto found = metadata_.find(key);
    return found == metadata_.end()
               ? Config{}
               : Config::parse(found->second, detail::concat(name_, ", metadata ", key));
  }

  std::string name_;
  CheckpointOptions options_;
  TensorMap tensors_;
  detail::OpaqueTensors opaque_;
  Metadata metadata_;
  Config config_;
  detail::QuantizationNotes quantization_;
  std::vector<Adapter> adapters_;
  std::vector<Path> files_;
};

template <class Later>
void Checkpoint::open(const Path& path) {
  const Path weights = detail::is_folder(path) ? detail::find_weights(path) : path;
  name_ = weights.native();
  if (name_.ends_with(".index.json")) {
    read_shards(weights);
  } else {
    detail::WholeSafetensors file = detail::read_whole_safetensors(weights);
    opaque_ = std::move(file.opaque);
    tensors_ = std::move(file.tensors);
    metadata_ = std::move(file.metadata);
    files_.push_back(weights);
  }

  if (const auto version = metadata_.find(detail::version_key); version == metadata_.end()) {
    config_ = read_beside(weights, "config.json");
    quantization_.file = read_beside(weights, "hf_quant_config.json");
  } else if (version->second == detail::format_version) {
    // A converted file carries its own config; one that lies beside it may be another model's.
    config_ = json_metadata(detail::config_key);
  } else {
    fail("format version ", version->second, " is newer than this release of tpkit reads");
  }
  quantization_.header = json_metadata("quantization_config");
  quantization_.comfy = json_metadata("_quantization_metadata");
  quantization_.layers = quantization_.comfy.section("layers");
  quantization_.shapes = json_metadata(detail::shapes_key);
  for (const AdapterFile& file : options_.adapters) {
    const Adapter& adapter = adapters_.emplace_back(read_adapter(file));
    files_.insert(files_.end(), adapter.files.begin(), adapter.files.end());
  }
}

}  // namespace tpkit
