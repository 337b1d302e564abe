#include "ferry/tools/trainer/data.h"

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::trainer {
namespace {

// The build puts the default training text beside the executable.
absl::StatusOr<std::string> FindRepositoryText() {
  std::error_code error;
  const std::filesystem::path path =
      std::filesystem::read_symlink("/proc/self/exe", error)
          .replace_filename("repository.txt");
  if (std::filesystem::exists(path, error)) return path.string();
  return absl::NotFoundError("the default text, " + path.string() +
                             ", is missing; name some data with --data");
}

absl::StatusOr<int32_t> LargestEarlyToken(const TokenSource& source) {
  const uint64_t end = std::min<uint64_t>(source.tokens(), 1 << 24);
  int32_t largest = 0;
  std::vector<int32_t> tokens;
  for (uint64_t start = 0; start < end; start += tokens.size()) {
    tokens.resize(std::min<uint64_t>(end - start, 1 << 18));
    FERRY_RETURN_IF_ERROR(source.Read(start, absl::MakeSpan(tokens)));
    largest = std::max(largest, *std::ranges::max_element(tokens));
  }
  return largest;
}

}  // namespace

absl::StatusOr<std::shared_ptr<const TokenSource>> OpenData(
    const DataOptions& options) {
  std::vector<std::string> patterns = options.patterns;
  TokenSource::Options reading;
  reading.format = options.format;
  reading.vocab_size = options.vocabulary.value_or(kMaxVocabulary);
  if (patterns.empty()) {
    FERRY_ASSIGN_OR_RETURN(patterns.emplace_back(), FindRepositoryText());
    reading.format = TokenFormat::kText;
  }
  FERRY_ASSIGN_OR_RETURN(std::shared_ptr<const TokenSource> source,
                         TokenSource::Open(patterns, reading));

  // If --vocab_size was given, this read catches one that is too small before
  // training starts.
  FERRY_ASSIGN_OR_RETURN(const int32_t largest, LargestEarlyToken(*source));
  if (options.vocabulary.has_value()) return source;
  reading.vocab_size = RoundUp(largest + 1, 256);
  return TokenSource::Open(patterns, reading);
}

}  // namespace ferry::trainer
