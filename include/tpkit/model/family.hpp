#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/model/any_model.hpp"

namespace tpkit {

/// What a model makes of some inputs that it can take.
struct CheckedInputs {
  Index tokens = 0;                     ///< In each row.
  std::vector<std::string> warnings{};  ///< What is valid, but hardly what was meant.
};

/// What is known of a model's clips before any rank builds it. Both throw an InvalidArgument.
struct ClipSummary {
  std::function<CheckedInputs(const TensorMap& request, const ClipOptions& options)> check_request;
  /// The tokens of a clip with a prompt of so many, and with so many keyframes.
  std::function<CheckedInputs(const ClipSize& size, Index prompt, Index keyframes)> check_size;
};

/// All that can be known of a model before any rank builds it.
struct ModelSummary {
  std::string title;  ///< For people, such as "Qwen3".
  ModelOutline sizes;
  Statement statement;
  /// Throws an InvalidArgument if the model cannot take these inputs.
  std::function<CheckedInputs(const TensorMap& inputs)> check_inputs;
  std::function<TensorMap(Index tokens, std::uint64_t seed)> seeded_inputs;
  std::optional<DecoderSpec> decoder{};          ///< If it is one.
  std::vector<std::string> notes{};              ///< What was assumed,
  std::vector<std::string> warnings{};           ///< what was passed over,
  std::vector<std::string> training_warnings{};  ///< and what only training would miss.
  std::optional<ClipSummary> clips{};            ///< If it samples.
};

/// A summary, and the way to build the model on one kind of communicator.
template <Communicator Comm>
struct Blueprint : ModelSummary {
  std::function<AnyModel<Comm>(const Mesh<Comm>&, const ModelOptions&)> build{};
};

/// A kind of model, as an entry in a list of them.
template <Communicator Comm>
struct Family {
  std::string name;  ///< The model_type or _class_name of its configs.
  std::function<Blueprint<Comm>(const WeightSource&)> read;
  /// Optional: whether a checkpoint is of this family, if more than that name can tell.
  std::function<bool(const Checkpoint&)> recognises{};
  std::vector<std::string> hints{};  ///< Those of `CheckpointOptions::hints` that it follows.
};

/// A family of decoders, which needs no communicator.
struct DecoderFamily {
  std::string name;   ///< The model_type of its configs.
  std::string title;  ///< For people.
  std::function<DecoderSpec(const Config&)> spec;
  std::function<bool(const Checkpoint&)> recognises{};

  DecoderSpec read(const Checkpoint& checkpoint) const {
    if (checkpoint.config().empty())
      checkpoint.fail("a ", title, " needs its config.json beside it");
    return spec(checkpoint.config()).fitted_to(checkpoint);
  }
};

namespace detail {

/// For the keys that add noise or a further loss when other libraries train a model.
inline std::vector<std::string> training_warnings(const Config& config) {
  std::vector<std::string> warnings;
  for (const std::string& key : config.keys_besides({})) {
    const auto in_key = [&](const char* part) { return key.find(part) != std::string::npos; };
    const Json& value = config.json().at(key);
    if (key == "router_aux_loss_coef") {
      // transformers adds that loss only with this flag.
      if (config.flag("output_router_logits") == true && value != 0) {
        warnings.push_back(concat(key, " is ", to_text(value), ", but tpkit adds that loss only ",
                                  "with --balance-loss (BackwardOptions::balance_loss)"));
      }
    } else if (std::ranges::any_of(std::array{"drop", "noise", "_loss", "smoothing"}, in_key) &&
               value.is_number() && value != 0) {
      warnings.push_back(concat(key, " is ", to_text(value), ", but tpkit trains as if it were 0"));
    }
  }
  return warnings;
}

}  // namespace detail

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
    TensorMap others = tensors;
    for (const auto& input : Inputs::names()) others.erase(input.name);
    for (const auto& [name, tensor] : others)
      checked.warnings.push_back("ignoring the unknown input " + name);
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
  ModelSummary model{title, config.sizes(), source.statement(), check, seeded};
  model.training_warnings = detail::training_warnings(source.checkpoint().config());
  return model;
}

/// A family of decoders as an entry among families of any kind. Its output is "logits".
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

/// The one of `families` that the checkpoint belongs to, or null. Tensors that a family recognises
/// count before the config, which may be that of another file in the folder.
template <class Entry>
const Entry* find_family(const Checkpoint& checkpoint, const std::vector<Entry>& families) {
  for (const Entry& family : families) {
    if (family.recognises && family.recognises(checkpoint)) return &family;
  }
  for (const Entry& family : families) {
    for (const char* key : {"model_type", "_class_name"}) {
      if (checkpoint.config().text(key) == family.name) return &family;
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

/// The model that `source` holds, as the first of `families` that knows it reads it. Throws a
/// FileError that lists the families if none does, or that names what is wrong with the files.
template <Communicator Comm>
Blueprint<Comm> read_model(const WeightSource& source, const std::vector<Family<Comm>>& families) {
  const Family<Comm>& family = detail::family_or_refusal(source.checkpoint(), families);
  for (const auto& [hint, value] : source.checkpoint().options().hints) {
    detail::require(std::ranges::count(family.hints, hint) > 0, hint,
                    " means nothing to a model of the family ", family.name);
  }
  return family.read(source.afresh());
}

/// The decoder that `checkpoint` holds, as the first of `families` that knows it reads it.
inline DecoderSpec read_decoder(const Checkpoint& checkpoint,
                                const std::vector<DecoderFamily>& families) {
  return detail::family_or_refusal(checkpoint, families).read(checkpoint);
}

}  // namespace tpkit
