#ifndef FERRY_TOOLS_TRAINER_DATA_H_
#define FERRY_TOOLS_TRAINER_DATA_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/loader/token_source.h"

namespace ferry::trainer {

inline constexpr int64_t kMaxVocabulary = 1 << 20;

struct DataOptions {
  // Files, globs or Megatron-LM prefixes. If empty, the repository's own text.
  std::vector<std::string> patterns;
  TokenFormat format = TokenFormat::kAuto;
  // If unset, the smallest multiple of 256 that covers the first 16M tokens.
  std::optional<int64_t> vocabulary;
};

// The result's vocab_size() is the vocabulary, given or found.
absl::StatusOr<std::shared_ptr<const TokenSource>> OpenData(
    const DataOptions& options);

}  // namespace ferry::trainer

#endif  // FERRY_TOOLS_TRAINER_DATA_H_
