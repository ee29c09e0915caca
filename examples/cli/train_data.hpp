#pragma once

#include <functional>
#include <ostream>
#include <string>

#include "tpkit/decoder/examples.hpp"

namespace cli {

/// Throws tpkit::InvalidArgument unless the examples fit the model.
using CheckExamples = std::function<void(const tpkit::Examples&)>;

/// The file of --input or of --validation.
struct DataFile {
  tpkit::Examples examples;
  std::string checksum;  ///< Tells these examples from others, whatever the file is called.
};

/// Throws a tpkit::FileError.
DataFile read_data_file(const std::string& path, const CheckExamples& check,
                        std::ostream& warnings);

}  // namespace cli
