// Blocked attention with an online softmax. Included once per instruction set; see kernels.hpp.

/// `Kind` multiplies queries by keys. Weights times values is always in f32, since rounding the
/// weights to bf16 would cost accuracy.
template <class Kind>
class Attender : AttentionBlocks {
 public:
  Attender(const AttentionTask& given, float* scratch)
      : AttentionBlocks(given, scratch, in_pairs), queries_(take_table()), sums_(take_table()) {}

  void run() {
    prefetch_keys(next_block(0).start, 0, 1);
    for (Index p = 0; p < panels; ++p) {
      load_panel(problem.q, p, queries_);
      if (!in_pairs) scale(of_panel(queries_, p), head_dim, columns_in(p));
    }
    for (Range block = next_block(0); !block.empty(); block = next_block(block.stop)) {
      load_keys(block);
      for (Index p = 0; p < panels; ++p) {
        prefetch_keys(block.stop, p, panels);
        attend_panel(p);
      }
    }
    for (Index p = 0; p < panels; ++p) store_results(p);
  }

 private:
  static constexpr bool in_pairs = std::is_same_v<Kind, InPairs>;

  void attend_panel(Index p) {
    const Index count = keys_for(states[p]);
    if (count == 0) return;
    const Index used = columns_in(p);
    multiply_tiles<Kind>(scores_, used, keys, count, stride, 1, of_panel(queries_, p),
                         score_depth(), nullptr);
    if (in_pairs) scale(scores_, count, used);
    alignas(64) float fades[panel];
    for (Index lane = 0; lane < used; lane += lanes) {
      mask(scores_ + lane, states[p], lane, count);
      store(fades + lane, update_softmax(states[p], lane, count));
    }
    multiply_tiles(of_panel(sums_, p), used, values, head_dim, 1, stride, scores_, count, fades);
  }

  /// Turns one vector's scores into weights. Returns what multiplies the sums of earlier blocks.
  Floats update_softmax(PanelState& state, Index lane, Index count) {
    float* scores = scores_ + lane;
    const Floats old_top = load_floats(state.top + lane);
    Floats top = old_top;
#pragma GCC unroll 4
    for (Index j = 0; j < count; ++j) top = maximum(load_floats(scores + j * panel), top);
    const Floats reference = top == splat(minus_infinity) ? Floats{} : top;
    Floats total{};
#pragma GCC unroll 2
    for (Index j = 0; j < count; ++j) {
      const Floats weight = exp2_negative(load_floats(scores + j * panel) - reference);
      store(scores + j * panel, weight);
      total += weight;
    }
    const Floats fade = exp2_negative(old_top - reference);
    store(state.top + lane, top);
    store(state.total + lane, multiply_add(load_floats(state.total + lane), fade, total));
    return fade;
  }

  void store_results(Index p) {
    const PanelState& state = states[p];
    unload_panel(sums_, p);
    for (Index i = 0; i < columns_in(p); ++i) {
      const float total = state.total[i];
      float* row = keys + i * stride;
      for (Index d = 0; d < head_dim; d += lanes) {
        store(row + d, total == 0 ? Floats{} : load_floats(row + d) / total);
      }
      encode({column_in(problem.out, p * panel + i), encoding_of(problem.out.dtype()), 0, nullptr},
             0, 0, head_dim, row);
      *reinterpret_cast<float*>(column_in(problem.log_sum_exp, p * panel + i)) =
          state.top[i] / log2_of_e + std::log(total);
    }
  }

  float* queries_;  // [panel][padded_dim][column]
  float* sums_;     // Likewise.
  alignas(64) float scores_[key_block * panel];
};

template <class Kind>
void attend(const AttentionTask& task, float* scratch) {
  Attender<Kind>(task, scratch).run();
}
