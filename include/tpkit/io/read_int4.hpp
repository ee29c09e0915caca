#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>
#include <vector>

#include "tpkit/io/compressed_tensors.hpp"
#include "tpkit/io/packed_weights.hpp"

// Grouped 4-bit integers, as compressed-tensors, AWQ and GPTQ store them. All three pack eight
// codes into an i32, and keep a scale and a zero point for each output and group of inputs.

namespace tpkit::detail {

/// Turns each such layer of `weights` into one matrix called `layer`.weight. `settings` is the
/// quantization_config. `as_stored` says whether the layers must round their inputs as it asks.
/// Throws a FileError that starts with `file`.
void find_int4_weights(PackedWeights& weights, const Config& settings, bool as_stored,
                       const std::string& file);

#if TPKIT_DEFINITIONS

/// A table of 4-bit codes with a row for each output.
struct Nibbles {
  /// One row of the table.
  struct Row {
    std::uint32_t operator[](Index column) const {
      const auto word = load<std::uint32_t>(first + (column >> packed) * step) + added;
      return word >> (shift + (column & ((1 << packed) - 1)) * 4) & 15;
    }

    const std::byte* first;
    Index step;
    int packed;
    Index shift;
    std::uint32_t added;
  };

  Row operator[](Index row) const {
    const Index place = interleaved ? row % 8 / 2 + row % 2 * 4 : row % 8;
    return {words.address() + 4 * words.stride(0) * (packs_rows ? row / 8 : row),
            4 * words.stride(1), packs_rows ? 0 : 3, packs_rows ? 4 * place : 0, added};
  }

  Tensor words;              ///< i32. Each has eight columns, from bit 0 up,
  bool packs_rows = false;   ///< or else eight rows,
  bool interleaved = false;  ///< of which AWQ puts the even ones first.
  std::uint32_t added = 0;   ///< To each word.
};

class Int4Reader {
 public:
  Int4Reader(TensorMap& tensors, std::string layer, const std::string& file)
      : tensors_(tensors), layer_(std::move(layer)), file_(file) {}

  void read_compressed_tensors(const Config& settings, bool as_stored) {
    require_plain_compression(settings);
    const Config group = group_of(settings, layer_);
    one_of(group.has("format") ? group : settings, "format", {"pack-quantized"});
    const Config rounding = group.section("weights");
    groups_ = take("weight_g_idx");
    require_known_rounding(rounding, /*may_reorder*/ static_cast<bool>(groups_));
    one_of(rounding, "type", {"int"});
    one_of(rounding, "strategy", {"group", "channel"});
    require_4_bits(rounding, "num_bits");
    for (const char* key : {"input_activations", "output_activations"}) {
      if (as_stored && group.has(key)) {
        group.refuse(key,
                     "tpkit does not reproduce that for 4-bit integers; pass --activations full "
                     "(CheckpointOptions::activations) to leave them unrounded");
      }
    }
    codes_ = {words("weight_packed")};
    const std::vector<Index> sizes = to_values<Index>(take("weight_shape"));
    shape_ = {codes_.words.size(0), sizes.size() == 2 ? sizes[1] : 8 * codes_.words.size(1)};
    if (shape_[1] <= 8 * (codes_.words.size(1) - 1) || shape_[1] > 8 * codes_.words.size(1) ||
        (!sizes.empty() && sizes[0] != shape_[0]))
      fail("its weight_shape of ", join(sizes), " does not fit its weight_packed of ",
           codes_.words.shape());
    scales_ = matrix("weight_scale");
    group_ = rounding.size("group_size", -1).value_or(-1);
    if (!rounding.flag("symmetric").value_or(true)) {
      zeros_ = {words("weight_zero_point"), true};
    } else if (std::ranges::any_of(to_values<float>(take("weight_zero_point")), std::identity{})) {
      fail("its config says symmetric, but its weight_zero_point is not 0");
    }
  }

  void read_awq_or_gptq(const Config& settings) {
    require_known_keys(
        settings,
        {"quant_method", "method", "bits", "group_size", "version", "format", "checkpoint_format",
         "is_marlin_format", "pack_dtype",
         // The tensors show these.
         "sym", "zero_point", "desc_act", "static_groups", "act_group_aware", "lm_head", "dynamic",
         "modules_to_not_convert", "modules_in_block_to_quantize", "block_name_to_quantize",
         // These say how the weights were calibrated, or which kernels to use.
         "damp_percent", "damp_auto_increment", "true_sequential", "dataset", "tokenizer",
         "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs",
         "module_name_preceding_first_block", "model_name_or_path", "model_file_base_name", "meta",
         "backend", "max_input_length", "use_cuda_fp16", "use_exllama", "disable_exllama",
         "exllama_config", "do_fuse", "fuse_max_seq_len", "modules_to_fuse"});
    require_4_bits(settings, "bits");
    one_of(settings, "pack_dtype", {"int32"});
    if (settings.flag("is_marlin_format") == true)
      settings.refuse("is_marlin_format", "tpkit does not read Marlin's layout");
    const bool awq = settings.text("quant_method") == "awq";
    // GPTQ's first format stores each zero point minus one, subtracted from the whole word.
    bool lowered = !awq;
    for (const char* key : {"version", "format", "checkpoint_format"}) {
      if (awq) one_of(settings, key, {"gemm", "GEMM"});
      if (!awq && one_of(settings, key, {"gptq", "gptq_v2"}) == "gptq_v2") lowered = false;
    }
    codes_ = {words("qweight").transpose(0, 1), awq, awq};
    zeros_ = {words("qzeros").transpose(0, 1), true, awq, lowered ? 0x11111111U : 0U};
    scales_ = matrix("scales").transpose(0, 1);
    shape_ = {codes_.words.size(0) * (awq ? 8 : 1), codes_.words.size(1) * (awq ? 1 : 8)};
    groups_ = take("g_idx");
    if (!groups_ && settings.flag("desc_act") == true && !awq)
      fail("its config says desc_act, but it has no g_idx");
    // `dynamic` gives some layers other groups.
    group_ = settings.section("dynamic").empty() ? settings.size("group_size", -1).value_or(128)
                                                 : ceil_div(shape_[1], scales_.size(1));
  }

  void add_to(PackedWeights& weights) {
    const Index width = shape_[1];
    const bool whole_rows = group_ <= 0 || group_ >= width;
    const Index group = whole_rows ? width : group_;
    const Shape grid{shape_[0], ceil_div(width, group)};
    if (scales_.shape() != grid || !is_compute_type(scales_.dtype())) {
      fail("it has ", scales_.dtype(), " scales for ", scales_.shape(),
           " outputs and groups, but a weight of ", shape_, " in groups of ", group,
           " needs floats for ", grid);
    }
    if (zeros_.words && zeros_.words.shape() != grid.with(0, ceil_div(grid[0], 8)))
      fail("its zero points do not fit its scales for ", grid, " outputs and groups");
    const Index unit =
        whole_rows ? (width % 32 == 0 ? std::gcd(width, 128) : 32) : std::gcd(group, 128);
    if (unit < 16) fail("its group_size is ", group, ", and tpkit reads multiples of 16");

    const Tensor order = input_order(group);
    const Format format = formats::int4(unit);
    const auto fill = [codes = codes_, zeros = zeros_, scales = scales_, order, width, group, unit,
                       size = format.block_columns](std::uint8_t* bytes, Index row, Index block) {
      const Index start = block * size;
      for (Index first = start; first < start + size; first += unit, bytes += 5) {
        const Index index = std::min(first, width - 1) / group;
        const float scale = element(scales, row, index);
        std::memcpy(bytes, &scale, 4);
        bytes[4] = static_cast<std::uint8_t>(zeros.words ? zeros[row][index] : 8);
      }
      const Nibbles::Row stored = codes[row];
      const auto* inputs = reinterpret_cast<const Index*>(order.address());
      for (Index first = start; first < start + size; first += run_columns, bytes += 16) {
        pack_nibbles(bytes, [&](Index i) {
          const Index column = std::min(first + i, width - 1);
          return stored[inputs ? inputs[column] : column];
        });
      }
    };
    const std::string name = layer_ + ".weight";
    if (tensors_.contains(name)) fail("it has a weight beside its packed one");
    weights.add(name, rearranging(format, shape_, codes_.words, fill), stored_);
    if (order) weights.input_orders[name] = order;
  }

 private:
  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    fail_in(file_, "layer ", layer_, ": ", parts...);
  }

  static void require_4_bits(const Config& config, const char* key) {
    if (config.size(key) != 4)
      config.refuse(key, "of packed integers, tpkit reads only those of 4 bits");
  }

  static float element(const Tensor& matrix, Index row, Index column) {
    const std::byte* place =
        matrix.address() +
        (row * matrix.stride(0) + column * matrix.stride(1)) * size_of(matrix.dtype());
    if (matrix.dtype() == DType::f32) return load<float>(place);
    return matrix.dtype() == DType::f16 ? float{load<Float16>(place)}
                                        : float{load<BFloat16>(place)};
  }

  /// Removes a tensor of the layer from the checkpoint. Absent if there is none.
  Tensor take(const char* suffix) {
    const auto node = tensors_.extract(concat(layer_, '.', suffix));
    return node ? node.mapped() : Tensor{};
  }

  Tensor matrix(const char* suffix) {
    Tensor tensor = take(suffix);
    if (!tensor) fail("its ", suffix, " is missing");
    if (tensor.dims() != 2 || tensor.empty())
      fail("its ", suffix, " has shape ", tensor.shape(), ", expected a matrix");
    return tensor;
  }

  Tensor words(const char* suffix) {
    Tensor tensor = matrix(suffix);
    if (tensor.dtype() != DType::i32)
      fail("its ", suffix, " is ", tensor.dtype(), ", expected i32");
    if (!stored_) stored_ = tensor;
    return tensor;
  }

  /// With activation ordering, any input may be in any group. The columns are then sorted by group.
  /// Absent if they are in order already.
  Tensor input_order(Index group) const {
    if (!groups_) return {};
    if (groups_.shape() != Shape{shape_[1]} || !is_integer(groups_.dtype()))
      fail("its g_idx is ", groups_.dtype(), ' ', groups_.shape(),
           ", expected an integer for each of ", shape_[1], " inputs");
    const std::vector<Index> groups = to_values<Index>(groups_);
    if (std::ranges::count(groups, -1) == shape_[1]) return {};  // compressed-tensors' for none.
    std::vector<Index> order(groups.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](Index input) { return std::pair(at(groups, input), input); });
    for (Index column = 0; column < shape_[1]; ++column) {
      if (at(groups, at(order, column)) != column / group)
        fail("its g_idx does not put ", group, " inputs in each group");
    }
    return std::ranges::is_sorted(order) ? Tensor{} : from_values(order);
  }

  TensorMap& tensors_;
  std::string layer_;
  const std::string& file_;
  Tensor stored_;  // The codes, as the file has them.
  Shape shape_;
  Nibbles codes_;
  Nibbles zeros_;  // If absent, all are 8.
  Tensor scales_;  // [outputs, groups]
  Tensor groups_;  // The group of each input, or absent.
  Index group_ = -1;
};

TPKIT_INLINE void find_int4_weights(PackedWeights& weights, const Config& settings, bool as_stored,
                                    const std::string& file) {
  const std::string method = settings.text("quant_method").value_or("");
  const bool compressed =
      method == "compressed-tensors" || method == "compressed_tensors" || method == "sparseml";
  if (!compressed && method != "awq" && method != "gptq") return;
  std::vector<std::string> layers;
  for (const auto& [name, tensor] : weights.tensors) {
    if (compressed ? name.ends_with(".weight_packed") && tensor.dtype() == DType::i32
                   : name.ends_with(".qweight"))
      layers.push_back(name.substr(0, name.rfind('.')));
  }
  for (const std::string& layer : layers) {
    Int4Reader reader(weights.tensors, layer, file);
    if (compressed) {
      reader.read_compressed_tensors(settings, as_stored);
    } else {
      reader.read_awq_or_gptq(settings);
    }
    reader.add_to(weights);
  }
}

#endif

}  // namespace tpkit::detail
