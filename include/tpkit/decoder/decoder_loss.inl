// The members of `Decoder` that take labels. decoder.hpp includes this.

namespace tpkit {

template <Communicator Comm>
Tensor Decoder<Comm>::log_probabilities(const DecoderInputs& inputs, const Tensor& labels) const {
  const Tensor own = host_zeros(inputs.checked_shape(spec_, labels));
  const Rows<float> rows(own);
  const auto note = [&](const ScoredLabels& scored) {
    for (std::size_t i = 0; i < scored.columns.size() && mesh_.replica().rank() == 0; ++i)
      rows[scored.row][scored.columns[i]] = scored.log_probabilities[i];
    return LossTerm{0, std::vector<float>(scored.columns.size())};
  };
  backward_with(note, inputs, labels, {.schedule = ScheduleKind::forward_only});
  return device().download(all_reduce(mesh_.world(), upload(device(), own)));
}

template <Communicator Comm>
float Decoder<Comm>::backward_with(const DecoderLoss& loss, const DecoderInputs& inputs,
                                   const Tensor& labels, const BackwardOptions& options) const {
  inputs.checked_shape(spec_, labels);
  detail::require(options.schedule == ScheduleKind::forward_only || spec_.training_refusal.empty(),
                  spec_.training_refusal);
  const detail::StrippedInputs found = detail::PaddedRows().strip(inputs);
  require_positions(found.sequences);
  const std::vector<std::vector<Index>> targets = found.targets(labels);
  if (mesh_.plan().replica_weights().size() > 1)
    detail::require_same_tokens(mesh_.stage(), found.sequences, targets);
  const float weight = 1 / static_cast<float>(std::max<Index>(detail::counted(targets), 1));
  const std::vector<detail::PackedBatch> batches =
      detail::microbatches_of(mesh_, found.sequences, options);

  const auto stage = [&](const StageWork& work, Tensors x, Balance* balance) {
    const detail::PackedBatch& batch = detail::at(batches, work.rows.start);
    // An exact gradient sums over the tokens in the order of the ranks.
    TokenShare tokens = mesh_.options().exact && work.training ? mesh_.tokens(batch.shape[1])
                                                               : token_share(batch.shape[1]);
    if (work.training) tokens.training = detail::numbers_of(batch);
    x = trunk_.run(work, std::move(x), batch, tokens, nullptr,
                   balance ? balance->observer() : RouterObserver());
    if (!work.output) return x;
    const Tensor losses = held(head_).forward_losses(held(norm_).forward(x[0]),
                                                     detail::packed_values(batch, targets), tokens);
    // Every rank of a tp group has these losses, so each sums only those of its own tokens.
    const Tensor own = losses.slice(1, detail::at(tokens.tp, mesh_.tp().rank()));
    if (!loss && !mesh_.fixed_order()) return Tensors{sum(device(), own, weight)};
    const Tensor all = all_tokens(mesh_, own.unflatten(1, {own.size(1), 1}), tokens);
    return Tensors{
        stages_.term_of(loss ? detail::own_loss_of(device(), loss, all, batch, found, targets)
                             : sum(device(), all, weight))};
  };
  return detail::loss_with_balance(mesh_, stages_, spec_.experts, std::ssize(batches), options,
                                   stage);
}

}  // namespace tpkit
