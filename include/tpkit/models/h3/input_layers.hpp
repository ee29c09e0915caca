#pragma once

#include <vector>

#include "tpkit/models/h3/inputs.hpp"
#include "tpkit/models/h3/weights.hpp"

namespace tpkit::detail {

/// From H3's video, audio and text rows to the one sequence that its blocks work on.
template <Communicator Comm>
class H3InputLayers {
 public:
  H3InputLayers(const Mesh<Comm>& mesh, const H3Weights& weights, DType dtype)
      : mesh_(mesh),
        dtype_(dtype),
        video_in_(mesh, weights.video_in),
        audio_in_(mesh, weights.audio_in),
        text_in_(mesh, weights.text_in, dtype),
        refiner_norm_(mesh, weights.refiner_norm) {
    for (const BlockWeights& block : weights.refiner) refiner_.emplace_back(mesh, block, dtype);
  }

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
      Ranges rows;
      for (Index row = 0; row < std::ssize(indices); ++row) {
        if (const Index own = at(own_row, at(indices, row)); own >= 0) {
          at(order, own) = projected++;
          append(rows, {row, row + 1});
        }
      }
      return rows;
    };
    const Tensors parts{
        cast(device(),
             video_in_.forward(upload_rows(inputs.hidden_states, wanted(packing.video), tape)),
             dtype_),
        cast(
            device(),
            audio_in_.forward(upload_rows(inputs.audio_hidden_states, wanted(packing.audio), tape)),
            dtype_),
        take_ranges(device(), refine(inputs.encoder_hidden_states, tape), 1, wanted(packing.text))};
    return take_rows(device(), concatenate(device(), parts, 1),
                     upload(device(), from_values(order)));
  }

 private:
  const typename Comm::Device& device() const { return mesh_.device(); }

  /// The `rows` of host `states` [batch, rows, width], in f32 on the device.
  Tensor upload_rows(const Tensor& states, const Ranges& rows, const Tape& tape) const {
    return tape.constant(
        upload(device(), select_rows(states.transpose(0, 1), rows).transpose(0, 1), DType::f32));
  }

  /// [batch, text rows, hidden], whole on every rank.
  Tensor refine(const Tensor& text, const Tape& tape) const {
    const TokenShare tokens = mesh_.tokens(text.size(1));
    Tensor y = text_in_.forward(upload_rows(text, tokens.own, tape));
    for (const TransformerBlock<Comm>& block : refiner_) y = block.forward(y, tokens);
    return all_tokens(mesh_, refiner_norm_.forward(y), tokens);
  }

  Mesh<Comm> mesh_;
  DType dtype_;
  ReplicatedLinear<Comm> video_in_;
  ReplicatedLinear<Comm> audio_in_;
  ReplicatedLinear<Comm> text_in_;
  std::vector<TransformerBlock<Comm>> refiner_;
  Norm<Comm> refiner_norm_;
};

}  // namespace tpkit::detail
