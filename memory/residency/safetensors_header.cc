#include "ferry/memory/residency/safetensors_header.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"
#include "nlohmann/json.hpp"

namespace ferry::internal {
namespace {

using Json = nlohmann::json;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr size_t kMaxQuoted = 200;

struct FileDType {
  absl::string_view name;
  DType dtype;
  size_t packed_bits = 0;  // Of an element that is smaller than a byte.
};

constexpr auto kDTypes = std::to_array<FileDType>({
    {"BOOL", DType::kBool},
    {"U8", DType::kUInt8},
    {"I8", DType::kInt8},
    {"U16", DType::kUInt16},
    {"I16", DType::kInt16},
    {"U32", DType::kUInt32},
    {"I32", DType::kInt32},
    {"U64", DType::kUInt64},
    {"I64", DType::kInt64},
    {"F8_E4M3", DType::kFloat8E4M3},
    {"F8_E5M2", DType::kFloat8E5M2},
    {"F16", DType::kFloat16},
    {"BF16", DType::kBFloat16},
    {"F32", DType::kFloat32},
    {"F64", DType::kFloat64},
    {"C64", DType::kComplex64},
    {"F8_E8M0", DType::kBytes},
    {"F8_E4M3FNUZ", DType::kBytes},
    {"F8_E5M2FNUZ", DType::kBytes},
    {"F4", DType::kBytes, 4},
    {"F6_E2M3", DType::kBytes, 6},
    {"F6_E3M2", DType::kBytes, 6},
});

std::string Quoted(absl::string_view text) { return Quote(text, kMaxQuoted); }

absl::Status Damaged(absl::string_view problem) {
  return absl::DataLossError(absl::StrCat(
      problem, "; the file is damaged, so download or save it again"));
}

// A tensor as the header describes it, before any check of its values.
struct RawEntry {
  std::string name;
  std::optional<std::string> dtype;
  std::optional<std::vector<uint64_t>> shape;
  std::optional<std::vector<uint64_t>> offsets;
};

// Collects the header from the JSON parser's events. Unlike a document, this
// sees duplicate keys, and takes no memory for what it ignores.
class Collector final : public Json::json_sax_t {
 public:
  bool null() override { return (depth_ == 1 && in_metadata_) || Unexpected(); }
  bool boolean(bool) override { return Unexpected(); }
  bool number_integer(int64_t) override { return Unexpected(); }
  bool number_float(double, const std::string&) override {
    return Unexpected();
  }
  bool binary(Json::binary_t&) override { return Unexpected(); }

  bool number_unsigned(uint64_t value) override {
    if (depth_ != 3 || list_ == nullptr) return Unexpected();
    if (list_->size() == Layout::kMaxRank) {
      return Fail(absl::StrCat(Where(), " has more than ", Layout::kMaxRank,
                               " numbers"));
    }
    list_->push_back(value);
    return true;
  }

  bool string(std::string& value) override {
    if (depth_ == 2 && in_metadata_) {
      metadata[field_] = std::move(value);
    } else if (depth_ == 2 && field_ == "dtype") {
      entries.back().dtype = std::move(value);
    } else {
      return Unexpected();
    }
    return true;
  }

  bool start_object(size_t) override {
    if (depth_ > 1 && !Unexpected()) return false;
    ++depth_;
    return true;
  }

  bool start_array(size_t) override {
    if (depth_ == 2 && !in_metadata_ && field_ == "shape") {
      list_ = &entries.back().shape.emplace();
    } else if (depth_ == 2 && !in_metadata_ && field_ == "data_offsets") {
      list_ = &entries.back().offsets.emplace();
    } else if (!Unexpected()) {
      return false;
    }
    ++depth_;
    return true;
  }

  bool end_object() override { return end_array(); }
  bool end_array() override {
    --depth_;
    list_ = nullptr;
    return true;
  }

  bool key(std::string& text) override {
    if (depth_ == 1) {
      if (!names_.insert(text).second) {
        return Fail(absl::StrCat(Quoted(text), " appears twice"));
      }
      in_metadata_ = text == "__metadata__";
      if (!in_metadata_) entries.push_back({.name = text});
      fields_.clear();
    } else if (depth_ == 2) {
      field_ = text;
      if (!fields_.insert(text).second) {
        return Fail(absl::StrCat(Where(), " appears twice"));
      }
    }
    return true;
  }

  bool parse_error(size_t position, const std::string&,
                   const Json::exception&) override {
    return Fail(
        absl::StrCat("the header is not valid JSON at its byte ", position));
  }

  std::vector<RawEntry> entries;
  std::map<std::string, std::string> metadata;
  std::string problem;

 private:
  std::string Where() const {
    if (depth_ == 0) return "the header";
    const std::string owner =
        in_metadata_ ? "__metadata__" : "tensor " + Quoted(entries.back().name);
    return depth_ == 1 ? owner : absl::StrCat(Quoted(field_), " of ", owner);
  }

  bool Fail(std::string text) {
    problem = std::move(text);
    return false;
  }

  // Fails, unless the value is part of a field that this reader does not know.
  bool Unexpected() {
    if (depth_ < 2) return Fail(Where() + " is not a JSON object");
    if (in_metadata_ || field_ == "dtype") {
      return Fail(Where() + " is not a string");
    }
    if (field_ == "shape" || field_ == "data_offsets") {
      return Fail(Where() + " is not a list of whole numbers from 0 up");
    }
    return true;
  }

  size_t depth_ = 0;
  bool in_metadata_ = false;
  std::string field_;
  std::vector<uint64_t>* list_ = nullptr;
  std::set<std::string> names_;
  std::set<std::string> fields_;
};

absl::StatusOr<Layout> LayoutOf(const std::string& what, const FileDType& type,
                                const std::vector<uint64_t>& extents) {
  Dims shape;
  for (const uint64_t extent : extents) {
    if (extent > kMaxBytes) {
      return Damaged(absl::StrCat(what, " has an extent of ", extent));
    }
    shape.push_back(static_cast<int64_t>(extent));
  }
  absl::StatusOr<Layout> layout = Layout::Contiguous(type.dtype, shape);
  if (!layout.ok()) {
    return Damaged(absl::StrCat(what, ": ", layout.status().message()));
  }
  if (type.packed_bits == 0) return layout;
  const size_t bits = layout->numel() * type.packed_bits;
  if (bits % 8 != 0) return Damaged(what + " does not end on a byte");
  // A rank of 0 has been refused: one element is less than a byte.
  const size_t row_bits = shape.back() * type.packed_bits;
  if (row_bits % 8 == 0) {
    shape.back() = static_cast<int64_t>(row_bits / 8);
  } else {
    shape = {static_cast<int64_t>(bits / 8)};
  }
  return Layout::Contiguous(DType::kBytes, shape);
}

absl::StatusOr<SafetensorsHeader::Entry> Check(RawEntry raw, size_t data_start,
                                               uint64_t data_size) {
  const std::string what = "tensor " + Quoted(raw.name);
  if (!raw.dtype || !raw.shape || !raw.offsets || raw.offsets->size() != 2) {
    return Damaged(what + " lacks a dtype, a shape or two data_offsets");
  }
  const auto* type = std::ranges::find(kDTypes, absl::string_view(*raw.dtype),
                                       &FileDType::name);
  if (type == kDTypes.end()) {
    return absl::DataLossError(
        absl::StrCat(what, " has the unknown dtype ", Quoted(*raw.dtype),
                     "; the file is damaged, or its format newer than Ferry"));
  }
  FERRY_ASSIGN_OR_RETURN(Layout layout, LayoutOf(what, *type, *raw.shape));
  const uint64_t begin = (*raw.offsets)[0];
  const uint64_t end = (*raw.offsets)[1];
  if (end < begin || end - begin != layout.nbytes()) {
    return Damaged(absl::StrCat(
        what, " is ", layout.ToString(), " and takes ", layout.nbytes(),
        " bytes, but its data_offsets are ", begin, " and ", end));
  }
  if (end > data_size) {
    return Damaged(absl::StrCat(
        "the file is cut short: ", what, " ends at byte ", end,
        " of the data, but only ", data_size, " bytes follow the header"));
  }
  return SafetensorsHeader::Entry{.name = std::move(raw.name),
                                  .dtype = *std::move(raw.dtype),
                                  .layout = std::move(layout),
                                  .file_offset = data_start + begin};
}

// What a file that is often mistaken for safetensors is, or nothing.
absl::string_view OtherFormat(absl::string_view start) {
  if (absl::StartsWith(start, "version ")) {
    return "a Git LFS pointer; run `git lfs pull`";
  }
  if (absl::StartsWith(start, "PK\x03\x04")) {
    return "a zip archive, as torch.save writes; convert it";
  }
  return {};
}

bool StaysInFolder(const std::string* file) {
  return file != nullptr && !file->empty() && file->front() != '/' &&
         !absl::StrContains(*file, '\0') &&
         !absl::StrContains("/" + *file + "/", "/../");
}

}  // namespace

absl::StatusOr<size_t> SafetensorsHeader::Size(absl::string_view start,
                                               uint64_t file_size) {
  if (start.size() < kLengthBytes || file_size < kLengthBytes) {
    return Damaged("the file is shorter than the 8 bytes that start a header");
  }
  uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length <= kMaxJsonBytes && length <= file_size - kLengthBytes) {
    return kLengthBytes + length;
  }
  if (const absl::string_view other = OtherFormat(start); !other.empty()) {
    return absl::DataLossError(
        absl::StrCat("this is not a safetensors file but ", other));
  }
  return Damaged(absl::StrCat("the header claims ", length,
                              " bytes, but the file has ", file_size,
                              " and the format allows ", kMaxJsonBytes));
}

absl::StatusOr<SafetensorsHeader> SafetensorsHeader::Parse(
    absl::string_view start, uint64_t file_size) {
  FERRY_ASSIGN_OR_RETURN(const size_t size, Size(start, file_size));
  if (start.size() < size) return Damaged("the header is cut short");
  const absl::string_view json = start.substr(0, size).substr(kLengthBytes);
  // The parser would take a zero byte for the end of the text.
  if (absl::StrContains(json, '\0')) {
    return Damaged("the header holds a zero byte");
  }
  Collector collector;
  if (!Json::sax_parse(json.begin(), json.end(), &collector)) {
    return Damaged(collector.problem);
  }

  SafetensorsHeader header;
  header.metadata = std::move(collector.metadata);
  for (RawEntry& raw : collector.entries) {
    FERRY_ASSIGN_OR_RETURN(header.entries.emplace_back(),
                           Check(std::move(raw), size, file_size - size));
  }
  std::ranges::stable_sort(header.entries, {}, [](const Entry& entry) {
    return std::pair(entry.file_offset, entry.layout.nbytes());
  });
  uint64_t end = size;
  for (const Entry& entry : header.entries) {
    if (entry.file_offset != end) {
      return Damaged(absl::StrCat("tensor ", Quoted(entry.name),
                                  entry.file_offset < end
                                      ? " overlaps the one before it"
                                      : " has a hole before it"));
    }
    end += entry.layout.nbytes();
  }
  if (end != file_size) {
    return Damaged(
        absl::StrCat(file_size - end, " bytes follow the last tensor"));
  }
  return header;
}

absl::StatusOr<std::map<std::string, std::string>> ParseSafetensorsIndex(
    absl::string_view json) {
  if (json.size() > SafetensorsHeader::kMaxJsonBytes) {
    return Damaged(absl::StrCat("the index is longer than ",
                                SafetensorsHeader::kMaxJsonBytes, " bytes"));
  }
  const Json index = Json::parse(json.begin(), json.end(), nullptr,
                                 /*allow_exceptions=*/false);
  if (index.is_discarded()) return Damaged("the index is not valid JSON");
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object()) {
    return absl::DataLossError(
        "this is not the index of a sharded checkpoint: it has no "
        "\"weight_map\"; name the *.safetensors.index.json file");
  }
  std::map<std::string, std::string> files;
  for (auto it = map->begin(); it != map->end(); ++it) {
    const auto* file = it->get_ptr<const std::string*>();
    if (!StaysInFolder(file)) {
      return Damaged(
          absl::StrCat("the index does not name a file in its own "
                       "folder for tensor ",
                       Quoted(it.key())));
    }
    files[it.key()] = *file;
  }
  return files;
}

absl::StatusOr<std::string> WeightsNamedByConfig(absl::string_view json) {
  constexpr const char* kKey = "transformers_weights";
  // Python writes NaN and Infinity, so other configs need not even be JSON.
  if (!absl::StrContains(json, kKey)) return "";
  const Json config = Json::parse(json.begin(), json.end(), nullptr,
                                  /*allow_exceptions=*/false);
  const auto named = config.find(kKey);
  if (!config.is_discarded()) {
    if (named == config.end() || named->is_null()) return "";
    const auto* file = named->get_ptr<const std::string*>();
    if (StaysInFolder(file)) return *file;
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "its ", kKey,
      " cannot be read as a file in the same folder; name the file to load"));
}

}  // namespace ferry::internal
