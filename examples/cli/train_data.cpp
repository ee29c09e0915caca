#include "tpkit/io/checksums.hpp"

#include "terminal.hpp"
#include "train_data.hpp"

namespace cli {

using namespace tpkit;

DataFile read_data_file(const std::string& path, const CheckExamples& check,
                        std::ostream& warnings) try {
  TensorMap tensors = read_safetensors(path).tensors;
  const Examples examples = Examples::from(tensors);
  check(examples);

  Safetensors used;
  for (const char* name :
       {"input_ids", "attention_mask", "position_ids", "sequence_ids", "labels"}) {
    used.tensors.insert(tensors.extract(name));
  }
  for (const auto& [name, tensor] : tensors) {
    warnings << text("warning: ignoring the unknown input ", escaped(name), " in ", escaped(path),
                     '\n');
  }
  if (examples.counted_labels() == 0)
    warnings << text("warning: no label counts in ", escaped(path), ", so its loss is always 0\n");
  const Index checksum = detail::checksum_of(from_values(detail::checksums_of(used)));
  return {examples, text(examples.rows(), " rows with checksum ", std::hex, checksum)};
} catch (const InvalidArgument& error) {
  throw FileError(text(escaped(path), ": ", error.what()));
}

}  // namespace cli
