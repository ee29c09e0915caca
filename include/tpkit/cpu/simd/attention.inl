// Blocked attention with an online softmax. Included once per instruction set; see kernels.hpp.

/// `Kind` multiplies queries by keys. It also multiplies weights by values if the problem lets the
/// weights be rounded; else that is in f32.
template <class Kind>
class Attender : AttentionBlocks {
 public:
  Attender(const AttentionTask& given, float* scratch)
      : AttentionBlocks(given, scratch, in_pairs),
        queries_(take_table()),
        sums_(take_table()),
        results_(task.partials ? task.partials : take(columns * task.partial_size())) {}

  void run() {
    prefetch_keys(task.next_block(0).start, 0, 1);
    for (Index p = 0; p < panels; ++p) {
      load_panel(problem.q, p, queries_);
      if (!in_pairs) scale(of_panel(queries_, p), head_dim, columns_in(p));
    }
    for (Index column = 0; column < columns; ++column) Partial(task, results_, column).clear();
    for (Range block = task.next_block(0); !block.empty();) {
      const Index end = task.end_of(block.start, key_segment);
      for (; !block.empty() && block.start < end; block = task.next_block(block.stop))
        attend_block(block);
      for (Index p = 0; p < panels; ++p) end_segment(p);
    }
    for (Index column = 0; !task.partials && column < columns; ++column)
      Partial(task, results_, column).finish(task, column);
  }

 private:
  static constexpr bool in_pairs = std::is_same_v<Kind, InPairs>;

  bool pairs_weights() const { return in_pairs && problem.may_round_weights; }

  void attend_block(Range block) {
    load_keys(block);
    if (pairs_weights()) pair_values(block.size());
    for (Index p = 0; p < panels; ++p) {
      prefetch_keys(block.stop, p, panels);
      attend_panel(p);
    }
  }

  /// Row j of `values` gets the keys 2 j and 2 j + 1.
  void pair_values(Index count) {
    for (Index j = 0; j < count; j += 2) {
      const float* first = values + j * stride;
      for (Index d = 0; d < value_dim; d += lanes) {
        store(values + j / 2 * stride + d,
              paired(load_floats(first + d),
                     j + 1 < count ? load_floats(first + stride + d) : Floats{}));
      }
    }
  }

  void attend_panel(Index p) {
    const Index count = keys_for(states[p]);
    if (count == 0) return;
    const Index used = columns_in(p);
    multiply_tiles<Kind>(scores_, used, keys, count, stride, 1, of_panel(queries_, p),
                         score_depth(), nullptr);
    if (in_pairs) scale(scores_, count, used);
    alignas(64) float fades[panel];
    for (Index lane = 0; lane < used; lane += lanes) {
      cap(scores_ + lane, count);
      mask(scores_ + lane, states[p], lane, count);
      store(fades + lane, update_softmax(states[p], lane, count));
    }
    const auto mix = pairs_weights() ? multiply_tiles<Kind> : multiply_tiles<InFloats>;
    mix(of_panel(sums_, p), used, values, value_dim, 1, stride, scores_,
        pairs_weights() ? ceil_div(count, 2) : count, fades);
  }

  /// Turns one vector's scores into weights, two keys at a time. Returns what multiplies the sums
  /// of earlier blocks.
  Floats update_softmax(PanelState& state, Index lane, Index count) {
    float* scores = scores_ + lane;
    if (count % 2 != 0) store(scores + count * panel, splat(minus_infinity));
    const Floats old_top = load_floats(state.top + lane);
    Floats top = old_top;
#pragma GCC unroll 2
    for (Index j = 0; j < count; j += 2)
      top = maximum(maximum(load_floats(scores + j * panel), load_floats(scores + (j + 1) * panel)),
                    top);
    const Floats reference = reference_for(top);
    const bool in_halves = pairs_weights();
    Floats total{};
#pragma GCC unroll 2
    for (Index j = 0; j < count; j += 2) {
      const Floats first = exp2_negative(load_floats(scores + j * panel) - reference);
      const Floats second = exp2_negative(load_floats(scores + (j + 1) * panel) - reference);
      total = total + first + second;
      if (in_halves) {
        store(scores + j / 2 * panel, paired(rounded_to_bf16(first), rounded_to_bf16(second)));
      } else {
        store(scores + j * panel, first);
        store(scores + (j + 1) * panel, second);
      }
    }
    const Floats fade = exp2_negative(old_top - reference);
    store(state.top + lane, top);
    store(state.total + lane, multiply_add(load_floats(state.total + lane), fade, total));
    return fade;
  }

  void end_segment(Index p) {
    PanelState& state = states[p];
    if (std::all_of(state.total, state.total + columns_in(p),
                    [](float total) { return total == 0; }))
      return;
    unload_panel(sums_, p, value_dim);
    for (Index i = 0; i < columns_in(p); ++i)
      Partial(task, results_, p * panel + i).fold(state.top[i], state.total[i], keys + i * stride);
    std::fill_n(of_panel(sums_, p), value_dim * panel, 0.F);
    std::fill_n(state.top, panel, minus_infinity);
    std::fill_n(state.total, panel, 0.F);
  }

  float* queries_;  // [panel][padded_dim][column]
  float* sums_;     // Likewise.
  float* results_;  // A `Partial` for each column, over the segments that have ended.
  alignas(64) float scores_[key_block * panel];
};

template <class Kind>
void attend(const AttentionTask& task, float* scratch) {
  if (!suits_a_step(task)) return Attender<Kind>(task, scratch).run();
  if constexpr (std::is_same_v<Kind, InFloats>) {
    if (task.problem.k.dtype() == DType::f32)
      return StepAttender<Kind, Encoding::f32>(task, scratch).run();
    if (task.problem.k.dtype() == DType::f16)
      return StepAttender<Kind, Encoding::f16>(task, scratch).run();
  }
  StepAttender<Kind, Encoding::bf16>(task, scratch).run();
}
