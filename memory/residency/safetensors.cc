#include "ferry/memory/residency/safetensors.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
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
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/pinned_pool.h"
#include "ferry/memory/residency/parallel_pieces.h"
#include "ferry/memory/residency/safetensors_header.h"
#include "ferry/memory/tensor.h"

namespace ferry {
namespace {

class File {
 public:
  static absl::StatusOr<File> Open(const std::string& path) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer.
    File file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat info = {};
    if (file.descriptor_ < 0 || fstat(file.descriptor_, &info) != 0) {
      return absl::ErrnoToStatus(errno, "cannot open it");
    }
    if (!S_ISREG(info.st_mode)) {
      return absl::InvalidArgumentError("it is not a regular file");
    }
    file.size_ = static_cast<uint64_t>(info.st_size);
    return file;
  }

  File(File&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)), size_(other.size_) {}
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  uint64_t size() const { return size_; }

  absl::Status Read(uint64_t offset, void* data, size_t size) const {
    for (size_t done = 0; done < size;) {
      const ssize_t got = pread(descriptor_, static_cast<char*>(data) + done,
                                size - done, static_cast<off_t>(offset + done));
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) return absl::ErrnoToStatus(errno, "cannot read it");
      if (got == 0) {
        return absl::DataLossError("the file shrank while it was being read");
      }
      done += static_cast<size_t>(got);
    }
    return absl::OkStatus();
  }

  // Up to `size` bytes from the start.
  absl::StatusOr<std::string> ReadStart(size_t size) const {
    std::string text(std::min<uint64_t>(size, size_), '\0');
    FERRY_RETURN_IF_ERROR(Read(0, text.data(), text.size()));
    return text;
  }

 private:
  explicit File(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
  uint64_t size_ = 0;
};

struct Shard {
  std::string path;
  SafetensorsHeader header;
};

absl::StatusOr<SafetensorsHeader> ReadHeader(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path));
  FERRY_ASSIGN_OR_RETURN(std::string start, file.ReadStart(sizeof(uint64_t)));
  FERRY_ASSIGN_OR_RETURN(const size_t size,
                         SafetensorsHeader::Size(start, file.size()));
  FERRY_ASSIGN_OR_RETURN(start, file.ReadStart(size));
  return SafetensorsHeader::Parse(start, file.size());
}

absl::StatusOr<Shard> ReadShard(const std::string& path) {
  absl::StatusOr<SafetensorsHeader> header = ReadHeader(path);
  if (!header.ok()) return Annotate(header.status(), path);
  return Shard{path, *std::move(header)};
}

// The shards that an index names, each with the tensors that it gives them.
absl::StatusOr<std::vector<Shard>> ReadIndex(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(path));
  FERRY_ASSIGN_OR_RETURN(const std::string text,
                         file.ReadStart(SafetensorsHeader::kMaxJsonBytes + 1));
  FERRY_ASSIGN_OR_RETURN(const auto files, ParseSafetensorsIndex(text));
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
    if (absl::EndsWith(name, ".safetensors.index.json"))
      indices.push_back(name);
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
  FERRY_ASSIGN_OR_RETURN(const File file, File::Open(shard.path));
  const std::vector<SafetensorsHeader::Entry>& entries = shard.header.entries;
  std::vector<size_t> sizes;
  sizes.reserve(entries.size());
  for (const auto& entry : entries) sizes.push_back(entry.layout.nbytes());
  return internal::ForEachPiece(
      sizes, [&](size_t i, size_t offset, size_t size) {
        return file.Read(entries[i].file_offset + offset,
                         tensors[i].tensor.data() + offset, size);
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
