#pragma once

#include <memory>
#include <string>
#include <utility>

#include "tpkit/io/read_linear.hpp"
#include "tpkit/runtime/adapter_matcher.hpp"
#include "tpkit/runtime/adapters.hpp"

namespace tpkit {

/// How a model uses a linear.
struct LinearUse {
  bool bias = false;  ///< Whether it has a bias. If not, a file that has one is refused.
  /// What tp divides its outputs by, if it is column-parallel.
  WeightCut outputs = WeightCut::none;
  WeightCut inputs = WeightCut::none;  ///< What tp divides its inputs by, if it is row-parallel.
  /// Whether it multiplies in f32 whatever the model's type. Its role is then sensitive.
  bool in_f32 = false;
  /// Whether the file holds it as [inputs, outputs]. It can then be neither quantised nor trained.
  bool transposed = false;
  bool sensitive = false;  ///< Whether its role is sensitive, even in a block.
};

/// Where a model gets its weights. The model asks for each by name and shape, and gets the whole
/// tensor on the host, as a view that copies nothing. The source records the requests in a
/// `Statement`, which checks, plans and conversions use. A cheap handle; copies share that record.
class WeightSource {
 public:
  /// A source of the checkpoint's tensors. Asking for one that is missing or misshapen throws a
  /// FileError.
  explicit WeightSource(const Checkpoint& checkpoint) : WeightSource(checkpoint, true) {}

  /// A source of zeros that take no memory, to learn a model's `statement` without its weights.
  /// Their formats are those in the checkpoint's headers, or bf16 if it has only a config.
  static WeightSource shapes(const Checkpoint& checkpoint = Checkpoint(TensorMap{})) {
    return {checkpoint, false};
  }

  /// The checkpoint that the source was made from.
  const Checkpoint& checkpoint() const { return state_->checkpoint; }
  /// Whether the source gives the checkpoint's values, and not only `shapes`.
  bool has_values() const { return state_->reads; }
  /// The weights requested so far from this source, its copies and the sources derived from it.
  const Statement& statement() const { return state_->statement; }

  /// A source of the same weights, with a statement of its own that is still empty.
  WeightSource afresh() const { return {checkpoint(), state_->reads}; }

  /// A source that puts `prefix` before the names that it is asked for, after any prefix of this
  /// one.
  WeightSource under(const std::string& prefix) const {
    WeightSource part = *this;
    part.prefix_ += prefix;
    return part;
  }

  /// A source whose weights are recorded under the pipeline `piece`: 0 (the default) for the input
  /// layers, n + 1 for block n, the block count + 1 for the output layers, or
  /// `StatedWeight::every_piece`.
  WeightSource for_piece(Index piece) const {
    WeightSource part = *this;
    part.piece_ = piece;
    return part;
  }

  /// A source for block `index`, counted from 0. With `blocks` of "layers." and an index of 3, its
  /// names start with "layers.3.". Its linears have the role `WeightRole::bulk`.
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

  /// `name` with this source's prefix, as the checkpoint has it.
  std::string full_name(const std::string& name) const { return prefix_ + name; }

  /// The tensor `name`, such as a gain or a bias, which ranks will hold in f32.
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

  /// The table `layer`.weight of an embedding, [vocabulary, width], as the linear that a tied head
  /// would be. A table with inline scales stays packed.
  Linear table(const std::string& layer, const Shape& shape) const {
    const std::string name = full_name(layer);
    const auto packed = checkpoint().matrices().find(name + ".weight");
    if (changed(name + ".weight", shape) ||
        (packed == checkpoint().matrices().end() && !checkpoint().rounds_for_speed()))
      return {.weight = embedding(layer, shape), .name = name};
    const Linear linear = detail::stored_linear(checkpoint(), name, shape);
    if (!linear.weight.format.has_inline_scales()) checkpoint().floats(name + ".weight", shape);
    state_->statement.weights.push_back({.name = name + ".weight",
                                         .shape = shape,
                                         .piece = piece_,
                                         .cut = WeightCut::vocabulary,
                                         .stored = stored(name),
                                         .format = linear.weight.format});
    return linear;
  }

  /// The table `layer`.weight of an embedding, [vocabulary, width], as floats.
  Tensor embedding(const std::string& layer, const Shape& shape) const {
    const std::string name = full_name(layer);
    return floats({name + ".weight", shape, WeightRole::sensitive, piece_, WeightCut::vocabulary,
                   stored(name)});
  }

  /// What the checkpoint's adapters add to the embedding `layer`, for `EmbeddingOptions`.
  std::vector<LowRank> embedding_adapters(const std::string& layer, const Shape& shape) const {
    const std::string name = full_name(layer);
    const std::vector<LowRank> found =
        state_->matcher.updates(checkpoint().adapters(), name, {shape[1], shape[0]}, true);
    const Ranges all{{0, shape[0]}};
    for (const LowRank& one : found) {
      state_->statement.updates.low_rank[name].push_back(
          {one.up.transpose(0, 1), one.down.transpose(0, 1), one.scale, all, all});
    }
    return found;
  }

  /// The linear `layer`, whose `shape` is [outputs, inputs], in whatever format the checkpoint has
  /// it, and with its adapters.
  Linear linear(const std::string& layer, const Shape& shape, const LinearUse& use = {}) const {
    Linear linear{.name = full_name(layer)};
    const DType type = stored(linear.name);
    const auto given = checkpoint().matrices().find(linear.name + ".weight");
    const Format format = given == checkpoint().matrices().end() ? detail::format_stored_as(type)
                                                                 : given->second.format;
    const bool by_inputs = use.inputs != WeightCut::none && !of_experts_;
    StatedWeight weight{
        linear.name + ".weight",
        use.transposed ? Shape{shape[1], shape[0]} : shape,
        use.in_f32 || use.transposed || use.sensitive ? WeightRole::sensitive : role_,
        piece_,
        divided_by(by_inputs ? use.inputs : use.outputs),
        type,
        use.in_f32,
        by_inputs && !format.has_wide_blocks() ? format.block_columns : 1,
        format};
    if (state_->reads && !use.transposed && !changed(weight.name, weight.shape)) {
      linear = detail::stored_linear(checkpoint(), linear.name, shape);
      if (by_inputs) weight.alignment = linear.share_alignment();
      state_->statement.weights.push_back(weight);
      if (linear.input.rounding != InputRounding::none) state_->statement.rounds_inputs = true;
    } else {
      linear.weight = use.transposed ? floats(weight).transpose(0, 1) : floats(weight);
    }
    if (use.bias) {
      linear.bias = tensor(layer + ".bias", {shape[0]}, use.outputs);
    } else if (is_all_zeros(linear.name + ".bias")) {
      linear.bias = {};  // AutoGPTQ gives every layer one.
      pass_over(linear.name + ".bias");
    } else if (state_->reads && checkpoint().contains(linear.name + ".bias")) {
      checkpoint().fail("tensor ", linear.name,
                        ".bias is there, but the model's config gives that layer no bias");
    } else {
      linear.bias = changed(linear.name + ".bias", {shape[0]}, /*is_stored=*/false);
    }
    state_->statement.linears[linear.name] = shape;
    return adapted(std::move(linear));
  }

  /// Attaches the checkpoint's adapters to `linear`, whose `name` must be its full name.
  Linear adapted(Linear linear) const {
    linear.adapters = state_->matcher.updates(checkpoint().adapters(), linear.name,
                                              {linear.out_features(), linear.in_features()});
    if (!linear.adapters.empty()) state_->statement.updates.low_rank[linear.name] = linear.adapters;
    return linear;
  }

  /// For a checkpoint with adapters: replaces the tensor whose full name is `name` by the host
  /// `values`, before the adapters are applied.
  void replace(const std::string& name, const Tensor& values) const {
    state_->replaced[name] = values;
  }

  /// Notes that the checkpoint's adapters give the config's `key` another `value`.
  void note_setting(const std::string& key, const detail::Json& value) const {
    state_->statement.updates.settings[key] = value;
  }

  /// Gives other names by which adapters may know the model's layers. Call it before asking for
  /// those layers.
  void add_aliases(LayerAliases aliases) const { state_->matcher.aliases.merge(aliases); }

  /// Marks the tensors whose full names begin with `start` as deliberately unread.
  void pass_over(const std::string& start) const { state_->statement.passed_over.push_back(start); }

  /// Throws a FileError that names what the model has left unread, if that could change its result:
  /// a part of an adapter, or a tensor among the model's own. Call it after asking for all the
  /// weights.
  void require_nothing_left() const {
    state_->matcher.require_all_used(checkpoint().adapters());
    detail::refuse_unread(checkpoint(), statement().schema(), statement().passed_over);
  }

 private:
  struct State {
    Checkpoint checkpoint;
    bool reads;
    Statement statement{};
    detail::AdapterMatcher matcher{};
    TensorMap replaced{};

    std::shared_ptr<float> zero = std::make_shared<float>();
  };

  WeightSource(const Checkpoint& checkpoint, bool reads)
      : state_(std::make_shared<State>(State{checkpoint, reads})) {}

  WeightCut divided_by(WeightCut cut) const { return of_experts_ ? WeightCut::experts : cut; }

  bool is_all_zeros(const std::string& name) const {
    return checkpoint().contains(name) &&
           std::ranges::none_of(to_values<float>(checkpoint().tensor(name)), std::identity{});
  }

  DType stored(const std::string& layer) const {
    if (checkpoint().tensors().empty()) return DType::bf16;
    if (state_->replaced.contains(layer + ".weight"))
      return state_->replaced.at(layer + ".weight").dtype();
    if (checkpoint().contains(layer + ".weight_packed")) return DType::u8;
    return checkpoint().tensor(layer + ".weight").dtype();
  }

  /// The tensor `name` if adapters or `replace` change it, and otherwise an absent tensor.
  Tensor changed(const std::string& name, const Shape& shape, bool is_stored = true) const {
    TensorMap& known = state_->statement.updates.tensors;
    if (checkpoint().adapters().empty()) return {};
    if (known.contains(name)) return known.at(name);
    const Tensor given = state_->replaced.contains(name) ? state_->replaced.at(name) : Tensor{};
    const Tensor adapted = state_->matcher.changed(checkpoint().adapters(), name, shape, [&] {
      return given ? given : is_stored ? checkpoint().floats(name, shape) : host_zeros(shape);
    });
    if (!adapted && !given) return {};
    if (!adapted && given.shape() != shape)
      checkpoint().fail("tensor ", name, " has shape ", given.shape(), ", but the model needs ",
                        shape, "; is it another model's adapter?");
    return known[name] = adapted ? adapted : given;
  }

  Tensor floats(const StatedWeight& weight) const {
    state_->statement.weights.push_back(weight);
    if (Tensor values = changed(weight.name, weight.shape)) return values;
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

/// Throws a FileError if a config asks for more `blocks` than the checkpoint has tensors. Call it
/// before allocating anything per block. If the checkpoint has no tensors, the limit is 1000.
inline void require_blocks(const Checkpoint& checkpoint, Index blocks) {
  constexpr Index most = 1000;
  const Index tensors = std::ssize(checkpoint.tensors());
  if (blocks <= (tensors == 0 ? most : tensors)) return;
  detail::fail_in(checkpoint.config().file(), "it asks for ", blocks, " blocks, but ",
                  tensors == 0 ? detail::concat("without weights the limit is ", most)
                               : detail::concat("the checkpoint has only ", tensors, " tensors"));
}

}  // namespace tpkit
