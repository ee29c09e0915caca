// The arithmetic that the kernels of attention share, so that they give the same bits. Included
// once per instruction set; see kernels.hpp. Scores are in units of log 2.

inline constexpr float log2_of_e = 1.44269504F;

/// What multiplies a product of q and k. With pairs it does so afterwards, and else it goes into q.
inline float score_factor(const AttentionProblem& problem) { return problem.scale * log2_of_e; }

/// What the problem's `score_cap` limits the scores to. 0 if there is none.
inline float score_limit(const AttentionProblem& problem) { return problem.score_cap * log2_of_e; }

inline Floats capped(Floats scores, float limit) {
  const Floats decay = exp2_negative(maximum(scores, -scores) * (-2 * log2_of_e / limit));
  const Floats size = (1 - decay) / (1 + decay) * limit;
  return scores < 0 ? -size : size;
}

/// What is taken from scores whose largest is `top`.
inline Floats reference_for(Floats top) { return top == splat(minus_infinity) ? Floats{} : top; }

/// The nearest bf16 to each of the softmax's `weights`. As a pair, its other half is zero.
inline Floats rounded_to_bf16(Floats weights) {
  return Floats((Words(weights) + 0x8000U) & 0xffff0000U);
}

/// The pairs of two vectors of bf16 values. A pair's high half is added first.
inline Floats paired(Floats first, Floats second) {
  return Floats(Words(first) | Words(second) >> 16U);
}

/// A column's result over some keys, in `AttentionTask::partial_size` floats.
class Partial {
 public:
  Partial(const AttentionTask& task, float* all, Index column)
      : data_(all + column * task.partial_size()), width_(task.problem.v.size(3)) {}

  float& top() const { return data_[0]; }     ///< The largest score.
  float& total() const { return data_[1]; }   ///< The sum of the weights.
  float* sums() const { return data_ + 16; }  ///< The sum of the weighted values.

  /// Leaves it over no keys.
  void clear() const {
    std::fill_n(data_, 16 + round_up(width_, lanes), 0.F);
    top() = minus_infinity;
  }

  /// Adds a result over later keys.
  void fold(float other_top, float other_total, const float* other_sums) const {
    const Floats highest = maximum(splat(other_top), splat(top()));
    const Floats own = exp2_negative(splat(top()) - reference_for(highest));
    const Floats other = exp2_negative(splat(other_top) - reference_for(highest));
    top() = highest[0];
    total() = multiply_add(splat(other_total), other, total() * own)[0];
    for (Index d = 0; d < width_; d += lanes)
      store(sums() + d,
            multiply_add(load_floats(other_sums + d), other, load_floats(sums() + d) * own));
  }

  /// Writes it to the problem's results, once it is over all the keys.
  void finish(const AttentionTask& task, Index column) const {
    const AttentionProblem& problem = task.problem;
    const float divisor = total();
    for (Index d = 0; d < width_; d += lanes)
      store(sums() + d, divisor == 0 ? Floats{} : load_floats(sums() + d) / divisor);
    encode({task.column_in(problem.out, column), encoding_of(problem.out.dtype()), 0, nullptr}, 0,
           0, width_, sums());
    *reinterpret_cast<float*>(task.column_in(problem.log_sum_exp, column)) =
        top() / log2_of_e + std::log(divisor);
  }

 private:
  float* data_;
  Index width_;
};

inline void join(const AttentionTask& first) {
  for (Index column = 0; column < first.columns(); ++column) {
    const Partial all(first, first.partials, column);
    for (Index segment = 1; segment < first.segments.size(); ++segment) {
      const Partial later(first, first.partials, segment * first.columns() + column);
      all.fold(later.top(), later.total(), later.sums());
    }
    all.finish(first, column);
  }
}
