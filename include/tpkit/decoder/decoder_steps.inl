// The members of `Decoder` that give logits or tokens. decoder.hpp includes this.

namespace tpkit {

template <Communicator Comm>
Tensor Decoder<Comm>::read(const Parts& parts, SequenceCache* cache, Index width,
                           const FromLogits& finish, const Progress& progress) const {
  require_positions(parts);
  detail::require(!cache || cache->layout_ == layout_, "the cache is another model's or mesh's");
  if (layout_.replicas.size() > 1) detail::require_same_tokens(mesh_.stage(), parts);
  const detail::ReplicaPasses passes =
      cache ? detail::ReplicaPasses(parts, cache->begin_step(device(), parts), cache->chunk())
            : detail::ReplicaPasses(parts, detail::deal_by_tokens(parts, layout_.replicas));

  const Shape own{passes.outputs_of(layout_.own_replica), width};
  Tensor results;
  Index done = 0;
  for (Index pass = 0; pass < passes.count(); ++pass) {
    const detail::PackedBatch& given = passes.batch(layout_.own_replica, pass);
    const detail::PackedBatch batch = cache ? trunk_.for_cache(given) : given;
    for (Index replica = 0; cache && replica < cache->replicas(); ++replica) {
      cache->begin_pass(device(), parts, replica,
                        replica == layout_.own_replica ? batch : passes.batch(replica, pass));
    }
    const Tensors x = stages_.forward(
        [&](const StageWork& work, Tensors carried) {
          return trunk_.run(work, std::move(carried), batch, token_share(batch.shape[1]), cache);
        },
        progress);
    // All replicas run the head or none does, since fsdp gathers its weight among them.
    if (!head_ || !passes.any_outputs(pass)) continue;
    const Tensor rows = finish_pass(x[0], batch, finish);
    if (rows.size(0) == own[0]) {
      results = rows;
    } else {
      if (!results) results = device().empty(own, DType::f32);
      copy(device(), results.slice(0, {done, done + rows.size(0)}), rows);
    }
    done += rows.size(0);
  }
  if (cache) cache->end_step();
  if (own[0] > 0) {
    results = stages_.from_output({results}, 0, own, DType::f32);
  } else {
    results = device().empty(own, DType::f32);
  }
  return passes.join(mesh_, results);
}

template <Communicator Comm>
std::vector<float> Decoder<Comm>::read_and_choose(
    const Parts& parts, SequenceCache& cache, bool with_losses,
    const std::function<detail::Draw(Index)>& draw) const {
  const auto choose = [&](const Tensor& own_logits, const TokenShare& tokens,
                          const std::vector<Index>& owners) {
    std::vector<detail::Draw> draws;
    for (const Index token : indices_of(tokens.gathered)) {
      if (!owners.empty()) draws.push_back(draw(detail::at(owners, token)));
    }
    const Tensor logits = own_logits.flatten(0, 1);
    const auto [candidates, ids] =
        detail::IdChooser<typename Comm::Device>(mesh_.tp(), logits, held(head_).shares())
            .choose(draws);
    Tensor rows = candidates.slice(1, {1, 2});
    if (with_losses)
      rows = concatenate(device(), {rows, head_->row_losses(logits, ids).reshape(rows.shape())}, 1);
    if (mesh_.tp().size() == mesh_.replica().size() || owners.empty()) return rows;
    return all_tokens(mesh_, rows.slice(0, detail::at(tokens.tp, mesh_.tp().rank())), tokens);
  };
  return to_values<float>(device().download(read(parts, &cache, with_losses ? 2 : 1, choose)));
}

template <Communicator Comm>
std::vector<NextToken> Decoder<Comm>::next(const std::vector<SequenceStep>& parts,
                                           SequenceCache& cache) const {
  Parts tokens = parts_of(parts, cache);
  std::vector<NextToken> chosen;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const std::optional<Sampling>& sampling = parts[i].sampling;
    if (!sampling) continue;
    detail::require_valid(*sampling);
    tokens[i].outputs = 1;
    chosen.push_back({parts[i].sequence, -1, 0});
  }
  const std::vector<float> values = read_and_choose(tokens, cache, true, [&](Index index) {
    const SequenceStep& part = detail::at(parts, index);
    return detail::Draw{part.sampling.value_or(Sampling{}), cache.length(part.sequence),
                        cache.token_ids(part.sequence)};
  });
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    chosen[i].id = static_cast<Index>(values[2 * i]);
    chosen[i].log_probability = chosen[i].id < 0 ? NAN : -values[2 * i + 1];
  }
  return chosen;
}

template <Communicator Comm>
Tensor Decoder<Comm>::step(const std::vector<SequenceStep>& parts, SequenceCache& cache) const {
  Parts tokens = parts_of(parts, cache);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    tokens[i].outputs = parts[i].logits;
    detail::require(0 <= parts[i].logits && parts[i].logits <= tokens[i].size(), "a part of ",
                    tokens[i].size(), " tokens cannot have the logits of ", parts[i].logits);
  }
  return read_logits(tokens, &cache);
}

template <Communicator Comm>
Tensor Decoder<Comm>::next(const DecoderInputs& inputs, DecoderCache& cache,
                           const Sampling& sampling) const {
  detail::require_valid(sampling);
  const detail::StrippedInputs found = strip(inputs, cache.rows_, /*all_tokens*/ false);
  const Parts parts = cache.named(found);
  const std::vector<float> chosen = read_and_choose(parts, cache.cache_, false, [&](Index index) {
    const detail::SequenceTokens& part = detail::at(parts, index);
    return detail::Draw::of_row(sampling, detail::at(found.places, index)[0] / found.shape[1],
                                part.positions.back() + 1,
                                cache.cache_.token_ids(Sequence{part.sequence}));
  });
  cache.rows_.append(found);
  std::vector<Index> ids;
  auto next = chosen.begin();
  for (const Index last : found.last) ids.push_back(last < 0 ? 0 : static_cast<Index>(*next++));
  return detail::checked_ids(ids, dtype_);
}

template <Communicator Comm>
Tensor Decoder<Comm>::padded_logits(const DecoderInputs& inputs, DecoderCache* cache,
                                    bool all_tokens, const Progress& progress) const {
  const detail::PaddedRows none;
  const detail::StrippedInputs found = strip(inputs, cache ? cache->rows_ : none, all_tokens);
  Tensor logits = cache ? read_logits(cache->named(found), &cache->cache_)
                        : read_logits(found.sequences, nullptr, progress);
  if (cache) cache->rows_.append(found);

  const Shape shape = all_tokens ? found.shape : found.shape.with(1, 1);
  std::vector<Index> sources(detail::to_size(shape.count()), -1);
  Index row = 0;
  for (std::size_t i = 0; i < found.sequences.size(); ++i) {
    for (const Index place :
         std::span(found.places[i]).last(detail::to_size(found.sequences[i].outputs)))
      detail::at(sources, all_tokens ? place : place / found.shape[1]) = row++;
  }
  return detail::reordered(device(), logits, sources).unflatten(0, shape);
}

template <Communicator Comm>
Tensor Decoder<Comm>::forward(const DecoderInputs& inputs, const Progress& progress) const {
  return padded_logits(inputs, nullptr, /*all_tokens*/ true, progress);
}

template <Communicator Comm>
Tensor Decoder<Comm>::forward(const DecoderInputs& inputs, DecoderCache& cache) const {
  return padded_logits(inputs, &cache, /*all_tokens*/ true);
}

template <Communicator Comm>
Tensor Decoder<Comm>::step(const DecoderInputs& inputs, DecoderCache& cache) const {
  return padded_logits(inputs, &cache, /*all_tokens*/ false).select(1, 0);
}

}  // namespace tpkit
