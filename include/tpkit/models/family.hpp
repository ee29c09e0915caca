#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tpkit/models/any_model.hpp"

namespace tpkit {

/// The result of checking a model's inputs.
struct CheckedInputs {
  Index tokens = 0;                     ///< The sequence length of each batch item.
  std::vector<std::string> warnings{};  ///< About inputs that are valid, but probably mistakes.
};

/// Checks of clip requests that need no built model. Both throw an InvalidArgument for a clip that
/// the model cannot make.
struct ClipSummary {
  /// Checks the arguments for `AnyModel::denoiser`, and counts the clip's tokens.
  std::function<CheckedInputs(const TensorMap& request, const ClipOptions& options)> check_request;
  /// Checks a `size`, and counts the tokens of a clip of that size, given the number of `prompt`
  /// tokens and of `keyframes`.
  std::function<CheckedInputs(const ClipSize& size, Index prompt, Index keyframes)> check_size;
};

/// All that can be known of a model before any rank builds it.
struct ModelSummary {
  std::string title;    ///< The family's name for people, such as "Qwen3".
  ModelOutline sizes;   ///< Without the weights' bytes, which `outline_of` adds.
  Statement statement;  ///< Every weight that the model asks for.
  /// Throws an InvalidArgument if the model cannot take these inputs.
  std::function<CheckedInputs(const TensorMap& inputs)> check_inputs;
  /// Makes random inputs, by name, for a sequence of length `tokens`.
  std::function<TensorMap(Index tokens, std::uint64_t seed)> seeded_inputs;
  std::optional<DecoderSpec> decoder{};  ///< Absent unless the model is a decoder.
  std::vector<std::string> notes{};      ///< For the user: what was assumed about the checkpoint.
  std::vector<std::string> warnings{};   ///< For the user: what was ignored in the checkpoint.
  std::optional<ClipSummary> clips{};    ///< Absent unless the model samples clips.
};

/// A model's summary, and a function that builds the model on one kind of communicator.
template <Communicator Comm>
struct Blueprint : ModelSummary {
  /// Builds this rank's part of the model. Each rank of the mesh calls it.
  std::function<AnyModel<Comm>(const Mesh<Comm>&, const ModelOptions&)> build{};
};

/// A kind of model, as an entry in the list that `read_model` takes.
template <Communicator Comm>
struct Family {
  std::string name;  ///< The model_type or _class_name of its configs.
  /// Reads the source's config and asks the source for the weights, usually through `describe`.
  std::function<Blueprint<Comm>(const WeightSource&)> read;
  /// Optional: whether a checkpoint is of this family, whatever its config says. `find_family`
  /// tries this before it compares any family's `name`.
  std::function<bool(const Checkpoint&)> recognises{};
  /// The keys of `CheckpointOptions::hints` that the family follows. `read_model` refuses others.
  std::vector<std::string> hints{};
};

namespace detail {

/// The settings of a checkpoint's decoder: its config, or that of a multimodal model's text part.
inline Config text_config(const Config& config) {
  if (!config.has("text_config")) return config;
  Json outer = Json::object();
  if (config.flag("tie_word_embeddings") == true) outer["tie_word_embeddings"] = true;
  return Config::parse(to_text(outer), config.file()).with_defaults(config.section("text_config"));
}

/// An error message if the config enables dropout, noise or an extra loss in training; else empty.
inline std::string training_refusal(const Config& config) {
  for (const std::string& key : config.keys_besides({"router_aux_loss_coef"})) {
    const auto in_key = [&](const char* part) { return key.find(part) != std::string::npos; };
    const Json& value = config.json().at(key);
    if (std::ranges::any_of(std::array{"drop", "noise", "_loss", "smoothing"}, in_key) &&
        value.is_number() && value != 0) {
      return printable(concat(config.file(), ": ", key, " is ", to_text(value),
                              ", which tpkit does not apply in training; set it to 0 there"));
    }
  }
  return "";
}

}  // namespace detail

/// A family of decoders, as an entry in the list that `read_decoder` takes. It needs no
/// communicator.
struct DecoderFamily {
  std::string name;   ///< The model_type of its configs.
  std::string title;  ///< Its name for people, such as "Qwen3".
  /// Describes the model of a config.json, and refuses the settings that it does not follow.
  std::function<DecoderSpec(const Config&)> spec;
  /// Optional: whether a checkpoint is of this family, whatever its config says. `find_family`
  /// tries this before it compares any family's `name`.
  std::function<bool(const Checkpoint&)> recognises{};

  /// The `spec` of the checkpoint's config, fitted to its tensors. Throws a FileError if there is
  /// no config.
  DecoderSpec read(const Checkpoint& checkpoint) const {
    if (checkpoint.config().empty())
      checkpoint.fail("a ", title, " needs its config.json beside it");
    if (checkpoint.config().has("text_config") && checkpoint.config().has("auto_map"))
      checkpoint.config().refuse(
          "auto_map",
          "code of the model's own runs its text model; if that changes nothing, remove the key");
    const Config config = detail::text_config(checkpoint.config());
    DecoderSpec fitted = spec(config).fitted_to(checkpoint);
    fitted.training_refusal = detail::training_refusal(config);
    return fitted;
  }
};

/// Asks `source` for a model's weights, and describes the model. `config` has `weights(source)` and
/// `sizes()`. `Inputs` has `names()`, `random(config, tokens, seed)`, `checked_tokens(config)` and,
/// optionally, `warnings()`.
template <class Inputs, class ModelConfig>
ModelSummary describe(const std::string& title, const ModelConfig& config,
                      const WeightSource& source) {
  config.weights(source);
  source.require_nothing_left();
  const auto check = [config](const TensorMap& tensors) {
    const auto inputs = inputs_from<Inputs>(tensors);
    CheckedInputs checked{inputs.checked_tokens(config)};
    if constexpr (requires { inputs.warnings(); }) checked.warnings = inputs.warnings();
    return checked;
  };
  const auto seeded = [config](Index tokens, std::uint64_t seed) {
    const Inputs inputs = Inputs::random(config, tokens, seed);
    TensorMap named;
    for (const auto& input : Inputs::names()) {
      if (inputs.*input.member) named[input.name] = inputs.*input.member;
    }
    return named;
  };
  return {title, config.sizes(), source.statement(), check, seeded};
}

/// Wraps a `DecoderFamily` as a `Family`, for `read_model`. The model's output is "logits".
template <Communicator Comm>
Family<Comm> family_of(const DecoderFamily& family) {
  const auto read = [family](const WeightSource& source) {
    const DecoderSpec spec = family.read(source.checkpoint());
    Blueprint<Comm> model{describe<DecoderInputs>(family.title, spec, source)};
    model.decoder = spec;
    model.warnings = spec.warnings;
    model.build = [=](const Mesh<Comm>& mesh, const ModelOptions& options) {
      const auto forward = [](const Decoder<Comm>& decoder, const TensorMap& inputs,
                              const Progress& progress) {
        return TensorMap{{"logits", decoder.forward(inputs_from<DecoderInputs>(inputs), progress)}};
      };
      return AnyModel<Comm>(Decoder(mesh, source.checkpoint(), spec, options), forward);
    };
    return model;
  };
  return {family.name, read, family.recognises};
}

/// The entry of `families` that the checkpoint belongs to, or null. `Entry` is a `Family` or a
/// `DecoderFamily`. `recognises` takes precedence over the config, which may belong to another file
/// in the folder. A multimodal model belongs to the family of its `text_config`.
template <class Entry>
const Entry* find_family(const Checkpoint& checkpoint, const std::vector<Entry>& families) {
  for (const Entry& family : families) {
    if (family.recognises && family.recognises(checkpoint)) return &family;
  }
  for (const Config& config : {checkpoint.config(), detail::text_config(checkpoint.config())}) {
    for (const Entry& family : families) {
      for (const char* key : {"model_type", "_class_name"}) {
        if (config.text(key) == family.name) return &family;
      }
    }
  }
  return nullptr;
}

namespace detail {

template <class Entry>
const Entry& family_or_refusal(const Checkpoint& checkpoint, const std::vector<Entry>& families) {
  if (const Entry* family = find_family(checkpoint, families)) return *family;
  std::vector<std::string> names;
  names.reserve(families.size());
  for (const Entry& family : families) names.push_back(family.name);
  const std::string known = "tpkit runs " + join(names);
  const Config& config = checkpoint.config();
  if (config.empty() && !checkpoint.tensors().empty())
    checkpoint.fail("it has no config.json beside it, and its tensors tell no family; ", known);
  config.refuse(config.has("_class_name") ? "_class_name" : "model_type", known);
}

}  // namespace detail

/// Reads the model that `source` holds, with the one of `families` that `find_family` picks. Throws
/// a FileError that lists the families if there is none, or that names what is wrong with the
/// files. Does not communicate.
template <Communicator Comm>
Blueprint<Comm> read_model(const WeightSource& source, const std::vector<Family<Comm>>& families) {
  const Family<Comm>& family = detail::family_or_refusal(source.checkpoint(), families);
  for (const auto& [hint, value] : source.checkpoint().options().hints) {
    detail::require(std::ranges::count(family.hints, hint) > 0, hint,
                    " means nothing to a model of the family ", family.name);
  }
  return family.read(source.afresh());
}

/// The spec to build a `Decoder` of `checkpoint` from, by the one of `families` that `find_family`
/// picks. Throws a FileError that lists the families if there is none, or that names a refused
/// setting.
inline DecoderSpec read_decoder(const Checkpoint& checkpoint,
                                const std::vector<DecoderFamily>& families) {
  return detail::family_or_refusal(checkpoint, families).read(checkpoint);
}

}  // namespace tpkit
