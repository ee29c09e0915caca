// Attention from one query with few heads, as in a decoding step. Included once per instruction
// set; see kernels.hpp.
//
// So few columns would leave most of an `Attender`'s lanes empty. Here the lanes hold keys while
// the scores are made, and then the values' channels. Each sum has the same terms in the same
// order.

/// The columns that share each load of the values.
inline constexpr Index step_tile = 4;

inline bool suits_a_step(const AttentionTask& task) {
  const auto in_whole_vectors = [](const Tensor& x) { return x.size(3) % (2 * lanes) == 0; };
  return task.partials && task.columns() < lanes && !task.item.key_mask && !task.item.key_ids &&
         in_whole_vectors(task.problem.k) && in_whole_vectors(task.problem.v);
}

/// Takes one segment of keys and values, and reads them where they are stored, in that `format`.
template <class Kind, Encoding format>
class StepAttender {
 public:
  StepAttender(const AttentionTask& task, float* scratch)
      : task_(task),
        columns_(task.columns()),
        depth_(task.problem.k.size(3) / (in_pairs ? 2 : 1)),
        value_dim_(task.problem.v.size(3)),
        queries_(scratch),
        turned_(queries_ + most_columns * depth_) {}

  void run() {
    Range block = task_.next_block(0);
    locate(keys_, task_.problem.k, block);
    for (Index j = 0; j < block.size(); ++j) prefetch(keys_[j], key_bytes());
    load_queries();
    while (!block.empty()) {
      locate(values_, task_.problem.v, block);
      score(block.size());
      for (Index column = 0; column < columns_; ++column) update_softmax(column, block.size());
      const Range next = task_.next_block(block.stop);
      locate(keys_, task_.problem.k, next);
      rounds_weights() ? add_values<Kind>(block.size()) : add_values<InFloats>(block.size());
      block = next;
    }
  }

 private:
  static constexpr bool in_pairs = std::is_same_v<Kind, InPairs>;
  static constexpr Index most_columns = round_up(lanes, step_tile);
  using Places = const std::byte* [key_block];

  static Floats values_at(const std::byte* row, Index first) {
    const std::byte* from = row + bytes_for(format, first);
    return format == Encoding::f32   ? load_floats(from)
           : format == Encoding::f16 ? load_f16(from)
                                     : load_bf16(from);
  }

  /// Floats of a query or of a key, as `Kind` multiplies them.
  static Floats scored_at(const std::byte* row, Index first) {
    return in_pairs ? load_floats(row + 4 * first) : values_at(row, first);
  }

  bool rounds_weights() const { return in_pairs && task_.problem.may_round_weights; }
  Index key_bytes() const { return bytes_for(format, task_.problem.k.size(3)); }
  float* weights_of(Index column, Index key) { return &weights_[key / panel][column][key % panel]; }

  /// The places after those of the `block` repeat its last. An empty one changes nothing.
  void locate(Places& places, const Tensor& tensor, Range block) const {
    if (block.empty()) return;
    const Index apart = bytes_for(format, tensor.stride(1));
    const std::byte** next = places;
    for (Index key = block.start; key < block.stop; key = task_.item.run_end(key)) {
      const std::byte* first = task_.key_in(tensor, key);
      for (Index j = 0, count = std::min(task_.item.run_end(key), block.stop) - key; j < count; ++j)
        *next++ = first + j * apart;
    }
    std::fill(next, places + key_block, next[-1]);
  }

  void load_queries() {
    const float factor = score_factor(task_.problem);
    for (Index column = 0; column < round_up(columns_, step_tile); ++column) {
      const std::byte* query = task_.column_in(task_.problem.q, std::min(column, columns_ - 1));
      for (Index d = 0; d < depth_; d += lanes)
        store(queries_ + column * depth_ + d,
              in_pairs ? scored_at(query, d) : scored_at(query, d) * factor);
      if (column < columns_) Partial(task_, task_.partials, column).clear();
    }
  }

  /// Meanwhile it asks for the values.
  void score(Index count) {
    const Index value_bytes = bytes_for(format, value_dim_);
    for (Index first = 0; first < count; first += panel) {
      const Index used = std::min(panel, count - first);
      for (Index lane = 0; lane < used; lane += lanes) {
        for (Index j = first + lane; j < first + lane + lanes; ++j)
          prefetch(values_[j], value_bytes);
        for (Index d = 0; d < depth_; d += lanes) {
          Floats square[lanes];
#pragma GCC unroll 16
          for (Index i = 0; i < lanes; ++i) square[i] = scored_at(keys_[first + lane + i], d);
          transpose(square);
#pragma GCC unroll 16
          for (Index i = 0; i < lanes; ++i) store(turned_ + (d + i) * panel + lane, square[i]);
        }
      }
      multiply_tiles<Kind>(weights_of(0, first), used, queries_, round_up(columns_, step_tile),
                           depth_, 1, turned_, depth_, nullptr);
    }
  }

  /// Turns a column's scores into weights.
  void update_softmax(Index column, Index count) {
    const Partial result(task_, task_.partials, column);
    const float factor = score_factor(task_.problem);
    const float limit = score_limit(task_.problem);
    Floats tops = splat(result.top());
    for (Index j = 0; j < count; j += lanes) {
      Floats scores = load_floats(weights_of(column, j));
      if (in_pairs) scores *= factor;
      if (limit != 0) scores = capped(scores, limit);
      scores =
          lane_numbers(each_lane) < static_cast<int>(count - j) ? scores : splat(minus_infinity);
      store(weights_of(column, j), scores);
      tops = maximum(scores, tops);
    }
    float top = tops[0];
    for (Index i = 1; i < lanes; ++i) top = std::max(top, tops[i]);
    const Floats reference = reference_for(splat(top));
    float total = 0;
    for (Index j = 0; j < count; j += lanes) {
      const Floats weights = exp2_negative(load_floats(weights_of(column, j)) - reference);
      store(weights_of(column, j), rounds_weights() ? rounded_to_bf16(weights) : weights);
#pragma GCC unroll 16
      for (Index i = 0; i < lanes; ++i) total += weights[i];
    }
    const Floats fade = exp2_negative(result.top() - reference);
    fades_[column] = fade[0];
    result.top() = top;
    result.total() = multiply_add(splat(result.total()), fade, splat(total))[0];
  }

  template <class Mixing>
  void add_values(Index count) {
    constexpr Index wide = std::max<Index>(registers / 8, 2);
    for (Index column = 0; column < columns_; column += step_tile) {
      Index d = 0;
      for (; d + wide * lanes <= value_dim_; d += wide * lanes)
        add_tile<Mixing, wide>(column, d, count);
      for (; d < value_dim_; d += 2 * lanes) add_tile<Mixing, 2>(column, d, count);
    }
  }

  /// Meanwhile it asks for the same channels of the next block's keys.
  template <class Mixing, Index vectors>
  void add_tile(Index column, Index channel, Index count) {
    Floats sums[step_tile][std::size_t{vectors}] = {};
    for (Index first = 0; first < count; first += panel) {
      const float* weights = weights_of(column, first);
      for (Index j = first, stop = std::min(first + panel, count); j < stop; ++j, ++weights) {
        prefetch(keys_[j] + bytes_for(format, channel), bytes_for(format, vectors * lanes));
#pragma GCC unroll 4
        for (Index v = 0; v < vectors; ++v) {
          const Floats values = values_at(values_[j], channel + v * lanes);
#pragma GCC unroll 4
          for (Index i = 0; i < step_tile; ++i)
            sums[i][v] = Mixing::add(values, splat(weights[i * panel]), sums[i][v]);
        }
      }
    }
#pragma GCC unroll 4
    for (Index i = 0; i < step_tile; ++i) {
      if (column + i == columns_) break;
      float* to = Partial(task_, task_.partials, column + i).sums() + channel;
#pragma GCC unroll 4
      for (Index v = 0; v < vectors; ++v)
        store(to + v * lanes,
              multiply_add(load_floats(to + v * lanes), splat(fades_[column + i]), sums[i][v]));
    }
  }

  const AttentionTask& task_;
  Index columns_;
  Index depth_;  // The floats of a query or of a key.
  Index value_dim_;
  float* queries_;  // [column][depth]
  float* turned_;   // [depth][key], for a panel of keys.
  Places keys_;
  Places values_;
  float fades_[most_columns];
  alignas(64) float weights_[key_block / panel][most_columns][panel];
};
