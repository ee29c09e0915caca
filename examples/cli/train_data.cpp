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

  TensorMap used;
  for (const char* name :
       {"input_ids", "attention_mask", "position_ids", "sequence_ids", "labels"}) {
    used.insert(tensors.extract(name));
  }
  if (examples.counted_labels() == 0)
    warnings << text("warning: no label counts in ", escaped(path), ", so its loss is always 0\n");
  return {examples, text(examples.rows(), " rows with checksum ", std::hex, checksum(used))};
} catch (const InvalidArgument& error) {
  throw FileError(text(escaped(path), ": ", error.what()));
}

}  // namespace cli
