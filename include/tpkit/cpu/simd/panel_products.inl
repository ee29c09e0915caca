// Products of many tokens, with the outputs along the lanes, which needs the fewest loads. Included
// once per instruction set; see kernels.hpp for the order of the sums.
//
// Both operands are regrouped into the chains of that order: chain c has the columns that lane c
// of row_products.inl sees.

/// Each chain ends with a load and a store, which favours long chunks; the caches favour short
/// ones.
inline constexpr Index longest_chain = 2048 / lanes;

/// Where regrouped rows go. They are in groups, and each link of a chain has a word of each row of
/// a group. Links are written in order and as whole vectors, so a chain needs room for a vector
/// after its last.
struct Chains {
  float* data;
  Index rows;  // In a group.
  Index group_step;
  Index chain_step;
};

/// `regroup` for a matrix whose columns are contiguous.
inline void regroup_transposed(const Operand& matrix, Range rows, Range columns,
                               const Chains& out) {
  constexpr Index most = 384;       // Whole groups of either operand.
  constexpr Index head_start = 12;  // In columns, for prefetching.
  alignas(64) float line[most + panel];
  for (Index first = 0; first < rows.size(); first += most) {
    const Index count = std::min(most, rows.size() - first);
    for (Index k = 0; k < columns.size(); ++k) {
      const Index held = columns.start + k < matrix.columns ? count : 0;
      prefetch(
          matrix.row(columns.start + k + head_start) + bytes_for(matrix.format, rows.start + first),
          bytes_for(matrix.format, held));
      if (held > 0) decode(matrix, columns.start + k, rows.start + first, held, line);
      std::fill(line + held, line + count + panel, 0.F);
      float* link = out.data + first / out.rows * out.group_step + k % lanes * out.chain_step +
                    k / lanes * out.rows;
      for (Index i = 0; i < count; i += out.rows, link += out.group_step) {
        for (Index j = 0; j < out.rows; j += lanes) store(link + j, load_floats(line + i + j));
      }
    }
  }
}

/// Turns `count` vectors of each of `lanes` rows of floats into links, straight from where they are
/// stored. The rows are then fetched side by side, which is faster than in turn.
inline void regroup_stored(const std::byte* from, Index row_bytes, Index count, float* link,
                           const Chains& out) {
  constexpr Index head_start = 256;  // In bytes, for prefetching.
  for (; count > 0; --count, from += sizeof(Floats), link += out.rows) {
#pragma GCC unroll 16
    for (Index i = 0; i < lanes; ++i) __builtin_prefetch(from + i * row_bytes + head_start);
    transpose(link, out.chain_step, reinterpret_cast<const float*>(from), row_bytes / 4);
  }
}

/// Regroups some `steps` of `rows`. The last group is filled up with zeros.
template <class Kind>
void regroup(const Operand& matrix, Range rows, Range steps, const Chains& out) {
  if (matrix.transposed) return regroup_transposed(matrix, rows, steps.scaled(Kind::step), out);
  constexpr Index most = 256 / Kind::parts / lanes;  // Steps at a time.
  Floats words[lanes][most * Kind::parts] = {};
  for (Index group = 0; group * out.rows < rows.size(); ++group) {
    for (Index half = 0; half < out.rows; half += lanes) {
      const Index row = rows.start + group * out.rows + half;
      const Index held = std::clamp<Index>(rows.stop - row, 0, std::min(lanes, out.rows));
      for (Index i = held; i < std::min(lanes, out.rows); ++i)
        std::ranges::fill(words[i], Floats{});
      float* link = out.data + group * out.group_step + half;
      Index first = steps.start;
      if (matrix.format == Encoding::f32 && held == std::min(lanes, out.rows) &&
          row + lanes <= matrix.rows) {
        const Index whole = intersect(steps, {0, Kind::whole_steps(matrix)}).size();
        regroup_stored(matrix.row(row) + 4 * first * Kind::step, matrix.row_bytes,
                       whole * Kind::parts, link, out);
        first += whole;
        link += whole * Kind::parts * out.rows;
      }
      for (; first < steps.stop; first += most) {
        const Range some{first, std::min(first + most, steps.stop)};
        for (Index i = 0; i < held; ++i) {
          prefetch(matrix.row(row + i + lanes) + bytes_for(matrix.format, first * Kind::step),
                   bytes_for(matrix.format, some.size() * Kind::step));
          Kind::read(matrix, row + i, some, words[i]);
        }
        for (Index t = 0; t < some.size() * Kind::parts; ++t, link += out.rows)
          transpose(link, out.chain_step, reinterpret_cast<float*>(&words[0][t]),
                    most * Kind::parts * lanes);
      }
    }
  }
}

/// Floats from one chain of a tile of tokens to the next.
constexpr Index input_chain_step(Index links) { return links * tile_rows + lanes; }

/// A tile of tokens is [chunk][chain][link][token].
template <class Kind>
void prepare_chains(const Operand& x, Range rows, const Operand& /*weight*/,
                    const PreparedInputs& out) {
  const Index steps = ceil_div(x.columns, Kind::step);
  auto* data = reinterpret_cast<float*>(out.data);
  for (Index first = 0; first < steps; first += out.chunk) {
    const Range chunk{first, std::min(first + out.chunk, steps)};
    const Index chain_step = input_chain_step(chunk.size() * Kind::parts);
    regroup<Kind>(x, rows, chunk, {data, tile_rows, out.stride / 4, chain_step});
    data += lanes * chain_step;
  }
}

/// Adds a chunk's products for one tile of tokens to `sums`, which is [token][width]. Meanwhile it
/// asks for the next chain of inputs and for `wanted`, a little at a time so as not to wait for
/// either.
template <class Kind>
[[gnu::noinline]] void add_chains(float* sums, Index width, const float* inputs,
                                  const float* weights, Index links,
                                  std::span<const std::byte> wanted) {
  const Index pace = ceil_div(4 * tile_rows, width / panel);
  const Index part = round_up(ceil_div(std::ssize(wanted), lanes * width / panel), 64);
  const std::byte* ahead = wanted.data();
  for (Index chain = 0; chain < lanes;
       ++chain, inputs += input_chain_step(links), weights += panel) {
    const auto* next_chain = reinterpret_cast<const std::byte*>(inputs + input_chain_step(links));
    for (Index n = 0; n < width; n += panel, weights += links * panel, ahead += part) {
      prefetch(ahead, part);
      multiply_tile<Kind, tile_rows, panel_vectors>(
          {sums + n, keep_all.data(), width}, inputs, 1, tile_rows, weights, links,
          Lookahead{next_chain + n / panel * links * pace, pace});
    }
  }
}

/// Row number `index` of the stored weights that will be regrouped after the `steps` of a task.
template <class Kind>
std::span<const std::byte> later_weights(const ProductTask& task, Range steps, Index index) {
  const Operand& weight = task.weight;
  const bool last = steps.stop * Kind::step >= weight.columns;
  const Index row = (last ? task.next_output : task.outputs.start) + index;
  if (weight.transposed || index >= task.outputs.size() || row >= weight.rows) return {};
  const Index first = last ? 0 : steps.stop * Kind::step;
  const Index count = std::min(task.inputs.chunk * Kind::step, weight.columns - first);
  return {weight.row(row) + bytes_for(weight.format, first),
          to_size(bytes_for(weight.format, count))};
}

/// A chunk of all the task's weights is regrouped once and stays in cache, while a chain of
/// a tile's tokens stays in L1.
template <class Kind>
void multiply_in_panels(const ProductTask& task) {
  const Index steps = ceil_div(task.weight.columns, Kind::step);
  const Index width = round_up(task.outputs.size(), panel);
  auto* weights = reinterpret_cast<float*>(task.decoded);
  for (Index first = 0; first < steps; first += task.inputs.chunk) {
    const Range chunk{first, std::min(first + task.inputs.chunk, steps)};
    const Index links = chunk.size() * Kind::parts;
    // The gap between chains keeps them out of one set of the cache.
    regroup<Kind>(task.weight, task.outputs, chunk,
                  {weights, panel, links * panel, links * width + panel});
    const std::byte* inputs =
        task.inputs.data +
        4 * (first / task.inputs.chunk) * lanes * input_chain_step(task.inputs.chunk * Kind::parts);
    for (Index token = 0; token < task.tokens.size();
         token += tile_rows, inputs += task.inputs.stride) {
      float* sums = task.sums + (chunk.size() == steps ? 0 : token * width);
      if (first == 0) std::fill_n(sums, tile_rows * width, 0.F);
      add_chains<Kind>(
          sums, width, reinterpret_cast<const float*>(inputs), weights, links,
          later_weights<Kind>(task, chunk, (task.tokens.size() - 1 - token) / tile_rows));
      if (chunk.stop == steps)
        encode_sums(task, {token, std::min(token + tile_rows, task.tokens.size())}, sums, width);
    }
  }
}
