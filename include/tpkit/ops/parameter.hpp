#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/quant/delayed_scaling.hpp"

namespace tpkit {

/// Which part of a model's tensor a rank computes with.
struct ParameterShare {
  std::string name;  ///< As in the checkpoint. Parameters of one name are parts of one tensor.
  Shape whole;       ///< The shape of the model's tensor.
  int dim = 0;       ///< The dimension that is cut.
  /// The rank's ranges along `dim`, which it lays end to end. They may differ between ranks along
  /// tp, but along no other axis.
  Ranges held{};
};

namespace detail {

/// Each fsdp member's range of a parameter's `rows`.
inline Ranges fsdp_shares(const Plan& plan, Index rows) {
  return weighted_ranges(rows, plan.weights("fsdp"));
}

struct ParameterState {
  ParameterShare share;
  Shape shape;     ///< The shape of the value: the rank's part, once gathered.
  DType dtype;     ///< The value's type, once it is being trained.
  bool of_linear;  ///< Whether it is a matrix that could be multiplied in FP8.
  Tensor stored;   ///< This rank's rows of the value.
  Tensor gradient{};
  Index open_uses = 0;               ///< Uses on tapes whose backward has yet to run.
  std::function<Tensor()> gather{};  ///< Under fsdp, gets the value.
  /// A trainer's hook, called when `open_uses` falls to zero.
  std::function<void(bool more_follow)> on_gradient{};
  std::shared_ptr<const Fp8Scales> fp8{};
  bool frozen = false;  ///< Set by a trainer. No gradient is then computed.
  /// For an adapter, the weight that it adds to. Under fsdp they are gathered together.
  std::string adapts{};
  /// For an expert's parameter: the axes along which `share.held` differs, instead of tp.
  std::vector<std::string> axes{};
  Index steps = 0;           ///< The trainer's steps so far. Dropout draws a new mask for each.
  float scale = 1;           ///< For a part of an adapter: what multiplies its update.
  Range stored_rows{};       ///< Which rows of the value `stored` is.
  Index version = 0;         ///< How often `stored` was replaced.
  ExactTotal exact_total{};  ///< Set by a trainer on an exact mesh. `gradient` is then f64.

  void replace(Tensor rows) {
    stored = std::move(rows);
    ++version;
  }
};

/// The part of a model's tensor that one rank keeps: `rows`, and unless `dim` is 0 the `columns` of
/// that dimension.
struct HeldPart {
  std::string name;
  Shape whole;
  int dim = 0;
  Ranges rows{};
  Ranges columns{};
  float scale = 1;  ///< As in `ParameterState`.
};

inline HeldPart stored_part(const ParameterState& state) {
  const ParameterShare& share = state.share;
  return {share.name,
          share.whole,
          share.dim,
          share.dim == 0 ? subranges(share.held, state.stored_rows) : Ranges{state.stored_rows},
          share.held,
          state.scale};
}

}  // namespace detail

/// A whole tensor of a model on the host, such as attention's sinks, that is no layer's weight or
/// bias.
struct NamedTensor {
  Tensor values{};     ///< Absent if the model has no such tensor.
  std::string name{};  ///< As in the checkpoint. Training needs it.
};

/// A rank's part of a weight that can be trained. On a mesh with an fsdp axis the rank keeps only
/// some rows of that part, and gathers the rest for each use. A cheap handle; a default-constructed
/// one is absent, and its value is too.
class Parameter {
 public:
  Parameter() = default;

  /// Uploads `part`, the host tensor that `share` describes, as `dtype`. If `stored` is given, the
  /// part has that type until a trainer takes it. A `part` on a GPU is kept as it is. Does not
  /// communicate.
  template <Communicator Comm>
  Parameter(const Mesh<Comm>& mesh, const Tensor& part, ParameterShare share, DType dtype,
            std::optional<DType> stored = {}) {
    detail::require_shape(part, share.whole.with(share.dim, total_length(share.held)),
                          "a rank's part of a parameter");
    share.dim = share.whole.resolve(share.dim);
    const Comm& fsdp = mesh.axis("fsdp");
    const Ranges rows = detail::fsdp_shares(mesh.plan(), part.size(0));
    Tensor own = part.slice(0, detail::at(rows, fsdp.rank()));
    if (own.memory() == Memory::host) own = upload(mesh.device(), own, stored.value_or(dtype));
    state_ = std::make_shared<detail::ParameterState>(
        detail::ParameterState{std::move(share), part.shape(), dtype, false, std::move(own)});
    state_->stored_rows = detail::at(rows, fsdp.rank());
    if (fsdp.size() == 1) return;
    state_->gather = [fsdp, rows, state = state_.get()] {
      return all_gather_along_dim(fsdp, state->stored, 0, rows);
    };
  }

  /// Uploads a host tensor that every rank uses `whole`, in f32. The parameter is absent if `whole`
  /// is. Does not communicate.
  template <Communicator Comm>
  Parameter(const Mesh<Comm>& mesh, const Tensor& whole, std::string name) {
    if (!whole) return;
    *this = Parameter(mesh, whole, {std::move(name), whole.shape(), 0, {{0, whole.size(0)}}},
                      DType::f32);
  }

  /// Whether the parameter is present. The members that describe an absent one throw.
  explicit operator bool() const { return state_ != nullptr; }
  /// Which part of the model's tensor this is.
  const ParameterShare& share() const { return state().share; }
  /// The tensor's name in the checkpoint.
  const std::string& name() const { return share().name; }

  /// The rank's part, on the device. If `activation` is on a tape then so is the result, and that
  /// tape's backward adds to `gradient`, unless a trainer has frozen it. All ranks along fsdp must
  /// call it.
  Tensor value(const Tensor& activation = {}) const {
    if (!state_) return {};
    Tensor plain = state_->gather ? state_->gather() : state_->stored;
    const std::shared_ptr<detail::Recording> tape = detail::recording_of(activation);
    if (!tape) return plain;

    Tensor watched = detail::enter(tape, plain, !state_->frozen);
    if (state_->gather) watched.link().node->reload = [self = *this] { return self.value(); };
    if (state_->frozen) return watched;
    watched.link().node->exact_total = state_->exact_total;
    ++state_->open_uses;
    tape->steps.emplace_back(
        [state = state_, slot = detail::GradientSlot(watched)](const detail::Recording& self) {
          if (state->exact_total) {
            state->exact_total(slot.link.node->gradient ? slot.view() : Tensor{});
          } else {
            self.accumulate(state->gradient, self.arrived(slot));
          }
          slot.link.node->gradient = {};
          if (--state->open_uses == 0 && state->on_gradient) state->on_gradient(self.more_follow);
        });
    return watched;
  }

  /// f32, shaped like the value: what this rank's backward passes have added up, with nothing from
  /// other ranks. Absent if there were none. A `Trainer` takes it away, and on an exact mesh
  /// keeps it in f64; see `Trainer::gradients`.
  const Tensor& gradient() const { return state().gradient; }
  /// Drops the `gradient`, so that the next backward starts from zero.
  void clear_gradient() const { state().gradient = {}; }

  /// The state that all copies of this handle share, for tpkit's trainer. It may change in any
  /// release.
  detail::ParameterState& state() const {
    detail::require(state_ != nullptr, "the parameter is absent");
    return *state_;
  }

  friend bool operator==(const Parameter&, const Parameter&) = default;

 private:
  std::shared_ptr<detail::ParameterState> state_;
};

/// The parameters of a layer or a model; see `parameters_of`.
using Parameters = std::vector<Parameter>;

namespace detail {

/// The name of a layer's tensor; empty if the layer has no name.
inline std::string member_name(const std::string& layer, std::string_view member) {
  return layer.empty() ? layer : layer + '.' + std::string(member);
}

/// Throws if a trainer on an exact mesh has any of the `parameters`. `what` cannot be exact.
inline void refuse_exact_training(const Parameters& parameters, std::string_view what) {
  for (const Parameter& parameter : parameters) {
    require(!parameter || !parameter.state().exact_total, "cannot train ", what,
            " on an exact mesh, since the gradients would depend on the mesh");
  }
}

template <class Holder>
void collect(Parameters& all, const Holder& holder) {
  if constexpr (std::same_as<Holder, Parameter>) {
    if (holder && std::ranges::find(all, holder) == all.end()) all.push_back(holder);
  } else if constexpr (requires { holder.parameters(); }) {
    collect(all, holder.parameters());
  } else if constexpr (requires { holder.second; }) {
    collect(all, holder.second);
  } else if constexpr (requires { holder.has_value(); }) {
    if (holder) collect(all, *holder);
  } else {
    for (const auto& item : holder) collect(all, item);
  }
}

}  // namespace detail

/// Lists the parameters that `holders` have, each once and without absent ones. A holder is a
/// `Parameter`, anything with `parameters()`, or an optional, vector or map of holders.
template <class... Holders>
Parameters parameters_of(const Holders&... holders) {
  Parameters all;
  (detail::collect(all, holders), ...);
  return all;
}

}  // namespace tpkit
