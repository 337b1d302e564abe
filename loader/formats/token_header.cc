#include "ferry/loader/formats/token_header.h"

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/formats/content_guess.h"
#include "ferry/loader/formats/megatron_index.h"
#include "ferry/loader/formats/npy_header.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {
namespace {

constexpr size_t kHeadSize = 16 * kKiB;

constexpr size_t kLlmcHeaderSize = 1024;
constexpr uint32_t kLlmcGpt2Magic = 20240520;
constexpr uint32_t kLlmcLlama3Magic = 20240801;

std::optional<TokenFormat> FormatByMagic(absl::string_view head) {
  if (absl::StartsWith(head, kNpyMagic)) return TokenFormat::kNpy;
  if (absl::StartsWith(head, kMegatronMagic)) return TokenFormat::kMegatron;
  if (head.size() >= 4 && (LoadAt<uint32_t>(head, 0) == kLlmcGpt2Magic ||
                           LoadAt<uint32_t>(head, 0) == kLlmcLlama3Magic)) {
    return TokenFormat::kLlmc;
  }
  return std::nullopt;
}

absl::Status HasOtherHeader(TokenFormat named, TokenFormat found) {
  return absl::InvalidArgumentError(absl::StrCat(
      "it was named as ", TokenFormatName(named), ", but has the header of ",
      TokenFormatName(found), "; name that format, or none"));
}

absl::StatusOr<TokenFormat> ChooseFormat(absl::string_view head,
                                         TokenFormat named) {
  if (head.size() < kKiB &&
      absl::StartsWith(head, "version https://git-lfs.github.com/spec/")) {
    return absl::InvalidArgumentError(
        "it is a Git LFS pointer; run git lfs pull");
  }
  if (named == TokenFormat::kText || IsRaw(named)) return named;
  if (const std::optional<TokenFormat> found = FormatByMagic(head)) {
    if (named == TokenFormat::kAuto || named == *found) return *found;
    return HasOtherHeader(named, *found);
  }
  const bool is_text = LooksLikeText(head);
  if (const std::string guess = GuessOtherContent(head, TokenFormat::kAuto, 0);
      !is_text && !guess.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(guess, ". If it holds raw tokens, name their format"));
  }
  if (named != TokenFormat::kAuto) {
    return absl::InvalidArgumentError(absl::StrCat(
        "it was named as ", TokenFormatName(named),
        ", but does not start with that format's magic number; tokens with no "
        "header are raw16 or raw32"));
  }
  if (absl::StartsWith(head, "\xff\xfe") ||
      absl::StartsWith(head, "\xfe\xff")) {
    return absl::InvalidArgumentError(
        "it looks like UTF-16 text; save it as UTF-8, or name its format: "
        "text, raw16 or raw32");
  }
  if (is_text) return TokenFormat::kText;
  return UndetectableFormat();
}

absl::StatusOr<TokenShard> ParseLlmcHeader(absl::string_view head) {
  if (head.size() < kLlmcHeaderSize) {
    return absl::DataLossError(
        absl::StrCat("it is truncated: it has ", head.size(),
                     " bytes, and an llmc header takes ", kLlmcHeaderSize));
  }
  const auto magic = LoadAt<uint32_t>(head, 0);
  const bool gpt2 = magic == kLlmcGpt2Magic;
  const int32_t known = gpt2 ? 1 : 7;
  if (const auto version = LoadAt<int32_t>(head, 4); version != known) {
    return absl::InvalidArgumentError(
        absl::StrCat("its llmc version is ", version, ", but magic number ",
                     magic, " goes with version ", known));
  }
  return TokenShard{.format = TokenFormat::kLlmc,
                    .dtype = gpt2 ? DType::kUInt16 : DType::kUInt32,
                    .data_offset = kLlmcHeaderSize,
                    .tokens = LoadAt<uint32_t>(head, 8)};
}

absl::StatusOr<TokenShard> DescribeHeaderless(TokenFormat format, DType dtype,
                                              uint64_t size) {
  if (size % SizeOf(dtype) != 0) {
    return absl::DataLossError(absl::StrCat(
        "it is truncated or not ", TokenFormatName(format), ": its ", size,
        " bytes are no multiple of ", SizeOf(dtype)));
  }
  return TokenShard{
      .format = format, .dtype = dtype, .tokens = size / SizeOf(dtype)};
}

absl::StatusOr<TokenShard> Describe(const ByteSource& file,
                                    absl::string_view head,
                                    TokenFormat format) {
  switch (format) {
    case TokenFormat::kLlmc:
      return ParseLlmcHeader(head);
    case TokenFormat::kNpy:
      return ParseNpyHeader(head);
    case TokenFormat::kMegatron:
      return ParseMegatronIndex(file);
    case TokenFormat::kRaw16:
      return DescribeHeaderless(format, DType::kUInt16, file.size());
    case TokenFormat::kRaw32:
      return DescribeHeaderless(format, DType::kUInt32, file.size());
    default:
      return DescribeHeaderless(format, DType::kUInt8, file.size());
  }
}

absl::StatusOr<TokenShard> DescribeChecked(const ByteSource& file,
                                           absl::string_view head,
                                           TokenFormat format) {
  FERRY_ASSIGN_OR_RETURN(TokenShard shard, Describe(file, head, format));
  if (format != TokenFormat::kMegatron) {
    FERRY_RETURN_IF_ERROR(CheckShardSize(shard, file.size()));
  }
  return shard;
}

}  // namespace

std::string DoubtAboutFormat(const ByteSource& file, TokenFormat format,
                             uint32_t vocab_size) {
  if (!IsRaw(format)) return "";
  const absl::StatusOr<std::string> head = file.Head(kHeadSize);
  if (!head.ok()) return "";  // Reading the tokens reports it.
  if (const std::optional<TokenFormat> found = FormatByMagic(*head)) {
    return absl::StrCat("it starts like a damaged file of the format ",
                        TokenFormatName(*found),
                        "; name that format to see what is wrong");
  }
  return GuessOtherContent(*head, format, vocab_size);
}

absl::Status UndetectableFormat() {
  return absl::InvalidArgumentError(
      "it has no llmc, npy or megatron header. Raw tokens have none, so their "
      "format cannot be detected: name it with --format or the format option, "
      "as raw16 (nanoGPT), raw32, or text for one token a byte");
}

absl::Status CheckShardSize(const TokenShard& shard, uint64_t size) {
  const std::optional<size_t> data =
      CheckedMul(shard.tokens, SizeOf(shard.dtype));
  if (!data || shard.data_offset + *data != size) {
    const bool shorter = !data || shard.data_offset + *data > size;
    return absl::DataLossError(absl::StrCat(
        shorter ? "it is truncated: " : "it is too long: ",
        shard.format == TokenFormat::kMegatron ? "its index" : "its header",
        " counts ", shard.tokens, " ", DTypeName(shard.dtype), " tokens",
        data ? absl::StrCat(", which take ", shard.data_offset + *data) : "",
        data ? " bytes" : "", ", but it has ", size, " bytes"));
  }
  if (shard.tokens == 0) {
    return absl::InvalidArgumentError("it is empty: it holds no tokens");
  }
  return absl::OkStatus();
}

absl::StatusOr<TokenShard> ParseTokenHeader(const ByteSource& file,
                                            TokenFormat format) {
  if (file.size() == 0) return absl::InvalidArgumentError("it is empty");
  FERRY_ASSIGN_OR_RETURN(const std::string head, file.Head(kHeadSize));
  FERRY_ASSIGN_OR_RETURN(format, ChooseFormat(head, format));
  // Tokens can spell a magic number by chance, but not a whole header that
  // agrees with the file's size.
  if (const std::optional<TokenFormat> found = FormatByMagic(head);
      found && IsRaw(format) && DescribeChecked(file, head, *found).ok()) {
    return HasOtherHeader(format, *found);
  }
  return DescribeChecked(file, head, format);
}

}  // namespace ferry::internal
