// Products of many tokens, with the outputs along the lanes, which needs the fewest loads. Included
// once per instruction set; see kernels.hpp for the order of the sums.
//
// Both operands are regrouped into the chains of that order: chain c has the columns that lane c
// of row_products.inl sees.

/// Each chain ends with a load and a store, which favours long chunks; the caches favour short
/// ones.
inline constexpr Index longest_chain = 2048 / lanes;
/// A tile's tokens, padded to whole vectors.
inline constexpr Index tile_width = (tile_rows + lanes - 1) / lanes * lanes;

/// Where regrouped rows go. They are in groups, and each link of a chain has a word of each row of
/// a group, padded to `width`.
struct Chains {
  float* data;
  Index rows;  // In a group.
  Index width;
  Index group_step;
  Index chain_step;
};

/// `regroup` for a matrix whose columns are contiguous.
inline void regroup_transposed(const Operand& matrix, Range rows, Range columns,
                               const Chains& out) {
  constexpr Index most = 384;  // Whole groups of either operand.
  alignas(64) float line[most + panel];
  for (Index first = 0; first < rows.size(); first += most) {
    const Index count = std::min(most, rows.size() - first);
    for (Index k = 0; k < columns.size(); ++k) {
      const Index held = columns.start + k < matrix.columns ? count : 0;
      if (held > 0) decode(matrix, columns.start + k, rows.start + first, held, line);
      std::fill(line + held, line + count + panel, 0.F);
      float* link = out.data + first / out.rows * out.group_step + k % lanes * out.chain_step +
                    k / lanes * out.width;
      for (Index i = 0; i < count; i += out.rows, link += out.group_step) {
        for (Index j = 0; j < out.width; j += lanes) store(link + j, load_floats(line + i + j));
      }
    }
  }
}

/// Regroups some `steps` of `rows`. The last group is filled up with zeros.
template <class Kind>
void regroup(const Operand& matrix, Range rows, Range steps, const Chains& out) {
  if (matrix.transposed) return regroup_transposed(matrix, rows, steps.scaled(Kind::step), out);
  constexpr Index most = 256 / Kind::parts / lanes;  // Steps at a time.
  Floats words[lanes][most * Kind::parts] = {};
  for (Index group = 0; group * out.rows < rows.size(); ++group) {
    for (Index half = 0; half < out.width; half += lanes) {
      const Index row = rows.start + group * out.rows + half;
      const Index held = std::clamp<Index>(rows.stop - row, 0, std::min(lanes, out.rows));
      for (Index i = held; i < std::min(lanes, out.rows); ++i)
        std::ranges::fill(words[i], Floats{});
      float* link = out.data + group * out.group_step + half;
      for (Index first = steps.start; first < steps.stop; first += most) {
        const Range some{first, std::min(first + most, steps.stop)};
        for (Index i = 0; i < held; ++i) {
          prefetch(matrix.row(row + i + lanes) + bytes_for(matrix.format, first * Kind::step),
                   bytes_for(matrix.format, some.size() * Kind::step));
          Kind::read(matrix, row + i, some, words[i]);
        }
        for (Index t = 0; t < some.size() * Kind::parts; ++t, link += out.width)
          transpose(link, out.chain_step, reinterpret_cast<float*>(&words[0][t]),
                    most * Kind::parts * lanes);
      }
    }
  }
}

/// A tile of tokens is [chunk][chain][link][token, padded to `tile_width`].
template <class Kind>
void prepare_chains(const Operand& x, Range rows, const Operand& /*weight*/,
                    const PreparedInputs& out) {
  const Index steps = ceil_div(x.columns, Kind::step);
  for (Index first = 0; first < steps; first += out.chunk) {
    const Range chunk{first, std::min(first + out.chunk, steps)};
    float* data = reinterpret_cast<float*>(out.data) + first * Kind::parts * lanes * tile_width;
    regroup<Kind>(
        x, rows, chunk,
        {data, tile_rows, tile_width, out.stride / 4, chunk.size() * Kind::parts * tile_width});
  }
}

/// Adds a chunk's products for one tile of tokens to `sums`, which is [token][width]. Meanwhile it
/// asks for the next chain of inputs and for `wanted`, a little at a time so as not to wait for
/// either.
template <class Kind>
[[gnu::noinline]] void add_chains(float* sums, Index width, const float* inputs,
                                  const float* weights, Index links,
                                  std::span<const std::byte> wanted) {
  const Index share = round_up(ceil_div(links * tile_width, width / panel), 16);
  const Index part = round_up(ceil_div(std::ssize(wanted), lanes * width / panel), 64);
  const std::byte* ahead = wanted.data();
  for (Index chain = 0; chain < lanes; ++chain, inputs += links * tile_width, weights += panel) {
    for (Index n = 0; n < width; n += panel, weights += links * panel, ahead += part) {
      prefetch(inputs + links * tile_width + n / panel * share, 4 * share);
      prefetch(ahead, part);
      multiply_tile<tile_rows, 2, Kind::add>({sums + n, keep_all.data(), width}, inputs, 1,
                                             tile_width, weights, links);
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
                  {weights, panel, panel, links * panel, links * width + panel});
    const std::byte* inputs = task.inputs.data + 4 * first * Kind::parts * lanes * tile_width;
    for (Index token = 0; token < task.tokens.size();
         token += tile_rows, inputs += task.inputs.stride) {
      float* sums = task.sums + token * width;
      if (first == 0) std::fill_n(sums, tile_rows * width, 0.F);
      add_chains<Kind>(
          sums, width, reinterpret_cast<const float*>(inputs), weights, links,
          later_weights<Kind>(task, chunk, (task.tokens.size() - 1 - token) / tile_rows));
      if (chunk.stop == steps)
        encode_sums(task, {token, std::min(token + tile_rows, task.tokens.size())}, width);
    }
  }
}
