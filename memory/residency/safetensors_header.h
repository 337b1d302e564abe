#ifndef FERRY_MEMORY_RESIDENCY_SAFETENSORS_HEADER_H_
#define FERRY_MEMORY_RESIDENCY_SAFETENSORS_HEADER_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {

// What a safetensors file says about itself. Parsing reads no file.
struct SafetensorsHeader {
  // The format's own limit on the JSON text.
  static constexpr size_t kMaxJsonBytes = 100'000'000;

  struct Entry {
    std::string name;
    // As the file spells it: "BF16".
    std::string dtype;
    Layout layout;  // As Checkpoint describes it.
    uint64_t file_offset = 0;
  };

  // The size of the length field and the JSON, from the file's first 8 bytes.
  static absl::StatusOr<size_t> Size(absl::string_view start,
                                     uint64_t file_size);

  // `start` holds at least the first Size() bytes of the file. Damage of any
  // kind is kDataLoss.
  static absl::StatusOr<SafetensorsHeader> Parse(absl::string_view start,
                                                 uint64_t file_size);

  std::vector<Entry> entries;  // By position in the file.
  std::map<std::string, std::string> metadata;
};

// The file for each tensor, from the text of a "*.safetensors.index.json".
absl::StatusOr<std::map<std::string, std::string>> ParseSafetensorsIndex(
    absl::string_view json);

// The file that a transformers "config.json" names for its weights, or nothing.
absl::StatusOr<std::string> WeightsNamedByConfig(absl::string_view json);

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_RESIDENCY_SAFETENSORS_HEADER_H_
