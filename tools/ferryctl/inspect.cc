#include "ferry/tools/ferryctl/inspect.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/token_source.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"
#include "ferry/tools/ferryctl/command.h"

namespace ferry::ferryctl {
namespace {

constexpr uint64_t kMaxPrintedTokens = 1 << 26;
constexpr uint64_t kScanTokens = 1 << 20;

struct Range {
  uint64_t start = 0;
  uint64_t count = 0;
};

absl::StatusOr<Range> ParseRange(absl::string_view text) {
  const std::pair<absl::string_view, absl::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits(':', 1));
  Range range;
  if (!absl::SimpleAtoi(parts.first, &range.start) ||
      !absl::SimpleAtoi(parts.second, &range.count)) {
    return BadUsage(absl::StrCat("--tokens is ", internal::Quote(text),
                                 "; give START:COUNT, such as 0:20"));
  }
  if (range.count > kMaxPrintedTokens) {
    return BadUsage(absl::StrCat("--tokens asks for ", range.count,
                                 " tokens; the limit is ", kMaxPrintedTokens));
  }
  return range;
}

absl::StatusOr<TokenSource::Options> ParseOptions(const Arguments& arguments) {
  TokenSource::Options options;
  const absl::StatusOr<TokenFormat> format =
      ParseTokenFormat(arguments.flag("format").value_or(""));
  if (!format.ok()) return BadUsage(Annotate(format.status(), "--format"));
  options.format = *format;
  const std::optional<std::string> vocab = arguments.flag("vocab_size");
  if (vocab && (!absl::SimpleAtoi(*vocab, &options.vocab_size) ||
                options.vocab_size == 0)) {
    return BadUsage(absl::StrCat("--vocab_size is ", internal::Quote(*vocab),
                                 "; give a number such as 50257"));
  }
  return options;
}

void AddOnce(absl::string_view name, std::vector<absl::string_view>& names) {
  if (std::find(names.begin(), names.end(), name) == names.end()) {
    names.push_back(name);
  }
}

void Describe(const TokenSource& source, std::string& out) {
  std::vector<absl::string_view> formats;
  std::vector<absl::string_view> dtypes;
  std::optional<uint64_t> documents = 0;
  for (const TokenShard& shard : source.shards()) {
    AddOnce(TokenFormatName(shard.format), formats);
    AddOnce(DTypeName(shard.dtype), dtypes);
    if (!shard.documents) documents.reset();
    if (documents) *documents += *shard.documents;
  }
  absl::StrAppend(&out, "format: ", absl::StrJoin(formats, ", "),
                  "\ndtype: ", absl::StrJoin(dtypes, ", "),
                  "\nshards: ", source.shards().size(), "\n");
  if (documents) absl::StrAppend(&out, "documents: ", *documents, "\n");
  absl::StrAppend(&out, "tokens: ", source.tokens(), "\n");
}

absl::StatusOr<int32_t> FindLargest(const TokenSource& source) {
  std::vector<int32_t> tokens;
  int32_t largest = 0;
  for (uint64_t at = 0; at < source.tokens(); at += tokens.size()) {
    tokens.resize(std::min(kScanTokens, source.tokens() - at));
    FERRY_RETURN_IF_ERROR(source.Read(at, absl::MakeSpan(tokens)));
    for (const int32_t token : tokens) largest = std::max(largest, token);
  }
  return largest;
}

absl::Status Inspect(const Arguments& arguments, std::string& out) {
  FERRY_ASSIGN_OR_RETURN(const TokenSource::Options options,
                         ParseOptions(arguments));
  std::optional<Range> range;
  if (const std::optional<std::string> text = arguments.flag("tokens")) {
    FERRY_ASSIGN_OR_RETURN(range, ParseRange(*text));
  }
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<const TokenSource> source,
                         TokenSource::Open(arguments.operands, options));
  Describe(*source, out);
  if (options.vocab_size != 0) {
    FERRY_ASSIGN_OR_RETURN(const int32_t largest, FindLargest(*source));
    absl::StrAppend(&out, "largest id: ", largest, "\n");
  }
  if (range) {
    std::vector<int32_t> tokens(range->count);
    FERRY_RETURN_IF_ERROR(source->Read(range->start, absl::MakeSpan(tokens)));
    absl::StrAppend(&out, absl::StrJoin(tokens, " "), "\n");
  }
  return absl::OkStatus();
}

}  // namespace

Command InspectCommand() {
  return {
      .name = "inspect",
      .summary = "Checks token files, and prints their format and size.",
      .operands = "FILE...",
      .details =
          "FILE is a path, a glob, or a Megatron pair's prefix or either of "
          "its files.\nSeveral files are taken as shards of one data set.",
      .flags = {{"format", "F",
                 "llmc, raw16, raw32, npy, megatron or text (default: detect)"},
                {"tokens", "START:COUNT", "Print these ids as the last line"},
                {"vocab_size", "N",
                 "Read every token, and check that it is below N"}},
      .max_operands = TokenSource::kMaxShards,
      .run = Inspect};
}

}  // namespace ferry::ferryctl
