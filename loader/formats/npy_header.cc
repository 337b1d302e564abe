#include "ferry/loader/formats/npy_header.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {
namespace {

// NumPy's own limits.
constexpr size_t kMaxHeaderSize = 10000;
constexpr size_t kMaxRank = 64;

// Takes the pieces of a Python literal off the front of a text.
class Scanner {
 public:
  explicit Scanner(absl::string_view text) : rest_(text) {}

  bool Take(absl::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  std::optional<absl::string_view> TakeString() {
    for (const absl::string_view quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const size_t end = rest_.find(quote);
      if (end == absl::string_view::npos) break;
      const absl::string_view value = rest_.substr(0, end);
      rest_.remove_prefix(end + 1);
      return value;
    }
    return std::nullopt;
  }

  std::optional<std::vector<uint64_t>> TakeShape() {
    if (!Take("(")) return std::nullopt;
    std::vector<uint64_t> shape;
    while (!Take(")")) {
      const absl::string_view digits =
          rest_.substr(0, rest_.find_first_not_of("0123456789"));
      if (shape.size() == kMaxRank ||
          !absl::SimpleAtoi(digits, &shape.emplace_back())) {
        return std::nullopt;
      }
      rest_.remove_prefix(digits.size());
      Take("L");  // Python 2 wrote this.
      Take(",");
    }
    return shape;
  }

 private:
  absl::string_view rest_;
};

struct Description {
  std::optional<absl::string_view> descr;
  std::optional<std::vector<uint64_t>> shape;
  bool fortran_order = false;
};

absl::StatusOr<Description> ParseDictionary(absl::string_view text) {
  Scanner scanner(text);
  Description result;
  bool valid = scanner.Take("{");
  while (valid && !scanner.Take("}")) {
    const std::optional<absl::string_view> key = scanner.TakeString();
    valid = key && scanner.Take(":");
    if (!valid) break;
    if (*key == "descr") {
      if (scanner.Take("[")) {
        return absl::InvalidArgumentError(
            "it holds a structured array; save the tokens' column alone");
      }
      result.descr = scanner.TakeString();
      valid = result.descr.has_value();
    } else if (*key == "shape") {
      result.shape = scanner.TakeShape();
      valid = result.shape.has_value();
    } else {
      result.fortran_order = scanner.Take("True");
      valid = *key == "fortran_order" &&
              (result.fortran_order || scanner.Take("False"));
    }
    scanner.Take(",");
  }
  if (!valid || !result.descr || !result.shape) {
    return absl::DataLossError(absl::StrCat(
        "its NumPy header is damaged: ",
        absl::CHexEscape(absl::StripAsciiWhitespace(text).substr(0, 100))));
  }
  return result;
}

absl::Status ParseDescr(absl::string_view descr, TokenShard& shard) {
  constexpr std::array<std::pair<absl::string_view, DType>, 8> kTypes = {{
      {"u1", DType::kUInt8},
      {"i1", DType::kInt8},
      {"u2", DType::kUInt16},
      {"i2", DType::kInt16},
      {"u4", DType::kUInt32},
      {"i4", DType::kInt32},
      {"u8", DType::kUInt64},
      {"i8", DType::kInt64},
  }};
  absl::string_view code = descr;
  if (!code.empty() && absl::StrContains("<>|=", code.front())) {
    shard.big_endian = code.front() == '>';
    code.remove_prefix(1);
  }
  for (const auto& [name, dtype] : kTypes) {
    if (code == name) {
      shard.dtype = dtype;
      return absl::OkStatus();
    }
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "its dtype is '", absl::CHexEscape(descr.substr(0, 20)),
      "', but tokens are integers; save array.astype(numpy.uint32)"));
}

}  // namespace

absl::StatusOr<TokenShard> ParseNpyHeader(absl::string_view head) {
  absl::Status truncated =
      absl::DataLossError("it is truncated inside its NumPy header");
  if (head.size() < 12) return truncated;
  const int version = LoadAt<uint8_t>(head, kNpyMagic.size());
  if (version < 1 || version > 3) {
    return absl::InvalidArgumentError(absl::StrCat(
        "its NumPy format version is ", version, "; 1, 2 and 3 are known"));
  }
  const size_t start = version == 1 ? 10 : 12;
  const size_t size =
      version == 1 ? LoadAt<uint16_t>(head, 8) : LoadAt<uint32_t>(head, 8);
  if (size > kMaxHeaderSize) {
    return absl::DataLossError(absl::StrCat("its NumPy header claims ", size,
                                            " bytes; the limit is ",
                                            kMaxHeaderSize));
  }
  if (start + size > head.size()) return truncated;

  FERRY_ASSIGN_OR_RETURN(const Description description,
                         ParseDictionary(head.substr(start, size)));
  TokenShard shard = {.format = TokenFormat::kNpy, .data_offset = start + size};
  FERRY_RETURN_IF_ERROR(ParseDescr(*description.descr, shard));
  const std::vector<uint64_t>& shape = *description.shape;
  if (shape.empty() || shape.size() > 2) {
    return absl::InvalidArgumentError(
        absl::StrCat("its shape is (", absl::StrJoin(shape, ", "),
                     "), but tokens have one dimension, or two for rows; save "
                     "array.reshape(-1)"));
  }
  const uint64_t rows = shape.size() == 2 ? shape.front() : 1;
  if (description.fortran_order && rows > 1 && shape.back() > 1) {
    return absl::InvalidArgumentError(
        "its rows are stored in Fortran order; save "
        "numpy.ascontiguousarray(array)");
  }
  if (__builtin_mul_overflow(rows, shape.back(), &shard.tokens)) {
    return absl::DataLossError(
        absl::StrCat("its NumPy header is damaged: the shape is (",
                     absl::StrJoin(shape, ", "), ")"));
  }
  return shard;
}

}  // namespace ferry::internal
