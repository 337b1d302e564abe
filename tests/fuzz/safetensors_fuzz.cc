// The first byte of an input says what the rest is: an index, a whole file, or
// a header's JSON, which is given the right length field and kDataSize bytes.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/residency/safetensors_header.h"
#include "ferry/tests/fuzz/target.h"

namespace ferry::fuzz {
namespace {

using internal::ParseSafetensorsIndex;
using internal::SafetensorsHeader;

enum Form : char { kIndex, kFile, kJson, kForms };

constexpr uint64_t kDataSize = 32;

std::string WithLength(absl::string_view json) {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) +
         std::string(json);
}

Verdict TryHeader(absl::string_view start, uint64_t file_size) {
  const auto header = SafetensorsHeader::Parse(start, file_size);
  if (!header.ok()) return Refused(header.status());
  uint64_t end = SafetensorsHeader::Size(start, file_size).value();
  for (const SafetensorsHeader::Entry& entry : header->entries) {
    FERRY_PROMISE(entry.file_offset == end);
    FERRY_PROMISE(entry.layout.span_bytes() == entry.layout.nbytes());
    FERRY_PROMISE(entry.layout.nbytes() <= file_size - end);
    end += entry.layout.nbytes();
  }
  FERRY_PROMISE(end == file_size);
  return true;
}

Verdict TryIndex(absl::string_view json) {
  const auto files = ParseSafetensorsIndex(json);
  if (!files.ok()) return Refused(files.status());
  for (const auto& [tensor, file] : *files) {
    const std::filesystem::path path = std::filesystem::path("/model") / file;
    FERRY_PROMISE(path.lexically_normal().string().starts_with("/model/"));
  }
  return true;
}

}  // namespace

std::vector<std::string> ValidInputs() {
  const std::string json = R"({"__metadata__": {"format": "pt"},
    "b": {"dtype": "F32", "shape": [], "data_offsets": [24, 28], "x": [null]},
    "a.w": {"dtype": "BF16", "shape": [3, 4], "data_offsets": [0, 24]},
    "none": {"dtype": "I64", "shape": [0, 7], "data_offsets": [28, 28]},
    "\u00e9": {"dtype": "F4", "shape": [2, 4], "data_offsets": [28, 32]}}  )";
  const std::string index = R"({"metadata": {"total_size": 32},
    "weight_map": {"a.w": "model-1.safetensors", "b": "./x/2.safetensors"}})";
  return {char{kJson} + json,
          char{kFile} + WithLength(json) + std::string(kDataSize, 0),
          char{kFile} + WithLength("{}"), char{kIndex} + index};
}

Verdict Try(absl::string_view input) {
  if (input.empty()) return false;
  const absl::string_view rest = input.substr(1);
  switch (static_cast<uint8_t>(input[0]) % kForms) {
    case kIndex:
      return TryIndex(rest);
    case kFile:
      return TryHeader(rest, rest.size());
    default:
      const std::string start = WithLength(rest);
      return TryHeader(start, start.size() + kDataSize);
  }
}

}  // namespace ferry::fuzz
