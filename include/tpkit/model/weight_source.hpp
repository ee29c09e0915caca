#pragma once

#include <memory>
#include <string>
#include <utility>

#include "tpkit/io/read_linear.hpp"
#include "tpkit/model/adapters.hpp"

namespace tpkit {

/// How a model uses a linear.
struct LinearUse {
  bool bias = false;
  WeightCut outputs = WeightCut::none;  ///< What tp divides its outputs by,
  WeightCut inputs = WeightCut::none;   ///< or else its inputs.
  bool in_f32 = false;      ///< It multiplies in f32 whatever the model's type, and is sensitive.
  bool transposed = false;  ///< The file holds it as [inputs, outputs]. It cannot be trained.
};

/// Where a model gets its weights. The model asks for each by name and shape, and gets the whole of
/// it on the host, as a view that copies nothing. The source keeps a `Statement` of what was asked,
/// from which checks, plans and conversions follow. A cheap handle, whose copies share that record.
class WeightSource {
 public:
  /// Gives the checkpoint's tensors. One that is missing or misshapen is a FileError.
  explicit WeightSource(const Checkpoint& checkpoint) : WeightSource(checkpoint, true) {}

  /// Gives zeros that take no memory. Their formats are those in the checkpoint's headers, or bf16
  /// if it has only a config.
  static WeightSource shapes(const Checkpoint& checkpoint = Checkpoint(TensorMap{})) {
    return {checkpoint, false};
  }

  const Checkpoint& checkpoint() const { return state_->checkpoint; }
  const Statement& statement() const { return state_->statement; }

  /// A source of the same weights, with a statement of its own that is still empty.
  WeightSource afresh() const { return {checkpoint(), state_->reads}; }

  /// A source for names that start with `prefix`.
  WeightSource under(const std::string& prefix) const {
    WeightSource part = *this;
    part.prefix_ += prefix;
    return part;
  }

  /// A source for the weights of a piece of the model, as `Stages` counts them. At first it is 0.
  WeightSource for_piece(Index piece) const {
    WeightSource part = *this;
    part.piece_ = piece;
    return part;
  }

  /// A source for block `index`, whose names start like `blocks` + "3.". Its linears are bulk.
  WeightSource block(const std::string& blocks, Index index) const {
    WeightSource part = under(blocks + std::to_string(index) + '.').for_piece(index + 1);
    part.role_ = WeightRole::bulk;
    return part;
  }

  /// A source for experts' weights, which are divided by expert whatever cut is asked for.
  WeightSource of_experts() const {
    WeightSource part = *this;
    part.of_experts_ = true;
    return part;
  }

  /// The name in the checkpoint.
  std::string full_name(const std::string& name) const { return prefix_ + name; }

  /// A gain, a bias or the like, which ranks hold in f32.
  Tensor tensor(const std::string& name, const Shape& shape, WeightCut cut = WeightCut::none,
                WeightRole role = WeightRole::sensitive) const {
    return floats({full_name(name), shape, role, piece_, divided_by(cut)});
  }

  /// The unquantised weights of several linears in one tensor, [count, outputs, inputs].
  Tensor stack(const std::string& name, const Shape& shape) const {
    const Tensor found = checkpoint().find(full_name(name));
    return floats({full_name(name), shape, role_, piece_, divided_by(WeightCut::none),
                   found ? found.dtype() : DType::bf16});
  }

  /// The table `layer`.weight of an embedding, [words, width].
  Tensor embedding(const std::string& layer, const Shape& shape) const {
    const std::string name = full_name(layer);
    return floats(
        {name + ".weight", shape, WeightRole::sensitive, piece_, WeightCut::words, stored(name)});
  }

  /// The linear `layer` of [outputs, inputs], in whatever format the checkpoint has it, and with
  /// its adapters.
  Linear linear(const std::string& layer, const Shape& shape, const LinearUse& use = {}) const {
    Linear linear{.name = full_name(layer)};
    const DType type = stored(linear.name);
    const bool by_inputs = use.inputs != WeightCut::none && !of_experts_;
    StatedWeight weight{linear.name + ".weight",
                        use.transposed ? Shape{shape[1], shape[0]} : shape,
                        use.in_f32 || use.transposed ? WeightRole::sensitive : role_,
                        piece_,
                        divided_by(by_inputs ? use.inputs : use.outputs),
                        type,
                        use.in_f32,
                        by_inputs && type == DType::u8 ? nvfp4_block : 1};
    if (state_->reads && !use.transposed) {
      linear = read_linear(checkpoint(), linear.name, shape);
      if (by_inputs) weight.alignment = linear.input_alignment();
      state_->statement.weights.push_back(weight);
    } else {
      linear.weight = use.transposed ? floats(weight).transpose(0, 1) : floats(weight);
    }
    if (use.bias) {
      linear.bias = tensor(layer + ".bias", {shape[0]}, use.outputs);
    } else if (state_->reads && checkpoint().contains(linear.name + ".bias")) {
      checkpoint().fail("tensor ", linear.name,
                        ".bias is there, but the model's config gives that layer no bias");
    }
    state_->statement.linears[linear.name] = shape;
    linear.adapters = state_->matcher.updates(checkpoint().adapters(), linear, state_->reads);
    if (!linear.adapters.empty()) state_->statement.updates[linear.name] = linear.adapters;
    return linear;
  }

  /// For a model that adapters may know by other names. Call it before asking for weights.
  void set_aliases(LayerAliases aliases) const { state_->matcher.aliases = std::move(aliases); }

  /// Throws a FileError if a layer of an adapter has gone to no linear, or if an unknown tensor
  /// lies beside a weight. Call it after asking for all the weights.
  void require_nothing_left() const {
    state_->matcher.require_all_used(checkpoint().adapters());
    detail::refuse_unknown_beside_weights(checkpoint(), statement().schema());
  }

 private:
  struct State {
    Checkpoint checkpoint;
    bool reads;
    Statement statement{};
    detail::AdapterMatcher matcher{};
    std::shared_ptr<float> zero = std::make_shared<float>();
  };

  WeightSource(const Checkpoint& checkpoint, bool reads)
      : state_(std::make_shared<State>(State{checkpoint, reads})) {}

  WeightCut divided_by(WeightCut cut) const { return of_experts_ ? WeightCut::experts : cut; }

  DType stored(const std::string& layer) const {
    if (checkpoint().tensors().empty()) return DType::bf16;
    if (checkpoint().contains(layer + ".weight_packed")) return DType::u8;
    return checkpoint().tensor(layer + ".weight").dtype();
  }

  Tensor floats(const StatedWeight& weight) const {
    state_->statement.weights.push_back(weight);
    if (state_->reads) return checkpoint().floats(weight.name, weight.shape);
    Strides none;
    double count = 1;
    for (const Index size : weight.shape) {
      none.push_back(0);
      count *= static_cast<double>(size);
    }
    if (count > 0x1p60)
      checkpoint().fail("tensor ", weight.name, " of shape ", weight.shape, " overflows 64 bits");
    return {state_->zero.get(), DType::f32, weight.shape, none, Memory::host, state_->zero};
  }

  std::shared_ptr<State> state_;
  std::string prefix_;
  Index piece_ = 0;
  WeightRole role_ = WeightRole::sensitive;
  bool of_experts_ = false;
};

/// Refuses a config's count of blocks if the file cannot back it, before anything of that size is
/// made. With no tensors to go by, the limit is 1000.
inline void require_blocks(const Checkpoint& checkpoint, Index blocks) {
  constexpr Index most = 1000;
  const Index tensors = std::ssize(checkpoint.tensors());
  if (blocks <= (tensors == 0 ? most : tensors)) return;
  detail::fail_in(checkpoint.config().file(), "it asks for ", blocks, " blocks, but ",
                  tensors == 0 ? detail::concat("without weights the limit is ", most)
                               : detail::concat("the checkpoint has only ", tensors, " tensors"));
}

}  // namespace tpkit
