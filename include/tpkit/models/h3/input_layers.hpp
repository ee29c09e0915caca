#pragma once

#include <vector>

#include "tpkit/models/h3/inputs.hpp"
#include "tpkit/models/h3/weights.hpp"
#include "tpkit/runtime/offload.hpp"

namespace tpkit::detail {

/// Returns the `build` function for a `BlockStore` of `TransformerBlock`s.
template <Communicator Comm>
auto block_builder(const Mesh<Comm>& mesh, const std::vector<BlockWeights>& all, DType dtype) {
  return [mesh, all, dtype](Index index) {
    return TransformerBlock<Comm>(mesh, at(all, index), dtype);
  };
}

/// Embeds H3's video, audio and text tokens, and packs them into the one sequence for its blocks.
template <Communicator Comm>
class H3InputLayers {
 public:
  H3InputLayers(const Mesh<Comm>& mesh, const Checkpoint& checkpoint, const H3Weights& weights,
                DType dtype, Offload offload)
      : mesh_(mesh),
        dtype_(dtype),
        video_in_(mesh, weights.video_in),
        audio_in_(mesh, weights.audio_in),
        text_in_(mesh, weights.text_in, dtype),
        refiner_(make_refiner(mesh, checkpoint, weights.refiner, dtype, offload)),
        refiner_norm_(mesh, weights.refiner_norm) {}

  Parameters parameters() const {
    return parameters_of(video_in_, audio_in_, text_in_, refiner_, refiner_norm_);
  }

  /// [batch, own tokens, hidden]. A rank projects only the rows that become its own tokens.
  Tensor forward(const H3Inputs& inputs, const H3Packing& packing, const TokenShare& tokens,
                 const Tape& tape) const {
    std::vector<Index> own_row(to_size(packing.total), -1);
    std::vector<Index> order;  // Where each own token is among the projected rows.
    for (const Index token : indices_of(tokens.own)) {
      at(own_row, token) = std::ssize(order);
      order.push_back(0);
    }
    Index projected = 0;
    const auto wanted = [&](const std::vector<Index>& indices) {
      // The rows are projected in the tokens' order, which is the same on every mesh.
      std::vector<Index> row_of(order.size(), -1);
      for (Index row = 0; row < std::ssize(indices); ++row) {
        if (const Index own = at(own_row, at(indices, row)); own >= 0) at(row_of, own) = row;
      }
      Ranges rows;
      for (std::size_t own = 0; own < order.size(); ++own) {
        if (row_of[own] < 0) continue;
        order[own] = projected++;
        append(rows, {row_of[own], row_of[own] + 1});
      }
      return rows;
    };
    const Tensors parts{
        video(upload_rows(inputs.hidden_states, wanted(packing.video), tape)),
        audio(upload_rows(inputs.audio_hidden_states, wanted(packing.audio), tape)),
        take_ranges(device(), text(inputs.encoder_hidden_states, tape, tokens.training), 1,
                    wanted(packing.text))};
    return take_rows(device(), concatenate(device(), parts, 1),
                     upload(device(), from_values(order)));
  }

  /// Each is [..., rows, width] on the device -> [..., rows, hidden].
  Tensor video(const Tensor& rows) const { return cast(device(), video_in_.forward(rows), dtype_); }
  Tensor audio(const Tensor& rows) const { return cast(device(), audio_in_.forward(rows), dtype_); }

  /// Embeds and refines all the host text tokens: [batch, text tokens, hidden], whole on every
  /// rank.
  Tensor text(const Tensor& rows, const Tape& tape = {}, const TokenNumbers& training = {}) const {
    TokenShare tokens = mesh_.tokens(rows.size(1));
    tokens.training = training;
    Tensor y = text_in_.forward(upload_rows(rows, tokens.own, tape));
    for (const Index index : refiner_.numbers()) y = refiner_.use(index)->forward(y, tokens);
    return all_tokens(mesh_, refiner_norm_.forward(y), tokens);
  }

 private:
  using Refiner = BlockStore<TransformerBlock<Comm>>;

  static Refiner make_refiner(const Mesh<Comm>& mesh, const Checkpoint& checkpoint,
                              const std::vector<BlockWeights>& blocks, DType dtype,
                              Offload offload) {
    const std::vector<Index> all = indices_of(Ranges{{0, std::ssize(blocks)}});
    const auto build = block_builder(mesh, blocks, dtype);
    return offload == Offload::none ? Refiner(all, build)
                                    : Refiner(all, build, mesh.device(), checkpoint);
  }

  const typename Comm::Device& device() const { return mesh_.device(); }

  /// The `rows` of host `states` [batch, rows, width], in f32 on the device.
  Tensor upload_rows(const Tensor& states, const Ranges& rows, const Tape& tape) const {
    return tape.constant(upload(device(), select_rows(states, rows, 1), DType::f32));
  }

  Mesh<Comm> mesh_;
  DType dtype_;
  ReplicatedLinear<Comm> video_in_;
  ReplicatedLinear<Comm> audio_in_;
  ReplicatedLinear<Comm> text_in_;
  Refiner refiner_;
  Norm<Comm> refiner_norm_;
};

}  // namespace tpkit::detail
