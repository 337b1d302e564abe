#include "ferry/runtime/io/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/process.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/base/trace_sink.h"

namespace ferry::internal {
namespace {

absl::Status Cannot(absl::string_view verb, const std::string& path,
                    int error = errno) {
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", verb, " ", path));
}

// Writes everything, then closes `file`. False, with errno set, on failure.
bool WriteAndClose(int file, absl::string_view content) {
  while (!content.empty()) {
    const ssize_t written = write(file, content.data(), content.size());
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) {
      const int error = errno;
      close(file);
      errno = error;
      return false;
    }
    content.remove_prefix(written);
  }
  return close(file) == 0;
}

bool IsStream(const std::string& path) {
  struct stat info = {};
  return stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode) &&
         !S_ISDIR(info.st_mode);
}

// Replacing a symbolic link's target keeps the link.
std::string FollowLinks(const std::string& path) {
  std::array<char, PATH_MAX> resolved = {};
  return realpath(path.c_str(), resolved.data()) != nullptr ? resolved.data()
                                                            : path;
}

struct Draft {
  std::string path;
  int file = -1;
};

// A new file in the folder of `path`, to be renamed to it.
absl::StatusOr<Draft> OpenDraft(const std::string& path) {
  for (size_t slash = path.find('/', 1); slash != std::string::npos;
       slash = path.find('/', slash + 1)) {
    if (mkdir(path.substr(0, slash).c_str(), 0777) != 0 && errno != EEXIST) {
      return Cannot("make the folder of", path);
    }
  }
  struct stat info = {};
  if (stat(path.c_str(), &info) == 0 && S_ISDIR(info.st_mode)) {
    return Cannot("write", path, EISDIR);
  }
  Draft draft;
  draft.path =
      absl::StrCat(path.substr(0, path.rfind('/') + 1), ".ferry-", getpid(),
                   "-", MonotonicNanos(), "-", NextUniqueId());
  draft.file =
      open(draft.path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (draft.file < 0) return Cannot("write", path);
  return draft;
}

}  // namespace

absl::StatusOr<std::string> ReadFile(const std::string& path, size_t limit,
                                     absl::string_view what) {
  const auto too_large = [&] {
    return absl::InvalidArgumentError(
        absl::StrCat(path, " is larger than ", FormatBytes(limit),
                     ", the limit for ", what, "; is it the right file?"));
  };
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return Cannot("read", path);
  const absl::Cleanup closer = [file] { close(file); };
  struct stat info = {};
  if (fstat(file, &info) != 0) return Cannot("read", path);
  if (static_cast<size_t>(info.st_size) > limit) return too_large();
  std::string content;
  std::string chunk(64 * kKiB, '\0');
  while (content.size() <= limit) {
    const ssize_t count = read(file, chunk.data(), chunk.size());
    if (count == 0) return content;
    if (count < 0 && errno != EINTR) return Cannot("read", path);
    if (count > 0) content.append(chunk, 0, count);
  }
  return too_large();
}

absl::Status WriteFile(const std::string& path, absl::string_view content) {
  if (IsStream(path)) {
    const int file = open(path.c_str(), O_WRONLY | O_CLOEXEC);
    return file >= 0 && WriteAndClose(file, content) ? absl::OkStatus()
                                                     : Cannot("write", path);
  }
  const std::string target = FollowLinks(path);
  FERRY_ASSIGN_OR_RETURN(const Draft draft, OpenDraft(target));
  if (WriteAndClose(draft.file, content) &&
      std::rename(draft.path.c_str(), target.c_str()) == 0) {
    return absl::OkStatus();
  }
  const int error = errno;
  unlink(draft.path.c_str());
  return Cannot("write", path, error);
}

absl::StatusOr<std::string> PrepareToWrite(const std::string& path) {
  if (IsStream(path)) return path;
  FERRY_ASSIGN_OR_RETURN(const Draft draft, OpenDraft(FollowLinks(path)));
  close(draft.file);
  unlink(draft.path.c_str());
  return absl::StartsWith(path, "/")
             ? path
             : absl::StrCat(FollowLinks("."), "/", path);
}

bool WouldOverwrite(const std::string& path, const std::string& other) {
  const auto resolve = [](const std::string& given) {
    const std::string target = FollowLinks(given);
    const size_t name = target.rfind('/') + 1;
    return absl::StrCat(FollowLinks(target.substr(0, name) + "."), "/",
                        target.substr(name));
  };
  return !IsStream(path) && resolve(path) == resolve(other);
}

}  // namespace ferry::internal
