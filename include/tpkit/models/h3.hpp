#pragma once

#include <string>
#include <vector>

#include "tpkit/layers/block.hpp"
#include "tpkit/layers/h3_final_layer.hpp"
#include "tpkit/models/h3_inputs.hpp"

namespace tpkit {

/// The row order of a fused qkv_proj, which its name and shape do not reveal.
enum class QkvOrder : std::uint8_t {
  stacked,      ///< All of q, then k, then v: ComfyUI's files.
  interleaved,  ///< q, k and v of one head, then of the next: the original release's.
};

struct H3Options {
  DType dtype =
      DType::f32;  ///< Of the blocks. Patch projections, time and the final layer stay f32.
  QkvOrder qkv_order = QkvOrder::stacked;
  Progress progress{};  ///< Counts the blocks loaded.
};

namespace detail {

/// Picks each layer's weights out of a checkpoint in either naming.
struct H3Weights : WeightReader {
  H3Weights(const Checkpoint& checkpoint, const H3Config& sizes, QkvOrder qkv_order)
      : WeightReader(checkpoint, sizes.schema()),
        config(sizes),
        names(sizes.naming, sizes.prefix),
        order(qkv_order) {}

  NormParameters norm(const std::string& name, float epsilon) const {
    return {.weight = weight(name), .epsilon = epsilon};
  }

  std::vector<LinearPart> qkv(const std::string& block) const {
    const Linear first = linear(block + names.q);
    if (!names.fused) return {first, linear(block + "attn.to_k"), linear(block + "attn.to_v")};
    const Index inner = config.heads * config.head_dim;
    if (order == QkvOrder::stacked) return unfuse(first, {inner, inner, inner});
    std::vector<LinearPart> parts;
    for (Index part = 0; part < 3; ++part) {
      Ranges rows;
      for (Index head = 0; head < config.heads; ++head)
        rows.push_back(Range{0, 1}.shifted(3 * head + part).scaled(config.head_dim));
      parts.emplace_back(first, rows);
    }
    return parts;
  }

  BlockWeights block(const std::string& name) const {
    const std::vector<LinearPart> parts = qkv(name);
    const std::vector<LinearPart> halves =
        unfuse(linear(name + names.mlp_in), {config.ffn, config.ffn});
    const std::size_t gate = names.fused ? 0 : 1;  // diffusers puts it second.
    return {
        norm(name + "norm1", config.norm_epsilon),
        AttentionWeights{.q = parts[0],
                         .k = parts[1],
                         .v = parts[2],
                         .out = linear(name + names.attention_out),
                         .head_dim = config.head_dim,
                         .q_norm = weight(name + names.q_norm),
                         .k_norm = weight(name + names.k_norm),
                         .norm_epsilon = config.qk_norm_epsilon},
        norm(name + "norm2", config.norm_epsilon),
        MlpWeights{
            .gate = halves[gate], .up = halves[1 - gate], .down = linear(name + names.mlp_out)}};
  }

  H3FinalWeights final_layer() const {
    const H3TimeWeights time =
        config.time_table_rows > 0
            ? H3TimeWeights{.table = tensor(names.time_table)}
            : H3TimeWeights{.first = linear(names.time_first), .second = linear(names.time_second)};
    return {time, norm(names.final_norm, config.final_norm_epsilon), linear(names.final_modulation),
            linear(names.video_out), linear(names.audio_out)};
  }

  H3Config config;
  H3Names names;
  QkvOrder order;
};

}  // namespace detail

/// MiniMax-H3, the video and audio diffusion transformer, on any mesh.
template <Communicator Comm>
class H3 {
 public:
  /// Copies this rank's part of the weights to its device. Does not communicate.
  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const H3Options& options = {})
      : H3(mesh, checkpoint, H3Config::read(checkpoint), options) {}

  H3(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const H3Config& config,
     const H3Options& options)
      : H3(mesh, detail::H3Weights(checkpoint, config, options.qkv_order), options) {}

  const H3Config& config() const { return config_; }
  const std::vector<TransformerBlock<Comm>>& blocks() const { return blocks_; }

  /// How this model divides `count` tokens.
  TokenShare token_share(Index count) const { return mesh_.tokens(count); }

  /// The video and audio velocities, with diffusers' sign, whole and on the device. All ranks must
  /// call it.
  H3Outputs forward(const H3Inputs& inputs, const Progress& progress = {}) const {
    const detail::H3Packing packing(inputs, config_);
    const TokenShare tokens = token_share(packing.total);
    const AttentionInputs shared{
        make_rotation(device(), detail::select_rows(inputs.position_ids, tokens.gathered),
                      config_.rope_frequencies)};
    const Tensor time = final_.time_embedding().forward(packing.timesteps);
    std::vector<Index> table_rows;
    for (const Index token : indices_of(tokens.own)) {
      table_rows.push_back(3 * detail::at(packing.times, token) + detail::at(packing.tags, token));
    }
    const Tensor tags = upload(device(), from_values(table_rows));

    Tensor x = pack(inputs, packing, tokens);
    for (Index index = 0; index < config_.layers; ++index) {
      const Tensor mine = detail::at(modulations_, index).forward_gathered(time)[0];
      const Tensor table =
          all_gather_along_dim(mesh_.tp(), mine, -1, mesh_.plan().features(18 * config_.hidden));
      x = detail::at(blocks_, index)
              .forward(x, tokens, shared,
                       BlockModulation::from_table(
                           table.reshape({3 * time.size(0), 6, config_.hidden}), tags));
      detail::report(progress, index + 1, config_.layers);
    }
    return final_.forward_sequence_parallel(x, tokens, packing.timesteps,
                                            output_rows(packing, packing.video),
                                            output_rows(packing, packing.audio));
  }

 private:
  H3(const Mesh<Comm>& mesh, const detail::H3Weights& weights, const H3Options& options)
      : mesh_(mesh),
        config_(weights.config),
        dtype_(options.dtype),
        video_in_(mesh, weights.linear(weights.names.video_in)),
        audio_in_(mesh, weights.linear(weights.names.audio_in)),
        text_in_(mesh, weights.linear(weights.names.text_in), dtype_),
        refiner_norm_(mesh, weights.norm(weights.names.refiner_norm, config_.final_norm_epsilon)),
        final_(mesh, weights.final_layer()) {
    for (Index index = 0; index < config_.refiner_layers; ++index) {
      refiner_.emplace_back(mesh, weights.block(weights.names.block(index, true)), dtype_);
    }
    for (Index index = 0; index < config_.layers; ++index) {
      const std::string name = weights.names.block(index);
      blocks_.emplace_back(mesh, weights.block(name), dtype_);
      // Two fifths of the released model's weights, so they are cut like any others.
      modulations_.emplace_back(mesh, weights.linear(name + "adaln_proj.linear"));
      detail::report(options.progress, index + 1, config_.layers);
    }
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  /// The `rows` of host `states` [batch, rows, width], in f32 on the device.
  Tensor upload_rows(const Tensor& states, const Ranges& rows) const {
    return upload(device(), detail::select_rows(states.transpose(0, 1), rows).transpose(0, 1),
                  DType::f32);
  }

  /// [batch, text rows, hidden], whole on every rank.
  Tensor refine(const Tensor& text) const {
    const TokenShare tokens = token_share(text.size(1));
    Tensor y = text_in_.forward(upload_rows(text, tokens.own));
    for (const TransformerBlock<Comm>& block : refiner_) y = block.forward(y, tokens);
    return all_tokens(mesh_, refiner_norm_.forward(y), tokens);
  }

  /// [batch, own tokens, hidden]. A rank projects only the rows that become its own tokens.
  Tensor pack(const H3Inputs& inputs, const detail::H3Packing& packing,
              const TokenShare& tokens) const {
    std::vector<Index> own_row(detail::to_size(packing.total), -1);
    std::vector<Index> order;  // Where each own token is among the projected rows.
    for (const Index token : indices_of(tokens.own)) {
      detail::at(own_row, token) = std::ssize(order);
      order.push_back(0);
    }
    Index projected = 0;
    const auto wanted = [&](const std::vector<Index>& indices) {
      Ranges rows;
      for (Index row = 0; row < std::ssize(indices); ++row) {
        if (const Index own = detail::at(own_row, detail::at(indices, row)); own >= 0) {
          detail::at(order, own) = projected++;
          detail::append(rows, {row, row + 1});
        }
      }
      return rows;
    };
    const std::vector<Tensor> parts{
        cast(device(), video_in_.forward(upload_rows(inputs.hidden_states, wanted(packing.video))),
             dtype_),
        cast(device(),
             audio_in_.forward(upload_rows(inputs.audio_hidden_states, wanted(packing.audio))),
             dtype_),
        take_ranges(device(), refine(inputs.encoder_hidden_states), 1, wanted(packing.text))};
    return take_rows(device(), concatenate(device(), parts, 1),
                     upload(device(), from_values(order)));
  }

  static H3Rows output_rows(const detail::H3Packing& packing, const std::vector<Index>& rows) {
    std::vector<Index> times;
    times.reserve(rows.size());
    for (const Index token : rows) times.push_back(detail::at(packing.times, token));
    return {rows, times};
  }

  Mesh<Comm> mesh_;
  H3Config config_;
  DType dtype_;
  ReplicatedLinear<Comm> video_in_;
  ReplicatedLinear<Comm> audio_in_;
  ReplicatedLinear<Comm> text_in_;
  std::vector<TransformerBlock<Comm>> refiner_;
  Norm<Comm> refiner_norm_;
  std::vector<TransformerBlock<Comm>> blocks_;
  std::vector<ColumnParallelLinear<Comm>> modulations_;
  H3FinalLayer<Comm> final_;
};

}  // namespace tpkit
