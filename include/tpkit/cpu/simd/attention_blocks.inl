// What attention and its gradient share. Included once per instruction set; see kernels.hpp.
//
// Each lane is one column, so the softmax needs no work across lanes.

/// What a panel of columns carries from one block of keys to the next.
struct PanelState {
  float top[panel];    // The largest score so far; in the backward, the log-sum-exp.
  float total[panel];  // The sum of the weights so far; in the backward, delta.
  std::int32_t sequence[panel];
  Range visible[panel];  // The keys that the causal mask and the window let through.
  Range sequences;       // Covers `sequence`.
};

/// Floats between decoded keys. The extra line keeps a column of them out of one cache set.
inline Index key_stride(Index head_dim) { return round_up(head_dim, panel) + 16; }

/// The forward has three tables for each panel of columns and two for the keys; the backward five
/// and four.
inline Index attention_scratch(Index columns, Index head_dim, bool backward) {
  const Index per_panel =
      (backward ? 5 : 3) * key_stride(head_dim) * panel + Index{sizeof(PanelState)} / 4;
  return ceil_div(columns, panel) * (per_panel + 16) +
         (backward ? 4 : 2) * key_block * key_stride(head_dim);
}

/// Takes a task's columns, in panels, past its keys, in blocks.
class AttentionBlocks {
 protected:
  /// If `in_pairs`, queries and keys stay in bf16, two channels in the place of each float.
  AttentionBlocks(const AttentionTask& task, float* scratch, bool in_pairs = false)
      : task(task),
        problem(task.problem),
        item(task.item),
        head_dim(problem.q.size(3)),
        value_dim(problem.v.size(3)),
        padded_dim(round_up(task.widest(), panel)),
        stride(key_stride(task.widest())),
        columns(task.columns()),
        panels(ceil_div(columns, panel)),
        in_pairs_(in_pairs),
        key_rows_(as_scored(rows_of(problem.k))),
        value_rows_(rows_of(problem.v)),
        unused_(scratch) {
    keys = take_rows();
    values = take_rows();
    states = reinterpret_cast<PanelState*>(take(panels * Index{sizeof(PanelState)} / 4));
    for (Index p = 0; p < panels; ++p) describe_panel(p);
  }

  /// Zeroed scratch.
  float* take(Index floats) {
    std::fill_n(unused_, floats, 0.F);
    return std::exchange(unused_, unused_ + round_up(floats, 16));
  }

  /// Scratch for a block of keys. Tiles may work on rows and channels past those loaded, but their
  /// results are not used.
  float* take_rows() { return std::exchange(unused_, unused_ + key_block * stride); }

  /// A table has `padded_dim` x `panel` floats for each panel.
  float* take_table() { return take(panels * padded_dim * panel); }
  float* of_panel(float* table, Index p) const { return table + p * padded_dim * panel; }

  /// The floats in a loaded key or query.
  Index score_depth() const { return key_rows_.columns; }
  Index columns_in(Index p) const { return std::min(panel, columns - p * panel); }

  /// Decodes a panel's columns of `tensor` into `keys`, a row each, and turns them into `table`.
  void load_panel(const Tensor& tensor, Index p, float* table) const {
    const Index used = round_up(columns_in(p), lanes);
    Operand column = as_scored({nullptr, tensor.dtype(), 1, tensor.size(3), 0});
    for (Index i = 0; i < used; ++i) {
      column.data = task.column_in(tensor, std::min(p * panel + i, columns - 1));
      decode(column, 0, 0, column.columns, keys + i * stride);
    }
    for (Index half = 0; half < used; half += lanes) {
      for (Index d = 0; d < column.columns; d += lanes) {
        transpose(of_panel(table, p) + d * panel + half, panel, keys + half * stride + d, stride);
      }
    }
  }

  /// Brings a panel of scores to their final units, or makes one of queries give such scores.
  void scale(float* first, Index rows, Index used) const {
    const float factor = score_factor(problem);
    for (Index lane = 0; lane < used; lane += lanes) {
      for (Index i = lane; i < rows * panel; i += panel)
        store(first + i, load_floats(first + i) * factor);
    }
  }

  /// Applies any `score_cap` to one vector's `count` scores.
  void cap(float* scores, Index count) const {
    const float limit = score_limit(problem);
    for (Index j = 0; limit != 0 && j < count; ++j)
      store(scores + j * panel, capped(load_floats(scores + j * panel), limit));
  }

  /// Turns `width` channels of a panel of `table` back into `keys`, a row for each column.
  void unload_panel(float* table, Index p, Index width) const {
    for (Index half = 0; half < columns_in(p); half += lanes) {
      for (Index d = 0; d < width; d += lanes) {
        transpose(keys + half * stride + d, stride, of_panel(table, p) + d * panel + half, panel);
      }
    }
  }

  void load_keys(Range block) {
    for (Index key = block.start; key < block.stop; key = item.run_end(key)) {
      const Range run{0, std::min(item.run_end(key), block.stop) - key};
      const Index place = (key - block.start) * stride;
      key_rows_.data = task.key_in(problem.k, key);
      value_rows_.data = task.key_in(problem.v, key);
      decode_rows(key_rows_, run, {0, score_depth()}, keys + place, stride);
      decode_rows(value_rows_, run, {0, value_dim}, values + place, stride);
    }
    block_ = block;
    block_sequences_ = {};
    any_hidden_ = false;
    for (Index j = 0; j < block.size(); ++j) {
      hidden_[j] = item.masked(block.start + j);
      key_sequence_[j] = item.id_of_key(block.start + j);
      if (hidden_[j]) {  // Padding may hold anything, and zero times NaN is NaN.
        std::fill_n(keys + j * stride, head_dim, 0.F);
        std::fill_n(values + j * stride, value_dim, 0.F);
        any_hidden_ = true;
      } else {
        block_sequences_ = including(block_sequences_, key_sequence_[j]);
      }
    }
  }

  /// Asks for part `p` of `parts` of a block's length of keys from `first` on.
  [[gnu::always_inline]] void prefetch_keys(Index first, Index p, Index parts) const {
    const Range share = Range{p, p + 1}.scaled(ceil_div(key_block, parts)).shifted(first);
    const Index key_bytes = bytes_for(value_rows_.format, head_dim);
    const Index value_bytes = bytes_for(value_rows_.format, value_dim);
    const Index stop = std::min(share.stop, item.keys);
    for (Index key = share.start; key < stop; key = item.run_end(key)) {
      if (item.place_of(key).batch < 0) continue;
      const std::byte* const k = task.key_in(problem.k, key);
      const std::byte* const v = task.key_in(problem.v, key);
      for (Index j = 0, count = std::min(item.run_end(key), stop) - key; j < count; ++j) {
        prefetch(k + j * key_rows_.row_bytes, key_bytes);
        prefetch(v + j * value_rows_.row_bytes, value_bytes);
      }
    }
  }

  /// How many of the loaded keys a panel has to look at.
  Index keys_for(const PanelState& state) const {
    if (intersect(state.sequences, block_sequences_).empty()) return 0;
    if (block_.stop <= state.visible[0].start) return 0;
    return intersect(block_, {0, state.visible[panel - 1].stop}).size();
  }

  /// Sets those of one vector's `count` scores that the mask hides to -infinity.
  void mask(float* scores, const PanelState& state, Index lane, Index count) const {
    if (!any_hidden_ && state.visible[0].stop >= block_.start + count &&
        state.visible[panel - 1].start <= block_.start && state.sequences.size() <= 1 &&
        block_sequences_.size() <= 1) {
      return;
    }
    const Floats lowest = splat(minus_infinity);
    const auto sequence = Ints(load_floats(state.sequence + lane));
    const auto in_block = [&](Index key) {
      return static_cast<int>(std::clamp<Index>(key - block_.start, 0, count));
    };
    Ints start{};
    Ints stop{};
    for (Index i = 0; i < lanes; ++i) {
      start[i] = in_block(state.visible[lane + i].start);
      stop[i] = in_block(state.visible[lane + i].stop);
    }
    for (int j = 0; j < count; ++j) {
      const Ints seen = (start <= j) & (stop > (hidden_[j] ? int{key_block} : j)) &
                        (sequence == key_sequence_[j]);
      store(scores + j * panel, seen != 0 ? load_floats(scores + j * panel) : lowest);
    }
  }

  const AttentionTask& task;
  const AttentionProblem& problem;
  const AttentionItem& item;
  const Index head_dim;
  const Index value_dim;
  const Index padded_dim;
  const Index stride;
  const Index columns;
  const Index panels;
  float* keys;    // [key][stride]; also stages columns on their way in and out.
  float* values;  // [key][stride]
  PanelState* states;

 private:
  /// `load_keys` points it at each run of keys.
  Operand rows_of(const Tensor& tensor) const {
    return {nullptr, tensor.dtype(), key_block, tensor.size(3), tensor.stride(1)};
  }

  Operand as_scored(Operand rows) const {
    if (in_pairs_) {
      rows.format = Encoding::f32;
      rows.columns /= 2;
    }
    return rows;
  }

  static Range including(Range range, Index value) {
    if (range.empty()) return {value, value + 1};
    return {std::min(range.start, value), std::max(range.stop, value + 1)};
  }

  void describe_panel(Index p) {
    PanelState& state = *new (states + p) PanelState{};
    for (Index i = 0; i < panel; ++i) {
      const Index query = task.query_of(std::min(p * panel + i, columns - 1));
      state.top[i] = minus_infinity;
      state.visible[i] = item.band.keys_of(query);
      state.sequence[i] = item.id_of_query(query);
      state.sequences = including(state.sequences, state.sequence[i]);
    }
  }

  const bool in_pairs_;
  Operand key_rows_;
  Operand value_rows_;
  float* unused_;
  Range block_;
  Range block_sequences_;
  bool any_hidden_ = false;
  bool hidden_[key_block] = {};
  std::int32_t key_sequence_[key_block] = {};
};
