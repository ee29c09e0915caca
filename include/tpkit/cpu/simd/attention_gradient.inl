// Attention's backward, which computes the weights again from the log-sum-exp. Included once per
// instruction set; see kernels.hpp.

template <class Later>
class Differentiator : AttentionBlocks {
 public:
  Differentiator(const AttentionTask& given, const AttentionGradientProblem& gradient,
                 float* scratch)
      : AttentionBlocks(given, scratch),
        gradient_(gradient),
        queries_{take_table(), take_table()},
        d_out_{take_table(), take_table()},
        d_queries_(take_table()),
        d_keys_(take(key_block * padded_dim)),
        d_values_(take(key_block * padded_dim)) {}

  void run() {
    for (Index p = 0; p < panels; ++p) load_columns(p);
    for (Range block = task.next_block(0); !block.empty(); block = task.next_block(block.stop)) {
      load_keys(block);
      for (Index p = 0; p < panels; ++p) differentiate_panel(p);
      hand_over(d_keys_, gradient_.d_k, block);
      hand_over(d_values_, gradient_.d_v, block);
    }
    for (Index p = 0; p < panels; ++p) {
      unload_panel(d_queries_, p, head_dim);
      for (Index i = 0; i < columns_in(p); ++i) {
        add_to(task.column_in(gradient_.d_q, p * panel + i), keys + i * stride, head_dim);
      }
    }
  }

 private:
  /// Sums over channels want the columns along the lanes, and sums over columns the channels.
  struct BothWays {
    float* columns_in_lanes;   // [panel][channel][column]
    float* channels_in_lanes;  // [panel][panel of channels][column][channel]
  };

  static void add_to(std::byte* address, const float* terms, Index count) {
    auto* sums = reinterpret_cast<float*>(address);
    Index i = 0;
    for (; i + lanes <= count; i += lanes) {
      store(sums + i, load_floats(sums + i) + load_floats(terms + i));
    }
    for (; i < count; ++i) sums[i] += terms[i];
  }

  void load_both_ways(const Tensor& tensor, Index p, BothWays to) const {
    load_panel(tensor, p, to.columns_in_lanes);
    for (Index d = 0; d < tensor.size(3); d += panel) {
      for (Index i = 0; i < columns_in(p); ++i) {
        std::copy_n(keys + i * stride + d, panel,
                    of_panel(to.channels_in_lanes, p) + (d + i) * panel);
      }
    }
  }

  void load_columns(Index p) {
    load_both_ways(problem.q, p, queries_);
    scale(of_panel(queries_.columns_in_lanes, p), head_dim, columns_in(p));
    load_both_ways(gradient_.d_out, p, d_out_);
    PanelState& state = states[p];
    // A log-sum-exp of +infinity gives weights of zero.
    std::fill_n(state.top, panel, -minus_infinity);
    for (Index i = 0; i < columns_in(p); ++i) {
      const auto log_sum_exp = load<float>(task.column_in(problem.log_sum_exp, p * panel + i));
      if (log_sum_exp == minus_infinity) continue;
      state.top[i] = log_sum_exp * log2_of_e;
      state.total[i] = load<float>(task.column_in(gradient_.delta, p * panel + i));
    }
  }

  void differentiate_panel(Index p) {
    const PanelState& state = states[p];
    const Index count = keys_for(state);
    if (count == 0) return;
    multiply_tiles(weights_, panel, keys, count, stride, 1, of_panel(queries_.columns_in_lanes, p),
                   head_dim, nullptr);
    multiply_tiles(slopes_, panel, values, count, stride, 1, of_panel(d_out_.columns_in_lanes, p),
                   value_dim, nullptr);
    const float limit = score_limit(problem);
    for (Index lane = 0; lane < panel; lane += lanes) {
      cap(weights_ + lane, count);
      mask(weights_ + lane, state, lane, count);
      const Floats log_sum_exp = load_floats(state.top + lane);
      const Floats delta = load_floats(state.total + lane);
      const Floats factor = splat(problem.scale);
      for (Index place = lane; place < count * panel; place += panel) {
        const Floats score = load_floats(weights_ + place);
        const Floats weight = exp2_negative(score - log_sum_exp);
        Floats slope = weight * (load_floats(slopes_ + place) - delta) * factor;
        // A hidden key's score is -infinity.
        if (limit != 0) slope *= maximum(1 - score / limit * (score / limit), Floats{});
        store(weights_ + place, weight);
        store(slopes_ + place, slope);
      }
    }
    multiply_tiles(of_panel(d_queries_, p), panel, keys, head_dim, 1, stride, slopes_, count,
                   keep_all.data());
    sum_over_columns(d_keys_, slopes_, count, of_panel(queries_.channels_in_lanes, p), head_dim);
    sum_over_columns(d_values_, weights_, count, of_panel(d_out_.channels_in_lanes, p), value_dim);
  }

  void sum_over_columns(float* sums, float* factors, Index count, const float* channels,
                        Index width) const {
    // The last tile may reach keys that this panel does not see.
    std::fill(factors + count * panel, factors + round_up(count, short_tile) * panel, 0.F);
    for (Index d = 0; d < width; d += panel) {
      multiply_tiles(sums + d * key_block, width - d, factors, count, panel, 1,
                     channels + d * panel, panel, keep_all.data());
    }
  }

  void hand_over(float* sums, const Tensor& to, Range block) const {
    const Index width = to.size(3);
    for (Index j = 0; j < block.size(); ++j) {
      std::byte* row = task.key_in(to, block.start + j);
      for (Index d = 0; d < width; d += panel) {
        add_to(row + 4 * d, sums + d * key_block + j * panel, std::min(panel, width - d));
      }
    }
    std::fill_n(sums, key_block * padded_dim, 0.F);
  }

  const AttentionGradientProblem& gradient_;
  BothWays queries_;
  BothWays d_out_;
  float* d_queries_;  // [panel][channel][column]
  float* d_keys_;     // [panel of channels][key][channel]
  float* d_values_;   // Likewise.
  alignas(64) float weights_[key_block * panel];
  alignas(64) float slopes_[key_block * panel];
};

template <class Later>
void differentiate(const AttentionTask& task, const AttentionGradientProblem& gradient,
                   float* scratch) {
  Differentiator<Later>(task, gradient, scratch).run();
}
