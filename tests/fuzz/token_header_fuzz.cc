// The first byte of an input names the format, and the rest is the file.

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/formats/shard_reader.h"
#include "ferry/loader/formats/token_header.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/dtype.h"
#include "ferry/tests/fuzz/target.h"
#include "ferry/tests/loader/token_files.h"

namespace ferry::fuzz {

std::vector<std::string> ValidInputs() {
  const testing::Tokens tokens = testing::CountingTokens(20);
  const auto as = [](TokenFormat format, const std::string& file) {
    return static_cast<char>(format) + file;
  };
  return {
      as(TokenFormat::kAuto, testing::LlmcBytes(tokens)),
      as(TokenFormat::kLlmc, testing::LlmcBytes(tokens, /*llama3=*/true)),
      as(TokenFormat::kAuto, testing::NpyBytes(tokens)),
      as(TokenFormat::kNpy, testing::NpyBytes(tokens, "<i8")),
      as(TokenFormat::kAuto,
         testing::NpyHeader("{'shape': (2L,), 'descr': '>u4'}", 2) +
             std::string(8, 0)),
      as(TokenFormat::kAuto, testing::MegatronIndex({3, 0, 5}, 8, 2)),
      as(TokenFormat::kRaw16,
         testing::RawBytes(testing::CountingTokens(200, 500), 2)),
      as(TokenFormat::kRaw32,
         testing::RawBytes(testing::CountingTokens(100), 4)),
      as(TokenFormat::kAuto, "Some text, caf\xc3\xa9.\r\n"),
  };
}

Verdict Try(absl::string_view input) {
  if (input.empty()) return false;
  constexpr int kFormats = static_cast<int>(TokenFormat::kText) + 1;
  const auto format =
      static_cast<TokenFormat>(static_cast<uint8_t>(input[0]) % kFormats);
  const absl::string_view bytes = input.substr(1);
  const auto file = internal::ByteSource::FromMemory(bytes);
  const absl::StatusOr<TokenShard> shard =
      internal::ParseTokenHeader(*file, format);
  if (!shard.ok()) return Refused(shard.status());
  FERRY_PROMISE(shard->format != TokenFormat::kAuto);
  FERRY_PROMISE(format == TokenFormat::kAuto || shard->format == format);
  // An index describes another file.
  if (shard->format == TokenFormat::kMegatron) return true;

  FERRY_PROMISE(shard->tokens > 0 && shard->tokens <= bytes.size());
  FERRY_PROMISE(shard->data_offset + shard->tokens * SizeOf(shard->dtype) ==
                bytes.size());
  FERRY_PROMISE(internal::FingerprintShard(*file, *shard).ok());
  constexpr int32_t kVocabulary = 50257;
  std::vector<int32_t> tokens(shard->tokens);
  internal::ShardReader reader(*shard, kVocabulary,
                               internal::ByteSource::FromMemory(bytes));
  const absl::Status status = reader.Read(0, absl::MakeSpan(tokens));
  if (!status.ok()) return Refused(status);
  for (const int32_t token : tokens) {
    FERRY_PROMISE(token >= 0 && token < kVocabulary);
  }
  return true;
}

}  // namespace ferry::fuzz
