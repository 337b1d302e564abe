#include "ferry/memory/base/byte_source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

static_assert(std::endian::native == std::endian::little);

absl::Status EndsEarly(uint64_t wanted, uint64_t size) {
  return absl::DataLossError(
      wanted > size ? absl::StrCat("it is truncated: it has ", size,
                                   " bytes, and ", wanted, " are needed")
                    : absl::StrCat("it has shrunk since it was opened with ",
                                   size, " bytes"));
}

class FileSource final : public ByteSource {
 public:
  FileSource(int descriptor, uint64_t size)
      : descriptor_(descriptor), size_(size) {}
  ~FileSource() override { close(descriptor_); }
  FileSource(const FileSource&) = delete;
  FileSource& operator=(const FileSource&) = delete;

  uint64_t size() const override { return size_; }

  absl::Status Read(uint64_t offset, size_t size, void* out) const override {
    for (size_t done = 0; done < size;) {
      const ssize_t count =
          pread(descriptor_, static_cast<char*>(out) + done, size - done,
                static_cast<off_t>(offset + done));
      if (count > 0) {
        done += count;
      } else if (count == 0) {
        return EndsEarly(offset + size, size_);
      } else if (errno != EINTR) {
        const int error = errno;
        return absl::ErrnoToStatus(
            error, absl::StrCat("it cannot be read at byte ", offset + done));
      }
    }
    return absl::OkStatus();
  }

 private:
  int descriptor_;
  uint64_t size_;
};

class MemorySource final : public ByteSource {
 public:
  explicit MemorySource(absl::string_view bytes) : bytes_(bytes) {}

  uint64_t size() const override { return bytes_.size(); }

  absl::Status Read(uint64_t offset, size_t size, void* out) const override {
    if (offset > bytes_.size() || size > bytes_.size() - offset) {
      return EndsEarly(offset + size, bytes_.size());
    }
    std::copy_n(bytes_.begin() + offset, size, static_cast<char*>(out));
    return absl::OkStatus();
  }

 private:
  absl::string_view bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ByteSource>> ByteSource::OpenFile(
    const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for its writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "it cannot be opened");
  struct stat info = {};
  absl::Status status;
  if (fstat(descriptor, &info) != 0) {
    status = absl::ErrnoToStatus(errno, "it cannot be examined");
  } else if (S_ISDIR(info.st_mode)) {
    status = absl::InvalidArgumentError("it is a folder, not a file");
  } else if (!S_ISREG(info.st_mode)) {
    status = absl::InvalidArgumentError(
        "it is a pipe or a device; save its content to a file");
  }
  if (status.ok()) {
    return std::make_unique<FileSource>(descriptor, info.st_size);
  }
  close(descriptor);
  return status;
}

std::unique_ptr<ByteSource> ByteSource::FromMemory(absl::string_view bytes) {
  return std::make_unique<MemorySource>(bytes);
}

absl::StatusOr<std::string> ByteSource::Head(size_t limit) const {
  std::string head(std::min<uint64_t>(limit, size()), '\0');
  FERRY_RETURN_IF_ERROR(Read(0, head.size(), head.data()));
  return head;
}

}  // namespace ferry::internal
