#include "ferry/memory/residency/safetensors.h"

#include <dirent.h>
#include <sys/stat.h>
#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/progress.h"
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

absl::StatusOr<std::string> ReadJson(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const auto file, ByteSource::OpenFile(path));
  return file->Head(SafetensorsHeader::kMaxJsonBytes + 1);
}

// The shards in `folder` that an index names. As in transformers, the index
// only says which files to read: all that they hold is loaded, and of two
// tensors with one name, the one in the later file.
absl::StatusOr<std::vector<Shard>> ReadIndex(const std::string& path,
                                             const std::string& folder) {
  FERRY_ASSIGN_OR_RETURN(const std::string text, ReadJson(path));
  FERRY_ASSIGN_OR_RETURN(const auto files,
                         internal::ParseSafetensorsIndex(text));
  std::set<std::string> names;
  for (const auto& [tensor, name] : files) names.insert(name);
  std::vector<Shard> shards;
  for (const std::string& name : names) {
    FERRY_ASSIGN_OR_RETURN(shards.emplace_back(), ReadShard(folder + name));
  }
  std::set<std::string> taken;
  for (size_t i = shards.size(); i-- > 0;) {
    std::erase_if(shards[i].header.entries, [&](const auto& entry) {
      return !taken.insert(entry.name).second;
    });
  }
  return shards;
}

bool Is(mode_t type, const std::string& path) {
  struct stat info = {};
  return stat(path.c_str(), &info) == 0 && (info.st_mode & S_IFMT) == type;
}

// The one index, or else the one file, under whatever name.
absl::StatusOr<std::string> FindOnlyCheckpoint(const std::string& folder) {
  DIR* listing = opendir(folder.c_str());
  if (listing == nullptr) {
    return absl::PermissionDeniedError(
        folder + " cannot be listed; name the file to load");
  }
  std::vector<std::string> indices;
  std::vector<std::string> files;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this DIR.
  while (const dirent* entry = readdir(listing)) {
    const std::string name = entry->d_name;
    if (name.front() == '.') continue;
    if (absl::EndsWith(name, ".safetensors.index.json")) {
      indices.push_back(name);
    }
    if (absl::EndsWith(name, ".safetensors")) files.push_back(name);
  }
  closedir(listing);
  const std::vector<std::string>& found = indices.empty() ? files : indices;
  if (found.size() != 1) {
    return absl::InvalidArgumentError(
        absl::StrCat(folder, " holds ", files.size(),
                     " *.safetensors files and ", indices.size(),
                     " *.safetensors.index.json files; name the one to load"));
  }
  if (absl::StrContains(found[0], "-of-0") &&
      !absl::StrContains(found[0], "-00001-of-00001")) {
    return absl::NotFoundError(
        absl::StrCat(folder, " holds only the shard ", found[0],
                     "; fetch the others and their index, or name that file to "
                     "load it alone"));
  }
  return found[0];
}

// The name of what transformers would load from `folder`, which ends in "/".
absl::StatusOr<std::string> FindCheckpoint(const std::string& folder) {
  if (const std::string config = folder + "config.json"; Is(S_IFREG, config)) {
    absl::StatusOr<std::string> named = ReadJson(config);
    if (named.ok()) named = internal::WeightsNamedByConfig(*named);
    if (!named.ok()) return Annotate(named.status(), config);
    if (!named->empty()) return named;
  }
  // Saving a sharded model again as one file leaves its index behind.
  for (const char* name :
       {"model.safetensors", "model.safetensors.index.json"}) {
    if (Is(S_IFREG, folder + name)) return name;
  }
  for (const char* name :
       {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!Is(S_IFREG, folder + name)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(folder, " holds its model as ", name,
                     "; save it again as safetensors, or name the "
                     "*.safetensors file to load"));
  }
  return FindOnlyCheckpoint(folder);
}

// Reads the shard's entries into `tensors`.
absl::Status ReadData(const Shard& shard, const NamedTensor* tensors,
                      internal::Progress& progress) {
  FERRY_ASSIGN_OR_RETURN(const auto file, ByteSource::OpenFile(shard.path));
  const std::vector<SafetensorsHeader::Entry>& entries = shard.header.entries;
  std::vector<size_t> sizes;
  sizes.reserve(entries.size());
  for (const auto& entry : entries) sizes.push_back(entry.layout.nbytes());
  return internal::ForEachPiece(
      sizes, [&](size_t i, size_t offset, size_t size) {
        FERRY_RETURN_IF_ERROR(file->Read(entries[i].file_offset + offset, size,
                                         tensors[i].tensor.data() + offset));
        progress.Advance(size);
        return absl::OkStatus();
      });
}

}  // namespace

absl::StatusOr<Checkpoint> LoadSafetensors(PinnedPool& pool,
                                           const std::string& path) {
  std::string found = path;
  std::string folder = path.substr(0, path.rfind('/') + 1);
  if (Is(S_IFDIR, path)) {
    folder = path.ends_with('/') ? path : path + "/";
    FERRY_ASSIGN_OR_RETURN(const std::string name, FindCheckpoint(folder));
    found = folder + name;
  }
  std::vector<Shard> shards;
  if (absl::EndsWithIgnoreCase(found, ".json")) {
    absl::StatusOr<std::vector<Shard>> listed = ReadIndex(found, folder);
    if (!listed.ok()) return Annotate(listed.status(), found);
    shards = *std::move(listed);
  } else {
    FERRY_ASSIGN_OR_RETURN(shards.emplace_back(), ReadShard(found));
  }

  size_t bytes = 0;
  for (const Shard& shard : shards) {
    for (const auto& entry : shard.header.entries) {
      bytes += entry.layout.nbytes();
    }
  }
  // One pass pins the memory, and one fills it.
  internal::Progress progress("loading a checkpoint", bytes, /*passes=*/2);
  Checkpoint checkpoint;
  for (Shard& shard : shards) {
    const size_t first = checkpoint.tensors.size();
    for (const SafetensorsHeader::Entry& entry : shard.header.entries) {
      absl::StatusOr<Tensor> tensor =
          pool.AllocateTensor(entry.layout.dtype(), entry.layout.shape());
      if (!tensor.ok()) return Annotate(tensor.status(), shard.path);
      progress.Advance(tensor->nbytes());
      checkpoint.tensors.push_back({entry.name, *std::move(tensor)});
      checkpoint.dtypes.push_back(entry.dtype);
    }
    FERRY_RETURN_IF_ERROR(
        Annotate(ReadData(shard, checkpoint.tensors.data() + first, progress),
                 shard.path));
    checkpoint.metadata.merge(shard.header.metadata);
  }
  return checkpoint;
}

}  // namespace ferry
