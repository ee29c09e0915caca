#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <string>

#include "tpkit/io/gguf_file.hpp"
#include "tpkit/io/gguf_names.hpp"
#include "tpkit/io/packed_weights.hpp"
#include "tpkit/quant/cutting.hpp"

// From a GGUF file's tensors to those that transformers has for the same model, which undoes what
// llama.cpp's converter does. Stacks of experts become a linear for each expert.

namespace tpkit::detail {

/// `config` is the file's `gguf_config`. Throws a FileError for a tensor that is unknown or
/// misshapen.
PackedWeights gguf_weights(const GgufFile& file, const Config& config);

#if TPKIT_DEFINITIONS

/// Its functions throw an InvalidArgument, to which `read` adds the names of the file and tensor.
class GgufWeightReader {
 public:
  GgufWeightReader(const GgufFile& file, const Config& config)
      : file_(file),
        config_(config),
        type_(config.text("model_type").value_or("")),
        names_(gguf_names(type_)) {}

  PackedWeights read() && {
    for (const auto& [name, tensor] : file_.tensors) {
      try {
        if (name != "rope_freqs.weight") read(name, tensor);
      } catch (const InvalidArgument& error) {
        fail_in(file_.name, "tensor ", name, ": ", error.what());
      }
    }
    return std::move(out_);
  }

 private:
  /// Says for each row in which stored row it is.
  using RowOrder = std::function<Index(Index row)>;

  Index size(const char* key) const {
    const std::optional<Index> value = config_.size(key);
    if (!value) fail("a model of the family ", type_, " has no such tensor");
    return *value;
  }

  void read(std::string_view name, const GgufTensor& tensor) {
    block_ = -1;
    if (name.starts_with("blk.")) {
      const char* end = std::from_chars(name.data() + 4, name.data() + name.size(), block_).ptr;
      name.remove_prefix(to_size(end - name.data()));
      if (block_ >= size("num_hidden_layers") && block_ < blocks_with_drafts()) return;
    }
    const std::size_t dot =
        name.ends_with(".weight") || name.ends_with(".bias") ? name.rfind('.') : name.size();
    stem_ = name.substr(0, dot);
    ending_ = name.substr(dot);
    // A vector becomes a column, so that rows are outputs in weights and biases alike.
    is_vector_ = (tensor.shape.dims() == 1 && stem_ != ".ffn_gate_inp_shexp") || ending_ == ".bias";
    const Matrix matrix =
        is_vector_ ? host_values(tensor.matrix).reshape({tensor.shape.count(), 1}) : tensor.matrix;
    const Index rows = matrix.shape()[0];
    if (stem_ == ".attn_qkv" && !config_.has("linear_num_key_heads")) {
      const Index queries = sibling("attn_output.weight").columns;
      return split(matrix, {{".attn_q", queries},
                            {".attn_k", (rows - queries) / 2},
                            {".attn_v", (rows - queries) / 2}});
    }
    if (stem_ == ".attn_qkv_gate") {
      const Index values = size("linear_num_value_heads") * size("linear_value_head_dim");
      return split(matrix, {{".attn_qkv", rows - values}, {".attn_gate", values}});
    }
    if (stem_ == ".ssm_beta_alpha")
      return split(matrix, {{".ssm_beta", rows / 2}, {".ssm_alpha", rows / 2}});
    if (stem_ == ".attn_k_b")
      return add(".attn_kv_b", joined_latent(matrix, sibling("attn_v_b.weight")));
    if (stem_ == ".attn_v_b") return void(sibling("attn_k_b.weight"));
    if (stem_.ends_with("_exps")) return unstack(matrix);
    add(stem_, matrix);
  }

  Index blocks_with_drafts() const {
    const std::string key = file_.json("general.architecture").get<std::string>() + ".block_count";
    return file_.json(key).get<Index>();
  }

  const Matrix& sibling(const char* name) const {
    const auto found = file_.tensors.find(concat("blk.", block_, '.', name));
    require(found != file_.tensors.end(), "its block has no ", name);
    return found->second.matrix;
  }

  void split(const Matrix& fused, std::initializer_list<std::pair<const char*, Index>> parts,
             Index expert = -1) {
    Range rows;
    for (const auto& [stem, count] : parts) {
      rows = {rows.stop, rows.stop + count};
      add(stem, select_rows(fused, {&rows, 1}), expert);
    }
    require(rows.stop == fused.shape()[0], "its ", fused.shape()[0], " rows do not fit the model");
  }

  void unstack(const Matrix& stack) {
    const Index count = size(config_.has("num_experts")        ? "num_experts"
                             : config_.has("n_routed_experts") ? "n_routed_experts"
                                                               : "num_local_experts");
    const Index each = stack.shape()[0] / count;
    require(each * count == stack.shape()[0], "it is no stack of ", count, " experts");
    require(std::ssize(out_.tensors) + 2 * count <= most_unstacked,
            "too large: the experts have more than ", most_unstacked, " weights");
    for (Index expert = 0; expert < count; ++expert) {
      const Range rows = Range{expert, expert + 1}.scaled(each);
      const Matrix own = select_rows(stack, {&rows, 1});
      if (stem_ == ".ffn_gate_up_exps") {
        split(own, {{".ffn_gate_exps", each / 2}, {".ffn_up_exps", each / 2}}, expert);
      } else {
        add(stem_, own, expert);
      }
    }
  }

  /// The file has each head's matrix for keys transposed, and quantised along its other side. So
  /// the two can be joined only as floats.
  Tensor joined_latent(const Matrix& keys, const Matrix& values) const {
    const Index heads = size("num_attention_heads");
    const Tensor k = host_values(keys).unflatten(0, {heads, values.columns}).transpose(1, 2);
    const Tensor v = host_values(values).unflatten(0, {heads, size("v_head_dim")});
    const Tensor both = host_tensor(k.shape().with(1, k.size(1) + v.size(1)),
                                    k.dtype() == v.dtype() ? k.dtype() : DType::f32);
    host_copy(both.slice(1, {0, k.size(1)}), k);
    host_copy(both.slice(1, {k.size(1), both.size(1)}), v);
    return both.flatten(0, 1);
  }

  std::string name_of(std::string_view stem, Index expert) const {
    const auto whole = names_.find(concat(stem, ending_));
    const auto found = whole != names_.end() ? whole : names_.find(stem);
    require(found != names_.end() && stem.starts_with('.') == (block_ >= 0),
            "tpkit does not know it, and will not guess");
    std::string name = concat(block_ < 0 ? "" : concat("model.layers.", block_), found->second,
                              found == whole ? "" : ending_);
    if (expert >= 0) name.replace(name.find('#'), 1, std::to_string(expert));
    return name;
  }

  void add(std::string_view stem, const Matrix& stored, Index expert = -1) {
    const std::string name = name_of(stem, expert);
    require(!out_.tensors.contains(name), "another tensor is ", name, " too");
    Matrix matrix = stored;
    if (const RowOrder order = row_order(stem, stored.shape()[0]))
      matrix = with_rows(stored, order);
    if (const Tensor order = stem == ".ssm_out" ? input_order(stored.columns) : Tensor{}) {
      if (stored.is_dense()) matrix = in_input_order(stored.codes, order);
      if (!stored.is_dense()) out_.input_orders[name] = order;
    }
    if (stem == ".ssm_conv1d") {
      out_.tensors[name] = host_values(matrix).unflatten(1, {1, matrix.columns});
    } else if (is_vector_) {
      out_.tensors[name] = as_trained(stem, matrix.codes.flatten(0, 1));
    } else {
      out_.add(name, matrix, matrix.is_dense() ? matrix.codes : stored.codes);
    }
  }

  /// The converter adds the 1 of a gain that is 1 + weight, and turns a delta net's A_log into -A.
  Tensor as_trained(std::string_view stem, const Tensor& stored) const {
    const bool has_offset = stem.ends_with("_norm") && stem != ".ssm_norm" &&
                            (type_ == "gemma3_text" || type_.starts_with("qwen3_5"));
    if (!has_offset && stem != ".ssm_a") return stored;
    std::vector<float> values = to_values<float>(stored);
    for (float& value : values) value = has_offset ? value - 1 : std::log(-value);
    return from_values(values);
  }

  /// Empty if the rows are in order.
  RowOrder row_order(std::string_view stem, Index rows) const {
    // llama.cpp rotates a Llama's neighbouring channels, where transformers pairs a head's halves.
    if ((type_ == "llama" || type_ == "mixtral") && (stem == ".attn_q" || stem == ".attn_k")) {
      const Index width = size("head_dim");
      require(width % 2 == 0 && rows % width == 0, "its ", rows, " rows are no whole heads of ",
              width);
      return [width](Index row) {
        return row - row % width + row % (width / 2) * 2 + row % width / (width / 2);
      };
    }
    if (stem == ".attn_qkv" || stem == ".attn_gate" || stem == ".ssm_conv1d")
      return value_head_order(rows, size("linear_value_head_dim"));
    if (stem == ".ssm_alpha" || stem == ".ssm_beta" || stem == ".ssm_a" || stem == ".ssm_dt")
      return value_head_order(rows, 1);
    return {};
  }

  /// A delta net's value heads are the last of these `rows`. transformers has those of each key
  /// head together, and llama.cpp goes round the key heads.
  RowOrder value_head_order(Index rows, Index width) const {
    const Index keys = size("linear_num_key_heads");
    const Index values = size("linear_num_value_heads");
    const Index first = rows - values * width;
    require(values % keys == 0 && first >= 0, "it does not fit ", values, " value heads over ",
            keys, " key heads");
    if (keys == values || keys == 1) return {};
    return [=, group = values / keys](Index row) {
      const Index head = (row - first) / width;
      return row < first ? row : row + (head % group * keys + head / group - head) * width;
    };
  }

  /// Of a delta net's output projection. Absent if its columns are in order.
  Tensor input_order(Index columns) const {
    const RowOrder column_of = value_head_order(columns, size("linear_value_head_dim"));
    if (!column_of) return {};
    require(columns <= Config::max_size, "it has ", columns, " columns");
    std::vector<Index> order(to_size(columns));
    for (Index input = 0; input < columns; ++input) at(order, column_of(input)) = input;
    return from_values(order);
  }

  /// A dense matrix is copied now, since anyone may read it. A packed one is copied by the ranks.
  static Matrix with_rows(Matrix matrix, const RowOrder& order) {
    const Index unit = matrix.is_dense() ? 0 : matrix.format.block_bytes;
    const Rearranger::Fill copy = [stored = matrix.codes, order, unit](
                                      const Tensor& to, Index first_row, Index first_block) {
      for (Index row = 0; row < to.size(0) && !to.empty(); ++row) {
        const Tensor line = to.select(0, row);
        std::memcpy(line.address(),
                    stored.select(0, order(first_row + row)).address() + first_block * unit,
                    to_size(line.bytes()));
      }
    };
    if (matrix.is_dense()) {
      matrix.codes = host_tensor(matrix.shape(), matrix.codes.dtype());
      copy(matrix.codes, 0, 0);
    } else {
      matrix.rearrange = {std::make_shared<const Rearranger::Fill>(copy),
                          {{0, matrix.codes.size(0)}}};
    }
    return matrix;
  }

  const GgufFile& file_;
  const Config& config_;
  std::string type_;
  std::map<std::string, std::string, std::less<>> names_;
  PackedWeights out_;
  // Of the tensor that is being read.
  Index block_ = -1;
  std::string_view stem_;
  std::string_view ending_;
  bool is_vector_ = false;
};

TPKIT_INLINE PackedWeights gguf_weights(const GgufFile& file, const Config& config) {
  return GgufWeightReader(file, config).read();
}

#endif

}  // namespace tpkit::detail
