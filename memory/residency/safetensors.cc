#include "ferry/memory/residency/safetensors.h"

#include <dirent.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/residency/parallel_pieces.h"
#include "ferry/memory/residency/safetensors_header.h"
#include "ferry/memory/tensor.h"

namespace ferry {
namespace {

using internal::ByteSource;
using internal::SafetensorsHeader;

struct Shard {
  std::string path;
  SafetensorsHeader header;
};

absl::StatusOr<SafetensorsHeader> ReadHeader(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const auto file, ByteSource::OpenFile(path));
  FERRY_ASSIGN_OR_RETURN(std::string start, file->Head(sizeof(uint64_t)));
  FERRY_ASSIGN_OR_RETURN(const size_t size,
                         SafetensorsHeader::Size(start, file->size()));
  FERRY_ASSIGN_OR_RETURN(start, file->Head(size));
  return SafetensorsHeader::Parse(start, file->size());
}

absl::StatusOr<Shard> ReadShard(const std::string& path) {
  absl::StatusOr<SafetensorsHeader> header = ReadHeader(path);
  if (!header.ok()) return Annotate(header.status(), path);
  return Shard{path, *std::move(header)};
}

// The shards that an index names, each with the tensors that it gives them.
absl::StatusOr<std::vector<Shard>> ReadIndex(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const auto file, ByteSource::OpenFile(path));
  FERRY_ASSIGN_OR_RETURN(const std::string text,
                         file->Head(SafetensorsHeader::kMaxJsonBytes + 1));
  FERRY_ASSIGN_OR_RETURN(const auto files,
                         internal::ParseSafetensorsIndex(text));
  std::map<std::string, std::set<std::string>> tensors_of;
  for (const auto& [tensor, name] : files) tensors_of[name].insert(tensor);

  const std::string folder = path.substr(0, path.rfind('/') + 1);
  std::vector<Shard> shards;
  for (auto& listed : tensors_of) {
    FERRY_ASSIGN_OR_RETURN(Shard shard, ReadShard(folder + listed.first));
    std::set<std::string>& wanted = listed.second;
    std::erase_if(shard.header.entries, [&](const auto& entry) {
      return wanted.erase(entry.name) == 0;
    });
    if (!wanted.empty()) {
      return absl::DataLossError(absl::StrCat(
          "tensor \"", *wanted.begin(), "\" is not in ", shard.path,
          "; the index and the shards come from different checkpoints"));
    }
    shards.push_back(std::move(shard));
  }
  return shards;
}

// `path` itself, or the one index or else the one checkpoint in that folder.
absl::StatusOr<std::string> FindCheckpoint(const std::string& path) {
  DIR* folder = opendir(path.c_str());
  if (folder == nullptr) return path;
  std::vector<std::string> indices;
  std::vector<std::string> files;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this DIR.
  while (const dirent* entry = readdir(folder)) {
    const std::string name = entry->d_name;
    if (name.front() == '.') continue;
    if (absl::EndsWith(name, ".safetensors.index.json")) {
      indices.push_back(name);
    }
    if (absl::EndsWith(name, ".safetensors")) files.push_back(name);
  }
  closedir(folder);
  const std::vector<std::string>& found = indices.empty() ? files : indices;
  if (found.size() == 1) return absl::StrCat(path, "/", found[0]);
  return absl::InvalidArgumentError(absl::StrCat(
      path, " holds ", files.size(), " *.safetensors files and ",
      indices.size(), " *.safetensors.index.json files; name the one to load"));
}

// Reads the shard's entries into `tensors`.
absl::Status ReadData(const Shard& shard, const NamedTensor* tensors) {
  FERRY_ASSIGN_OR_RETURN(const auto file, ByteSource::OpenFile(shard.path));
  const std::vector<SafetensorsHeader::Entry>& entries = shard.header.entries;
  std::vector<size_t> sizes;
  sizes.reserve(entries.size());
  for (const auto& entry : entries) sizes.push_back(entry.layout.nbytes());
  return internal::ForEachPiece(
      sizes, [&](size_t i, size_t offset, size_t size) {
        return file->Read(entries[i].file_offset + offset, size,
                          tensors[i].tensor.data() + offset);
      });
}

}  // namespace

absl::StatusOr<Checkpoint> LoadSafetensors(PinnedPool& pool,
                                           const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string found, FindCheckpoint(path));
  std::vector<Shard> shards;
  if (absl::EndsWithIgnoreCase(found, ".json")) {
    absl::StatusOr<std::vector<Shard>> listed = ReadIndex(found);
    if (!listed.ok()) return Annotate(listed.status(), found);
    shards = *std::move(listed);
  } else {
    FERRY_ASSIGN_OR_RETURN(shards.emplace_back(), ReadShard(found));
  }

  Checkpoint checkpoint;
  for (Shard& shard : shards) {
    const size_t first = checkpoint.tensors.size();
    for (const SafetensorsHeader::Entry& entry : shard.header.entries) {
      absl::StatusOr<Tensor> tensor =
          pool.AllocateTensor(entry.layout.dtype(), entry.layout.shape());
      if (!tensor.ok()) return Annotate(tensor.status(), shard.path);
      checkpoint.tensors.push_back({entry.name, *std::move(tensor)});
      checkpoint.dtypes.push_back(entry.dtype);
    }
    FERRY_RETURN_IF_ERROR(Annotate(
        ReadData(shard, checkpoint.tensors.data() + first), shard.path));
    checkpoint.metadata.merge(shard.header.metadata);
  }
  return checkpoint;
}

}  // namespace ferry
