#pragma once

#include <cstring>
#include <limits>
#include <string>
#include <string_view>

#include "tpkit/comm/require_same.hpp"
#include "tpkit/io/checkpoint.hpp"

// What `require_same` compares when ranks load their files separately.

namespace tpkit {
namespace detail {

/// Enough to tell a fine-tuned weight from its base.
inline constexpr Index weight_sample_bytes = 1024;

/// Type, shape, and a checksum of the first, middle and last `sample` bytes.
inline std::string summary_of(const Tensor& tensor, Index sample) {
  const Tensor dense = host_contiguous(tensor);
  const std::string_view bytes(reinterpret_cast<const char*>(dense.address()),
                               to_size(dense.bytes()));
  Fingerprint checksum;
  if (const Index last = dense.bytes() - sample; last <= 0) {
    checksum.add(bytes);
  } else {
    for (const Index start : {Index{0}, last / 2, last})
      checksum.add(bytes.substr(to_size(start), to_size(sample)));
  }
  return concat(tensor.dtype(), ' ', tensor.shape(), " with checksum ", std::hex, checksum.value);
}

/// Whether two host tensors have the same type, shape and bytes. False if either is absent.
inline bool are_copies(const Tensor& a, const Tensor& b) {
  return a && b && !a.empty() && a.shape() == b.shape() && a.dtype() == b.dtype() &&
         a.is_contiguous() && b.is_contiguous() &&
         std::memcmp(a.address(), b.address(), to_size(a.bytes())) == 0;
}

/// One text that tells `adapter` from others.
inline std::string summary_of(const Adapter& adapter) {
  Fingerprint checksum;
  checksum.add(adapter.interleaved_qkv ? 1 : 0);
  for (const auto& [key, layer] : adapter.layers) {
    std::string text = key;
    for (const auto member : adapter_members) {
      // Snapshots store this summary, so keep omitting the base weight that PEFT saves with a LoRA.
      const bool left_out = member == &AdapterLayer::weight && layer.down;
      if (layer.*member && !left_out) text += summary_of(layer.*member, weight_sample_bytes);
    }
    checksum.add(text);
    checksum.add(std::bit_cast<std::uint32_t>(layer.scale));
    if (!layer.down) checksum.add(std::bit_cast<std::uint32_t>(adapter.strength));
  }
  return concat(adapter.layers.size(), " layers with checksum ", std::hex, checksum.value);
}

}  // namespace detail

/// For `require_same`: the type, shape and a checksum of each host tensor, such as a model's
/// inputs. Reads the tensors whole.
inline Facts facts_of(const TensorMap& tensors) {
  Facts facts;
  for (const auto& [name, tensor] : tensors)
    facts["tensor " + name] = detail::summary_of(tensor, std::numeric_limits<Index>::max());
  return facts;
}

/// For `require_same`: the checkpoint's settings and adapters, and its tensors' types, shapes and
/// checksums. Its path and sharding play no part. Only 3 KiB of each tensor are read: enough to
/// tell a fine-tuned model from its base, but not to find a damaged byte.
inline Facts facts_of(const Checkpoint& checkpoint) {
  Facts facts;
  for (const auto& [name, tensor] : checkpoint.tensors())
    facts["the checkpoint's tensor " + name] =
        detail::summary_of(tensor, detail::weight_sample_bytes);
  const auto add = [&](const std::string& place, const Config& config) {
    for (const auto& item : config.json().items())
      facts[place + item.key()] = detail::to_text(item.value());
  };
  add("the config's ", checkpoint.config());
  add("hf_quant_config.json's ", checkpoint.quantization().file);
  add("the header's quantisation setting ", checkpoint.quantization().header);
  add("the header's format of ", checkpoint.quantization().layers);
  for (Index i = 0; i < std::ssize(checkpoint.adapters()); ++i)
    facts[detail::concat("adapter ", i + 1)] =
        detail::concat(detail::summary_of(detail::at(checkpoint.adapters(), i)), " and dropout ",
                       detail::at(checkpoint.adapters(), i).dropout);
  const auto& [dialect, activations, hints, adapter_files] = checkpoint.options();
  for (const auto& [hint, value] : hints) facts["the " + hint] = value;
  if (dialect) facts["the dialect to assume"] = detail::concat(*dialect);
  if (activations != ActivationPrecision::as_stored)
    facts["the activations"] =
        detail::at(std::array{"as stored", "full", "quantized", "int8", "fast"},
                   static_cast<Index>(activations));
  return facts;
}

}  // namespace tpkit
