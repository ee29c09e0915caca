#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

#include "tpkit/io/config.hpp"
#include "tpkit/ops/rotary.hpp"

namespace tpkit {

/// What a scaled rope does besides changing its frequencies.
struct RopeScaling {
  float magnitude = 1;  ///< Multiplies the cosines and sines.
  /// The `factor` of transformers' "dynamic" rope, whose frequencies drop once a sequence is longer
  /// than `length`. With 0 the frequencies are fixed.
  double growth = 0;
  /// The longest sequence that a dynamic rope leaves unchanged. Usually `max_position_embeddings`.
  Index length = 0;

  friend bool operator==(const RopeScaling&, const RopeScaling&) = default;
};

/// The rotary position embedding of a sequence of tokens.
struct Rope {
  /// The frequency of each pair of a head's channels, in radians per position; see
  /// `rotary_frequencies`. With n frequencies, channel i pairs with channel i + n, and channels
  /// from 2 * n on are unchanged: n below head_dim / 2 makes a partial rope. If empty, nothing is
  /// rotated.
  std::vector<float> frequencies{};
  RopeScaling scaling{};  ///< By default there is none.
  /// Which channels form a pair. With `Pairing::neighbours`, channel 2 i pairs with 2 i + 1.
  Pairing pairing = Pairing::halves;

  /// The rope that `settings` describes, which is the section `rope_scaling` or `rope_parameters`
  /// of a `config` in transformers' format, and may be empty. `theta` is used if the section has no
  /// `rope_theta`. For the usual config, `read_rope` finds both `settings` and `theta`.
  ///
  /// It follows the types default, linear, dynamic, yarn, llama3 and proportional, and a longrope
  /// whose factors do not change with the length. Any other type, an unknown key, and a
  /// `partial_rotary_factor` that is neither 1 nor proportional's are refused with a FileError. To
  /// rotate only part of a head, pass that part's width as `head_dim`.
  static Rope read(const Config& settings, const Config& config, Index head_dim, double theta);

  /// The cosines and sines, on `device`, for host `positions` [batch, tokens]. All positions of the
  /// sequences lie below `length`, which only a dynamic rope uses.
  template <Device D>
  Rotation rotation(const D& device, Tensor positions, Index length) const {
    if (frequencies.empty()) return {};
    detail::require_dims(positions, 2, "positions", "[batch, tokens]");
    // Batch items usually have equal positions, and can then share one table.
    const std::vector<float> all = to_values<float>(positions);
    if (!all.empty() && std::equal(all.begin() + positions.size(1), all.end(), all.begin()))
      positions = positions.select(0, 0);
    Rotation tables = make_rotation(device, positions.unflatten(-1, {positions.size(-1), 1}),
                                    frequencies_for(length), scaling.magnitude);
    tables.pairing = pairing;
    return tables;
  }

  friend bool operator==(const Rope&, const Rope&) = default;

 private:
  std::vector<float> frequencies_for(Index length) const {
    std::vector<float> waves = frequencies;
    if (scaling.growth == 0 || length <= scaling.length) return waves;
    const double excess = static_cast<double>(length) / static_cast<double>(scaling.length) - 1;
    for (std::size_t j = 1; j < waves.size(); ++j) {
      const double share = static_cast<double>(j) / static_cast<double>(waves.size() - 1);
      waves[j] = static_cast<float>(waves[j] / std::pow(1 + scaling.growth * excess, share));
    }
    return waves;
  }
};

namespace detail {

/// Applies each type of scaling to an unscaled rope.
struct RopeScaler {
  double needed(const char* key) const {
    const std::optional<double> value = settings.positive(key);
    if (!value) settings.refuse(key, concat(type, " rope scaling needs it"));
    return *value;
  }

  double longest() const { return config.positive("max_position_embeddings").value_or(2048); }

  double original_length() const {
    return config.positive(length_key).value_or(settings.positive(length_key).value_or(longest()));
  }

  /// Blends frequency j, with weight `kept(j)`, and that frequency divided by `factor`.
  void slow_down(double factor, auto kept) {
    for (std::size_t j = 0; j < rope.frequencies.size(); ++j) {
      const double share = std::clamp<double>(kept(j), 0, 1);
      rope.frequencies[j] =
          static_cast<float>(rope.frequencies[j] * (share + (1 - share) / factor));
    }
  }

  /// Blends by the number of full rotations that a frequency makes within the original length.
  void llama3() {
    const double factor = needed("factor");
    const double low = needed("low_freq_factor");
    const double high = needed("high_freq_factor");
    if (high <= low) settings.refuse("high_freq_factor", "it must be above low_freq_factor");
    slow_down(factor, [&, length = original_length()](std::size_t j) {
      return (length * rope.frequencies[j] / (2 * std::numbers::pi) - low) / (high - low);
    });
  }

  /// Blends by frequency index, between the frequencies with beta_fast and beta_slow rotations.
  void yarn(double theta) {
    const bool implied = !settings.has("factor") && settings.has(length_key);
    const double factor = implied ? longest() / original_length() : needed("factor");
    const auto pairs = static_cast<double>(rope.frequencies.size());
    const auto wave_that_turns = [&](const char* key, double usual) {
      const double turns = settings.positive(key).value_or(usual);
      return pairs * std::log(original_length() / (turns * 2 * std::numbers::pi)) / std::log(theta);
    };
    const bool whole = settings.flag("truncate").value_or(true);
    const double fast = wave_that_turns("beta_fast", 32);
    const double slow = wave_that_turns("beta_slow", 1);
    const double low = std::max(whole ? std::floor(fast) : fast, 0.0);
    const double high = std::min(whole ? std::ceil(slow) : slow, 2 * pairs - 1);
    slow_down(factor, [&](std::size_t j) {
      return 1 - (static_cast<double>(j) - low) / (high == low ? 0.001 : high - low);
    });

    const auto gain = [&](double by) { return 1 + 0.1 * by * std::log(std::max(factor, 1.0)); };
    const double above = settings.positive("mscale", true).value_or(0);
    const double below = settings.positive("mscale_all_dim", true).value_or(0);
    rope.scaling.magnitude =
        static_cast<float>(settings.positive("attention_factor")
                               .value_or(above * below > 0 ? gain(above) / gain(below) : gain(1)));
  }

  /// Only the first pairs turn, but their frequencies are those of a whole head's.
  void proportional() {
    const double share = settings.positive(partial_key).value_or(1);
    if (share > 1) settings.refuse(partial_key, "it cannot be above 1");
    slow_down(settings.positive("factor").value_or(1), [](std::size_t) { return 0; });
    const std::size_t pairs = rope.frequencies.size();
    rope.frequencies.resize(static_cast<std::size_t>(share * static_cast<double>(pairs)));
    rope.frequencies.resize(pairs);
  }

  /// Each frequency has a divisor of its own, which may not change with the length.
  void longrope() {
    const std::vector<double> divisors = settings.numbers("long_factor");
    if (divisors != settings.numbers("short_factor"))
      settings.refuse("short_factor", "tpkit implements longrope only if that equals long_factor");
    if (divisors.size() != rope.frequencies.size() ||
        !std::ranges::all_of(divisors, [](double divisor) { return divisor > 0; }))
      settings.refuse("long_factor",
                      concat("longrope needs ", rope.frequencies.size(), " positive numbers"));
    for (std::size_t j = 0; j < divisors.size(); ++j)
      rope.frequencies[j] = static_cast<float>(rope.frequencies[j] / divisors[j]);
    const double factor = settings.positive("factor").value_or(longest() / original_length());
    const double usual =
        factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(original_length()));
    rope.scaling.magnitude =
        static_cast<float>(settings.positive("attention_factor").value_or(usual));
  }

  static constexpr const char* partial_key = "partial_rotary_factor";
  static constexpr const char* length_key = "original_max_position_embeddings";

  const Config& settings;
  const Config& config;
  std::string type;
  Rope rope;
};

}  // namespace detail

inline Rope Rope::read(const Config& settings, const Config& config, Index head_dim, double theta) {
  // The frequencies are computed before any weight is read.
  constexpr Index most = 1 << 16;
  if (head_dim == 0 || head_dim % 2 != 0)
    config.refuse("head_dim",
                  detail::concat("rotation needs an even size, but heads have ", head_dim));
  if (head_dim > most)
    config.refuse("head_dim",
                  detail::concat("heads have ", head_dim, " features, and the limit is ", most));

  theta = settings.positive("rope_theta").value_or(theta);
  const char* type_key = settings.has("rope_type") ? "rope_type" : "type";
  detail::RopeScaler scaler{settings, config, settings.text(type_key).value_or("default"),
                            Rope{rotary_frequencies(head_dim / 2, theta)}};
  for (const Config* place : {&config, &settings}) {
    const bool followed = place == &settings && scaler.type == "proportional";
    if (!followed && place->number(scaler.partial_key).value_or(1) != 1)
      place->refuse(scaler.partial_key,
                    "this family rotates whole heads; a family of yours can set Rope::frequencies");
  }
  if (scaler.type == "linear") {
    scaler.slow_down(scaler.needed("factor"), [](std::size_t) { return 0; });
  } else if (scaler.type == "dynamic") {
    scaler.rope.scaling = {1, scaler.needed("factor"),
                           config.size("max_position_embeddings").value_or(2048)};
  } else if (scaler.type == "yarn") {
    scaler.yarn(theta);
  } else if (scaler.type == "llama3") {
    scaler.llama3();
  } else if (scaler.type == "proportional") {
    scaler.proportional();
  } else if (scaler.type == "longrope") {
    scaler.longrope();
  } else if (scaler.type != "default") {
    settings.refuse(
        type_key,
        "tpkit implements default, linear, dynamic, yarn, llama3, proportional and longrope");
  }
  for (const std::string& key : settings.keys_besides(
           {"rope_type", "type", "rope_theta", "factor", "original_max_position_embeddings",
            "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate", "mscale",
            "mscale_all_dim", "attention_factor", "partial_rotary_factor", "finetuned",
            "short_factor", "long_factor"})) {
    settings.refuse(key, "tpkit does not know what that does to a rope");
  }
  return scaler.rope;
}

}  // namespace tpkit
