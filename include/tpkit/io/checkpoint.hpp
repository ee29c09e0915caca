#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/io/folder.hpp"
#include "tpkit/io/gguf_config.hpp"
#include "tpkit/io/gguf_generation.hpp"
#include "tpkit/io/gguf_weights.hpp"
#include "tpkit/io/other_kinds.hpp"
#include "tpkit/io/read_adapter.hpp"
#include "tpkit/io/read_int4.hpp"
#include "tpkit/io/read_mxfp4.hpp"
#include "tpkit/io/safetensors.hpp"
#include "tpkit/quant/dialect.hpp"

namespace tpkit {

/// Whether a quantised layer also quantises its input.
enum class ActivationPrecision : std::uint8_t {
  /// Each layer does as its files say. For a GGUF file that is `fast`.
  as_stored,
  full,       ///< No layer quantises its input (weight-only).
  quantized,  ///< Every quantised layer quantises its input too (W4A4, W8A8, or else as for
              ///< `int8`).
  /// As `full`, but layers in NVFP4 or with inline scales round inputs to 8 bits, which is faster
  /// on the CPU.
  int8,
  /// As `int8`, and further: a 16-bit weight's input is rounded to the weight's type, and attention
  /// and its cache are in bf16. This is how llama.cpp computes.
  fast,
};

/// How to open a `Checkpoint`: settings that its files do not record, and adapters to add.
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
inline constexpr const char* generation_key = "tpkit.generation_config";
inline constexpr const char* dialect_key = "tpkit.dialect";
inline constexpr const char* shapes_key = "tpkit.shapes";
inline constexpr const char* format_version = "1";

/// What a checkpoint says about quantisation outside its config.json, parsed once.
struct QuantizationNotes {
  Config file;             ///< hf_quant_config.json.
  Config header;           ///< The safetensors header's settings for all layers.
  Config comfy;            ///< ComfyUI's entry in the safetensors header.
  Config layers;           ///< The part of `comfy` that gives each layer's format.
  Config shapes;           ///< The true shapes of padded layers, as `convert` records them.
  TensorMap input_orders;  ///< By the name of a matrix, any `InputTransform::order`.
};

}  // namespace detail

/// A model's tensors and settings. Opening a checkpoint maps its files and reads their headers; a
/// layer that is built from it then copies only its own slice. Its tensors are read-only host
/// views, which may outlive it. No member communicates.
class Checkpoint {
 public:
  /// Opens `path`: a safetensors file, an index of shards, a GGUF file or any part of a split one,
  /// or a folder that holds one of those. Also reads the config.json beside safetensors. A GGUF
  /// file gets the config and the tensor names that transformers has for its model. If `path` is a
  /// folder that holds a PEFT adapter too, that is the first of the `adapters`, as in transformers.
  /// The prefixes that torch.compile, DDP and FSDP add to tensor names are removed. Throws a
  /// FileError.
  explicit Checkpoint(const Path& path, const CheckpointOptions& options = {}) : options_(options) {
    open(path);
  }

  /// A checkpoint of `tensors` that are already in host memory. Their elements are not copied.
  explicit Checkpoint(TensorMap tensors, Config config = {}, const CheckpointOptions& options = {})
      : name_("the checkpoint"),
        options_(options),
        tensors_(std::move(tensors)),
        config_(std::move(config)) {
    find_packed_weights();
    for (const AdapterFile& file : options.adapters) adapters_.push_back(read_adapter(file));
  }

  /// A copy of this checkpoint with `adapter` as the last of its `adapters`.
  [[nodiscard]] Checkpoint with(Adapter adapter) const {
    Checkpoint adapted = *this;
    adapted.adapters_.push_back(std::move(adapter));
    return adapted;
  }

  /// A copy of this checkpoint whose last adapter, the one that is trained, has that `dropout`.
  [[nodiscard]] Checkpoint with_dropout(float dropout) const {
    detail::require(!adapters_.empty(), "dropout is for an adapter, and the checkpoint has none");
    Checkpoint changed = *this;
    changed.adapters_.back().dropout = dropout;
    return changed;
  }

  /// A copy of this checkpoint that holds `tensors` in place of its own.
  [[nodiscard]] Checkpoint with_tensors(TensorMap tensors) const {
    Checkpoint changed = *this;
    changed.tensors_ = std::move(tensors);
    // Drop each matrix whose codes tensor was replaced or removed.
    std::erase_if(changed.matrices_, [&](const auto& named) {
      return changed.find(named.first).address() != find(named.first).address();
    });
    return changed;
  }

  /// A copy of this checkpoint that has `config` in place of its own.
  [[nodiscard]] Checkpoint with_config(Config config) const {
    Checkpoint changed = *this;
    changed.config_ = std::move(config);
    return changed;
  }

  /// A copy of this checkpoint in which linears have the host `weights`, in any formats. Each key
  /// is a name such as "lm_head.weight", and replaces any unquantised tensor of that name.
  [[nodiscard]] Checkpoint with_matrices(const MatrixMap& weights) const {
    Checkpoint changed = *this;
    for (const auto& [name, matrix] : weights) {
      detail::require_valid(matrix);
      detail::require(!is_scaled(name), "cannot replace ", name, ", which has scales beside it");
      changed.tensors_[name] = matrix.codes;
      changed.matrices_[name] = matrix;
      changed.quantization_.input_orders.erase(name);
    }
    return changed;
  }

  /// The weights with inline scales (GGUF's, int4 and MXFP4), and those that `with_matrices` has
  /// added. Their codes are also among the `tensors`, as they are stored.
  const MatrixMap& matrices() const { return matrices_; }
  /// Every tensor of a type that `DType` has, by name, from all shards.
  const TensorMap& tensors() const { return tensors_; }
  /// The text entries of the safetensors headers. If shards disagree, the first one read wins.
  const Metadata& metadata() const { return metadata_; }
  /// The config.json beside the weights, or the one inside a converted file. Empty if there is
  /// none.
  const Config& config() const { return config_; }
  /// Reads the model's generation_config.json, or the copy of it inside a converted file. Empty if
  /// there is none.
  Config generation_config() const {
    if (files_.empty()) return {};
    const Path beside = files_[0].parent_path() / detail::generation_config_file;
    const bool inside = metadata_.contains(detail::generation_key) && is_guest();
    return !inside && detail::is_present(beside) ? Config::read(beside)
                                                 : json_metadata(detail::generation_key);
  }
  /// Whether this is a GGUF file, or a converted file with a non-standard name (not
  /// model.safetensors, say). Either may lie in another model's folder.
  bool is_guest() const {
    return is_gguf_ ||
           (metadata_.contains(detail::version_key) && !detail::speaks_for_folder(files_.at(0)));
  }
  /// Whether the model computes as `ActivationPrecision::fast` says. From GGUF it does unless the
  /// options say `full`.
  bool rounds_for_speed() const {
    return is_gguf_ ? options_.activations != ActivationPrecision::full
                    : options_.activations == ActivationPrecision::fast;
  }
  /// The options that the checkpoint was opened with.
  const CheckpointOptions& options() const { return options_; }

  /// The model's adapters, in order. A `WeightSource` adds them all to the linears that it gives,
  /// and a `Trainer` trains the last.
  const std::vector<Adapter>& adapters() const { return adapters_; }

  /// Every file that was read: the weights or their index first, then shards, configs and adapters.
  const std::vector<Path>& files() const { return files_; }

  /// Throws a FileError if a file of the weights or of an adapter has been written to since it was
  /// opened. The tensors are views of those files, so what was read from them may then be wrong.
  void require_unchanged() const {
    std::set<std::shared_ptr<const void>> owners;
    for (const auto& [name, tensor] : tensors_) owners.insert(tensor.owner());
    for (const Adapter& adapter : adapters_) {
      for (const auto& [key, layer] : adapter.layers) {
        for (const auto member : detail::adapter_members) owners.insert((layer.*member).owner());
      }
    }
    for (const auto& owner : owners) detail::require_unchanged(owner);
  }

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

  /// The shape of the tensor called `name`, or of the one of the `matrices` that it stands for.
  /// Throws as `tensor` does.
  Shape shape_of(std::string_view name) const {
    const auto matrix = matrices_.find(name);
    return matrix == matrices_.end() ? tensor(name).shape() : matrix->second.shape();
  }

  /// The tensor called `name`. Throws a FileError unless it is there, has that `shape`, and holds
  /// floats that no other tensor scales. A weight with inline scales is decoded to a new f32
  /// tensor.
  Tensor floats(std::string_view name, const Shape& shape) const {
    Tensor found = tensor(name);
    if (shape_of(name) != shape)
      fail("tensor ", name, " has shape ", shape_of(name), ", but the model needs ", shape);
    const auto matrix = matrices_.find(name);
    if (matrix != matrices_.end() && matrix->second.format.has_inline_scales())
      return detail::in_input_order(detail::host_values(matrix->second), input_order(name));
    if (is_integer(found.dtype()) || is_scaled(name) ||
        (matrix != matrices_.end() && !matrix->second.is_dense())) {
      fail("tensor ", name, " is quantised or mistyped (", found.dtype(),
           "), and tpkit can use it only as plain floats");
    }
    return found;
  }

  /// Throws a FileError with the checkpoint's name and then the `parts`, streamed in turn. If the
  /// file is an adapter, or is quantised by a method that tpkit does not read, the message says so.
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    const std::string kind = detail::other_kind(tensors_, metadata_, config_);
    if (!kind.empty()) detail::fail_in(name_, kind, " (", parts..., ')');
    detail::fail_in(name_, parts...);
  }

  /// What the files say about quantisation outside config.json. For tpkit's own readers.
  const detail::QuantizationNotes& quantization() const { return quantization_; }
  /// The `InputTransform::order` of one of the `matrices`, or absent. For tpkit's own readers.
  Tensor input_order(std::string_view name) const {
    const auto found = quantization_.input_orders.find(name);
    return found == quantization_.input_orders.end() ? Tensor{} : found->second;
  }
  /// The tensors of types that `DType` lacks, which `convert` copies. For tpkit's own readers.
  const detail::OpaqueTensors& opaque() const { return opaque_; }

 private:
  void open(const Path& path);
  void open_safetensors(const Path& weights);
  void open_gguf(const Path& weights);
  void read_shards(const Path& index);
  void find_packed_weights();

  void hold(detail::PackedWeights weights) {
    tensors_ = std::move(weights.tensors);
    matrices_ = std::move(weights.matrices);
    quantization_.input_orders = std::move(weights.input_orders);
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
  MatrixMap matrices_;
  detail::OpaqueTensors opaque_;
  Metadata metadata_;
  Config config_;
  detail::QuantizationNotes quantization_;
  std::vector<Adapter> adapters_;
  std::vector<Path> files_;
  bool is_gguf_ = false;
};

#if TPKIT_DEFINITIONS

TPKIT_INLINE void Checkpoint::read_shards(const Path& index) {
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
  // transformers loads whole shards, whatever the index lists.
  for (auto& [name, shard] : shards) tensors_.merge(shard.tensors);
}

TPKIT_INLINE void Checkpoint::find_packed_weights() {
  const Config settings = config_.section(
      config_.has("quantization_config") ? "quantization_config" : "compression_config");
  detail::PackedWeights weights{std::move(tensors_)};
  detail::find_int4_weights(weights, settings,
                            options_.activations == ActivationPrecision::as_stored, name_);
  detail::find_mxfp4_experts(weights, settings, name_);
  hold(std::move(weights));
}

TPKIT_INLINE void Checkpoint::open_gguf(const Path& weights) {
  const detail::GgufFile file = detail::read_gguf(weights);
  is_gguf_ = true;
  files_ = file.parts;
  config_ = detail::gguf_config(file);
  metadata_[detail::generation_key] = detail::to_text(detail::gguf_generation_config(file));
  hold(detail::gguf_weights(file, config_));
}

TPKIT_INLINE void Checkpoint::open_safetensors(const Path& weights) {
  if (name_.ends_with(".index.json")) {
    read_shards(weights);
  } else {
    detail::WholeSafetensors file = detail::read_whole_safetensors(weights);
    opaque_ = std::move(file.opaque);
    tensors_ = std::move(file.tensors);
    metadata_ = std::move(file.metadata);
    files_.push_back(weights);
  }

  detail::unwrap_names(tensors_);
  detail::unwrap_names(opaque_);

  if (const auto version = metadata_.find(detail::version_key); version == metadata_.end()) {
    config_ = read_beside(weights, detail::config_file);
    quantization_.file = read_beside(weights, "hf_quant_config.json");
  } else if (version->second == detail::format_version) {
    // A converted file carries its own config, since one that lies beside it may be another
    // model's.
    config_ = json_metadata(detail::config_key);
    if (!is_guest())
      config_ = detail::as_edited(config_, read_beside(weights, detail::config_file));
  } else {
    fail("format version ", version->second, " is newer than this release of tpkit reads");
  }
  quantization_.header = json_metadata("quantization_config");
  quantization_.comfy = json_metadata("_quantization_metadata");
  quantization_.layers = quantization_.comfy.section("layers");
  quantization_.shapes = json_metadata(detail::shapes_key);
  find_packed_weights();
}

TPKIT_INLINE void Checkpoint::open(const Path& path) {
  const Path weights = detail::is_folder(path) ? detail::find_weights(path) : path;
  name_ = weights.native();
  if (name_.ends_with(".gguf") || detail::is_gguf(weights)) {
    open_gguf(weights);
  } else {
    open_safetensors(weights);
  }

  for (const AdapterFile& file : options_.adapters) adapters_.push_back(read_adapter(file));
  const Path inside = path / detail::peft_weights_file;
  const auto is_inside = [&](const Adapter& one) { return same_place(one.files[0], inside); };
  if (detail::is_present(path / detail::peft_config_file) && weights != inside &&
      std::ranges::none_of(adapters_, is_inside))
    adapters_.insert(adapters_.begin(), read_adapter({path}));
  for (const Adapter& adapter : adapters_)
    files_.insert(files_.end(), adapter.files.begin(), adapter.files.end());
}

#endif

}  // namespace tpkit
