#include "ferry/loader/formats/shard_files.h"

#include <glob.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/formats/megatron_index.h"
#include "ferry/loader/formats/shard_reader.h"
#include "ferry/loader/formats/token_header.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"

namespace ferry::internal {
namespace {

// A path that cannot be examined counts too, so that opening it says why.
bool MayExist(const std::string& path) {
  struct stat info = {};
  return lstat(path.c_str(), &info) == 0 || errno == EACCES;
}

bool IsFolder(const std::string& path) {
  struct stat info = {};
  return stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode);
}

std::string Sibling(absl::string_view path, absl::string_view suffix) {
  return absl::StrCat(path.substr(0, path.size() - suffix.size()), suffix);
}

absl::StatusOr<std::vector<std::string>> Glob(const std::string& pattern) {
  glob_t found = {};
  const int result = glob(
      pattern.c_str(), GLOB_NOSORT | GLOB_BRACE | GLOB_TILDE,
      [](const char*, int error) -> int { return error == EACCES; }, &found);
  std::vector<std::string> paths(found.gl_pathv,
                                 found.gl_pathv + found.gl_pathc);
  globfree(&found);
  if (result != 0 && result != GLOB_NOMATCH) {
    return absl::PermissionDeniedError(
        absl::StrCat(pattern, ": a folder that it names cannot be read"));
  }
  // Not the locale's order: every rank and machine must agree.
  std::sort(paths.begin(), paths.end());
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
  return paths;
}

absl::StatusOr<std::vector<std::string>> Expand(const std::string& pattern) {
  if (pattern.empty() || absl::StrContains(pattern, '\0')) {
    return absl::InvalidArgumentError(
        "the path of the token files is empty or holds a null character");
  }
  // A name that exists is not a glob, whatever characters it has.
  const std::string index = pattern + ".idx";
  if (MayExist(pattern) && !(IsFolder(pattern) && MayExist(index))) {
    return std::vector{pattern};
  }
  if (MayExist(index)) return std::vector{index};
  for (const std::string& candidate : {pattern, index}) {
    FERRY_ASSIGN_OR_RETURN(std::vector<std::string> paths, Glob(candidate));
    if (!paths.empty()) return paths;
  }
  if (MayExist(pattern + ".bin")) {
    return absl::NotFoundError(
        absl::StrCat(index, ": no such file, though ", pattern,
                     ".bin exists; a Megatron prefix needs both"));
  }
  return absl::NotFoundError(
      absl::StrCat(pattern, pattern.find_first_of("*?[{") == std::string::npos
                                ? ": no such file"
                                : ": no file matches"));
}

absl::StatusOr<TokenShard> ReadIndex(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<ByteSource> file,
                         ByteSource::OpenFile(path));
  return ParseMegatronIndex(*file);
}

// Completes what an index says with the .bin file at `path`.
absl::StatusOr<TokenShard> ReadIndexedData(const std::string& path,
                                           TokenShard shard) {
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<ByteSource> file,
                         ByteSource::OpenFile(path));
  FERRY_RETURN_IF_ERROR(CheckShardSize(shard, file->size()));
  FERRY_ASSIGN_OR_RETURN(shard.fingerprint, FingerprintShard(*file, shard));
  shard.path = path;
  return shard;
}

absl::StatusOr<TokenShard> ReadPair(const std::string& either) {
  const std::string index = Sibling(either, ".idx");
  const std::string data = Sibling(either, ".bin");
  absl::StatusOr<TokenShard> shard = ReadIndex(index);
  FERRY_RETURN_IF_ERROR(Annotate(shard.status(), index));
  shard = ReadIndexedData(data, *std::move(shard));
  FERRY_RETURN_IF_ERROR(Annotate(shard.status(), data));
  return shard;
}

absl::StatusOr<TokenShard> ReadSingle(const std::string& path,
                                      TokenFormat format) {
  if (IsFolder(path)) {
    return absl::InvalidArgumentError(
        "it is a folder; name the files in it with a glob, such as "
        "\"folder/*.bin\"");
  }
  FERRY_ASSIGN_OR_RETURN(const std::unique_ptr<ByteSource> file,
                         ByteSource::OpenFile(path));
  FERRY_ASSIGN_OR_RETURN(TokenShard shard, ParseTokenHeader(*file, format));
  if (shard.format == TokenFormat::kMegatron) {
    return absl::InvalidArgumentError(
        "it is a Megatron index; name it PREFIX.idx, beside PREFIX.bin");
  }
  // A few raw tokens can pass for text.
  if (format == TokenFormat::kAuto && shard.format == TokenFormat::kText &&
      (absl::EndsWith(path, ".bin") || absl::EndsWith(path, ".npy"))) {
    return UndetectableFormat();
  }
  FERRY_ASSIGN_OR_RETURN(shard.fingerprint, FingerprintShard(*file, shard));
  shard.path = path;
  return shard;
}

absl::StatusOr<TokenShard> ReadShard(const std::string& path,
                                     TokenFormat format) {
  const bool is_index = absl::EndsWith(path, ".idx");
  const bool is_data = absl::EndsWith(path, ".bin");
  const bool paired = is_index || (is_data && MayExist(Sibling(path, ".idx")));
  if ((format == TokenFormat::kMegatron && (is_index || is_data)) ||
      (format == TokenFormat::kAuto && paired)) {
    absl::StatusOr<TokenShard> pair = ReadPair(path);
    if (pair.ok() || format != TokenFormat::kAuto || is_index) return pair;
    // A file with a header of its own does not depend on what lies beside it.
    absl::StatusOr<TokenShard> alone = ReadSingle(path, format);
    return alone.ok() ? alone : pair;
  }
  absl::StatusOr<TokenShard> shard = ReadSingle(path, format);
  FERRY_RETURN_IF_ERROR(Annotate(shard.status(), path));
  if (paired && IsRaw(format)) {
    // An index that matches the file's size exactly is reliable evidence.
    const absl::StatusOr<TokenShard> index = ReadIndex(Sibling(path, ".idx"));
    if (index.ok() && SizeOf(index->dtype) != SizeOf(shard->dtype) &&
        CheckShardSize(*index, shard->tokens * SizeOf(shard->dtype)).ok()) {
      return absl::InvalidArgumentError(absl::StrCat(
          path, ": it was named as ", TokenFormatName(format),
          ", but the Megatron index beside it says ", DTypeName(index->dtype),
          "; name the format megatron, or none"));
    }
  }
  return shard;
}

// For each Megatron pair, by the device and inode of its .bin: how many more
// times the .bin has been named than the .idx.
using PairBalances = std::map<std::pair<dev_t, ino_t>, int>;

// Whether `named` is the other file of a pair that has been taken. A file that
// is itself named twice counts twice, as in every format.
bool CompletesPair(const std::string& named, const TokenShard& shard,
                   PairBalances& balances) {
  struct stat info = {};
  if (shard.format != TokenFormat::kMegatron ||
      stat(shard.path.c_str(), &info) != 0) {
    return false;
  }
  const int step = absl::EndsWith(named, ".bin") ? 1 : -1;
  int& balance = balances[{info.st_dev, info.st_ino}];
  balance += step;
  return balance * step <= 0;
}

absl::StatusOr<std::vector<TokenShard>> FindShardsOf(const std::string& pattern,
                                                     TokenFormat format,
                                                     size_t limit,
                                                     PairBalances& balances) {
  FERRY_ASSIGN_OR_RETURN(const std::vector<std::string> paths, Expand(pattern));
  if (paths.size() > limit) {
    return absl::InvalidArgumentError(
        absl::StrCat(pattern, ": it matches ", paths.size(),
                     " files, and there is room for ", limit, " more shards"));
  }
  const bool pairs =
      format == TokenFormat::kAuto || format == TokenFormat::kMegatron;
  std::vector<TokenShard> shards;
  for (const std::string& path : paths) {
    if (pairs && absl::EndsWith(path, ".idx") &&
        std::binary_search(paths.begin(), paths.end(), Sibling(path, ".bin"))) {
      continue;
    }
    FERRY_ASSIGN_OR_RETURN(TokenShard shard, ReadShard(path, format));
    if (CompletesPair(path, shard, balances)) continue;
    // Most likely a README that the glob caught.
    if (!shards.empty() && (shard.format == TokenFormat::kText) !=
                               (shards[0].format == TokenFormat::kText)) {
      return absl::InvalidArgumentError(absl::StrCat(
          shard.path, ": it is ", TokenFormatName(shard.format), ", but ",
          shards[0].path, " is ", TokenFormatName(shards[0].format),
          "; narrow the glob ", pattern));
    }
    shards.push_back(std::move(shard));
  }
  return shards;
}

}  // namespace

absl::StatusOr<std::vector<TokenShard>> FindShards(
    absl::Span<const std::string> patterns, TokenFormat format, size_t limit) {
  std::vector<TokenShard> shards;
  PairBalances balances;
  for (const std::string& pattern : patterns) {
    FERRY_ASSIGN_OR_RETURN(
        std::vector<TokenShard> more,
        FindShardsOf(pattern, format, limit - shards.size(), balances));
    for (TokenShard& shard : more) shards.push_back(std::move(shard));
  }
  return shards;
}

void WarnIfMislabelled(absl::Span<const TokenShard> shards,
                       uint32_t vocab_size) {
  for (const TokenShard& shard : shards) {
    if (!IsRaw(shard.format)) continue;
    const auto file = ByteSource::OpenFile(shard.path);
    if (!file.ok()) continue;  // Reading the tokens reports it.
    const std::string doubt =
        DoubtAboutFormat(**file, shard.format, vocab_size);
    if (doubt.empty()) continue;
    const std::string warning = absl::StrCat(
        "ferry: ", shard.path, " is read as ", TokenFormatName(shard.format),
        ", as named, but ", doubt, "\n");
    std::fputs(warning.c_str(), stderr);
    return;
  }
}

}  // namespace ferry::internal
