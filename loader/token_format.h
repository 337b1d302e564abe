#ifndef FERRY_LOADER_TOKEN_FORMAT_H_
#define FERRY_LOADER_TOKEN_FORMAT_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/dtype.h"

namespace ferry {

// How a file holds its tokens. The numbers are part of the C ABI.
enum class TokenFormat : uint8_t {
  kAuto = 0,      // Detected from content. The raw formats cannot be.
  kLlmc = 1,      // llm.c and modded-nanogpt shards, GPT-2's or Llama 3's.
  kRaw16 = 2,     // uint16 with no header, as nanoGPT writes.
  kRaw32 = 3,     // uint32 with no header.
  kNpy = 4,       // A NumPy array of integers, flat or as rows.
  kMegatron = 5,  // Megatron-LM's pair of an .idx and a .bin file.
  kText = 6,      // Any file, one token for each byte.
};

// "auto", "llmc", "raw16", "raw32", "npy", "megatron" or "text".
absl::string_view TokenFormatName(TokenFormat format);

// Reads those names in any letter case. An empty name is kAuto.
absl::StatusOr<TokenFormat> ParseTokenFormat(absl::string_view name);

// What a checked header says of one file of tokens.
struct TokenShard {
  std::string path;  // Of a Megatron pair, the .bin file.
  TokenFormat format = TokenFormat::kAuto;
  DType dtype = DType::kUInt16;
  bool big_endian = false;   // Only a NumPy file can be big-endian.
  uint64_t data_offset = 0;  // In bytes.
  uint64_t tokens = 0;
  std::optional<uint64_t> documents;  // Only Megatron's index counts them.
  uint64_t fingerprint = 0;           // Of the count and a sample of tokens.
};

}  // namespace ferry

#endif  // FERRY_LOADER_TOKEN_FORMAT_H_
