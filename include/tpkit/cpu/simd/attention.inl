// Blocked attention with an online softmax. Included once per instruction set; see kernels.hpp.
//
// Each lane is one (query, head) pair, called a column, so the softmax needs no work across lanes.
// Scores are in units of log 2.

inline constexpr Index short_tile = tile_rows / 3;

/// `multiply_tile` for any number of rows, rounded up to a multiple of `short_tile`.
template <Index vectors>
[[gnu::noinline]] void multiply_tiles(float* c, const float* a, Index rows, Index row_step,
                                      Index depth_step, const float* b, Index depth,
                                      bool accumulate) {
  Index i = 0;
  for (; i + tile_rows <= rows; i += tile_rows) {
    if (row_step == 1) {  // As a constant it frees a register per row.
      multiply_tile<tile_rows, vectors>(c + i * panel, a + i, 1, depth_step, b, depth, accumulate);
    } else {
      multiply_tile<tile_rows, vectors>(c + i * panel, a + i * row_step, row_step, 1, b, depth,
                                        accumulate);
    }
  }
  for (; i < rows; i += short_tile) {
    multiply_tile<short_tile, vectors>(c + i * panel, a + i * row_step, row_step, depth_step, b,
                                       depth, accumulate);
  }
}

/// What a panel of columns carries from one block of keys to the next.
struct PanelState {
  float top[panel];
  float total[panel];
  std::int32_t sequence[panel];
  Index visible[panel];  // How many keys the causal mask lets through.
  Range sequences;       // Covers `sequence`.
};

/// Floats between decoded keys. The extra line keeps a column of them out of one cache set.
inline Index key_stride(Index head_dim) { return round_up(head_dim, 16) + 16; }

inline Index attention_scratch(Index columns, Index head_dim) {
  const Index per_panel = 2 * round_up(head_dim, 16) * panel + Index{sizeof(PanelState)} / 4;
  return ceil_div(columns, panel) * per_panel + 2 * key_block * key_stride(head_dim);
}

class Attender {
 public:
  Attender(const AttentionTask& task, float* scratch)
      : task_(task),
        problem_(task.problem),
        mask_(problem_.mask),
        head_dim_(problem_.q.size(3)),
        padded_dim_(round_up(head_dim_, 16)),
        stride_(key_stride(head_dim_)),
        columns_(task.queries.size() * task.heads.size()),
        panels_(ceil_div(columns_, panel)),
        keys_(scratch),
        values_(keys_ + key_block * stride_),
        queries_(values_ + key_block * stride_),
        sums_(queries_ + panels_ * padded_dim_ * panel),
        states_(reinterpret_cast<PanelState*>(sums_ + panels_ * padded_dim_ * panel)) {
    std::fill(keys_, reinterpret_cast<float*>(states_), 0.F);
  }

  void run() {
    for (Index p = 0; p < panels_; ++p) load_queries(p);
    const Index keys = states_[panels_ - 1].visible[panel - 1];
    for (Index first = 0; first < keys; first += key_block) {
      load_keys({first, std::min(first + key_block, keys)});
      for (Index p = 0; p < panels_; ++p) {
        if (columns_ - p * panel > lanes) {
          attend_panel<2>(p);
        } else {
          attend_panel<1>(p);
        }
      }
    }
    for (Index p = 0; p < panels_; ++p) store_results(p);
  }

 private:
  Index query_of(Index column) const { return task_.queries.start + column / task_.heads.size(); }
  Index head_of(Index column) const { return task_.heads.start + column % task_.heads.size(); }

  std::byte* head_start(const Tensor& tensor, Index head) const {
    return tensor.address() +
           (task_.batch * tensor.stride(0) + head * tensor.stride(2)) * size_of(tensor.dtype());
  }

  Operand head_rows(const Tensor& tensor, Index head) const {
    return {head_start(tensor, head), tensor.dtype(), tensor.size(1), head_dim_, tensor.stride(1)};
  }

  template <class T>
  T entry(const Tensor& table, Index position, T otherwise) const {
    if (!table) return otherwise;
    return table.data<T>()[task_.batch * table.stride(0) + position * table.stride(1)];
  }

  static Range including(Range range, Index value) {
    if (range.empty()) return {value, value + 1};
    return {std::min(range.start, value), std::max(range.stop, value + 1)};
  }

  void load_queries(Index p) {
    PanelState& state = *new (states_ + p) PanelState{};
    for (Index i = 0; i < panel; ++i) {
      const Index column = std::min(p * panel + i, columns_ - 1);
      const Index position = mask_.query_offset + query_of(column);
      const Index keys = problem_.k.size(1);
      decode(head_rows(problem_.q, head_of(column)), query_of(column), 0, head_dim_,
             keys_ + i * stride_);
      state.top[i] = minus_infinity;
      state.visible[i] =
          mask_.causal ? std::clamp<Index>(position - mask_.key_offset + 1, 0, keys) : keys;
      state.sequence[i] = entry<std::int32_t>(mask_.sequence_ids, position, 0);
      state.sequences = including(state.sequences, state.sequence[i]);
    }
    for (Index half = 0; half < panel; half += lanes) {
      for (Index d = 0; d < head_dim_; d += lanes) {
        transpose(queries_ + (p * padded_dim_ + d) * panel + half, panel,
                  keys_ + half * stride_ + d, stride_);
      }
    }
  }

  void load_keys(Range block) {
    const Operand keys = head_rows(problem_.k, task_.kv_head);
    const Operand values = head_rows(problem_.v, task_.kv_head);
    block_ = block;
    block_sequences_ = {};
    any_hidden_ = false;
    for (Index j = 0; j < block.size(); ++j) {
      const Index position = mask_.key_offset + block.start + j;
      hidden_[j] = entry<std::uint8_t>(mask_.key_mask, position, 1) == 0;
      key_sequence_[j] = entry<std::int32_t>(mask_.sequence_ids, position, 0);
      decode(keys, block.start + j, 0, head_dim_, keys_ + j * stride_);
      if (hidden_[j]) {  // Padding may hold anything, and zero times NaN is NaN.
        std::fill_n(values_ + j * stride_, head_dim_, 0.F);
        any_hidden_ = true;
      } else {
        decode(values, block.start + j, 0, head_dim_, values_ + j * stride_);
        block_sequences_ = including(block_sequences_, key_sequence_[j]);
      }
    }
  }

  template <Index vectors>
  void attend_panel(Index p) {
    PanelState& state = states_[p];
    const Index count = std::min(block_.stop, state.visible[panel - 1]) - block_.start;
    if (count <= 0 || intersect(state.sequences, block_sequences_).empty()) return;
    const bool masked = any_hidden_ || state.visible[0] < block_.start + count ||
                        state.sequences.size() > 1 || block_sequences_.size() > 1;
    float* sums = sums_ + p * padded_dim_ * panel;
    multiply_tiles<vectors>(scores_, keys_, count, stride_, 1, queries_ + p * padded_dim_ * panel,
                            head_dim_, false);
    for (Index lane = 0; lane < vectors * lanes; lane += lanes) {
      update_softmax(state, lane, count, masked, sums);
    }
    multiply_tiles<vectors>(sums, values_, head_dim_, 1, stride_, scores_, count, true);
  }

  /// Turns one vector's scores into weights, and rescales what earlier blocks have summed.
  void update_softmax(PanelState& state, Index lane, Index count, bool masked, float* sums) {
    float* scores = scores_ + lane;
    const Floats scale = splat(problem_.scale * 1.44269504F);
    const Floats lowest = splat(minus_infinity);
    const auto sequence = Ints(load_floats(state.sequence + lane));
    Ints visible{};
    for (Index i = 0; masked && i < lanes; ++i) {
      visible[i] =
          static_cast<int>(std::clamp<Index>(state.visible[lane + i] - block_.start, 0, count));
    }

    const Floats old_top = load_floats(state.top + lane);
    Floats top = old_top;
    for (int j = 0; j < count; ++j) {
      Floats score = load_floats(scores + j * panel) * scale;
      if (masked) {
        score = visible > (hidden_[j] ? int{key_block} : j) ? score : lowest;
        score = sequence == key_sequence_[j] ? score : lowest;
      }
      store(scores + j * panel, score);
      top = maximum(score, top);
    }

    const Floats reference = top == lowest ? Floats{} : top;
    Floats total{};
    for (Index j = 0; j < count; ++j) {
      const Floats weight = exp2_negative(load_floats(scores + j * panel) - reference);
      store(scores + j * panel, weight);
      total += weight;
    }
    const Floats fade = exp2_negative(old_top - reference);
    store(state.top + lane, top);
    store(state.total + lane, multiply_add(load_floats(state.total + lane), fade, total));
    for (Index d = 0; d < head_dim_; ++d) {
      store(sums + d * panel + lane, load_floats(sums + d * panel + lane) * fade);
    }
  }

  void store_results(Index p) {
    const PanelState& state = states_[p];
    const Tensor& out = problem_.out;
    for (Index half = 0; half < panel; half += lanes) {
      for (Index d = 0; d < head_dim_; d += lanes) {
        transpose(keys_ + half * stride_ + d, stride_, sums_ + (p * padded_dim_ + d) * panel + half,
                  panel);
      }
    }
    for (Index i = 0; i < std::min(panel, columns_ - p * panel); ++i) {
      const Index query = query_of(p * panel + i);
      const Index head = head_of(p * panel + i);
      const float total = state.total[i];
      float* row = keys_ + i * stride_;
      for (Index d = 0; d < head_dim_; ++d) row[d] /= total;
      if (total == 0) std::fill_n(row, head_dim_, 0.F);
      encode({head_start(out, head), format_of(out.dtype()), out.stride(1) * size_of(out.dtype()),
              nullptr},
             query, 0, head_dim_, row);
      problem_.log_sum_exp.data<float>()[(task_.batch * out.size(1) + query) * out.size(2) + head] =
          state.top[i] * .69314718F + std::log(total);
    }
  }

  const AttentionTask& task_;
  const AttentionProblem& problem_;
  const AttentionMask& mask_;
  Index head_dim_;
  Index padded_dim_;
  Index stride_;
  Index columns_;
  Index panels_;
  float* keys_;     // [key][stride]; also stages queries on the way in and results on the way out.
  float* values_;   // [key][stride]
  float* queries_;  // [panel][padded_dim][column]
  float* sums_;     // [panel][padded_dim][column]
  PanelState* states_;

  Range block_;
  Range block_sequences_;
  bool any_hidden_ = false;
  bool hidden_[key_block] = {};
  std::int32_t key_sequence_[key_block] = {};
  alignas(64) float scores_[key_block * panel];
};

inline void attend(const AttentionTask& task, float* scratch) { Attender(task, scratch).run(); }
