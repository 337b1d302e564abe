#ifndef FERRY_MEMORY_BASE_BYTE_SOURCE_H_
#define FERRY_MEMORY_BASE_BYTE_SOURCE_H_

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {

// Bytes that a parser reads: a file, or memory. Thread-safe. Errors do
// not name the file.
class ByteSource {
 public:
  virtual ~ByteSource() = default;

  // A regular file. It is read, never mapped, so one that shrinks or sits on a
  // failing disk gives an error instead of a signal.
  static absl::StatusOr<std::unique_ptr<ByteSource>> OpenFile(
      const std::string& path);

  // Refers to `bytes`.
  static std::unique_ptr<ByteSource> FromMemory(absl::string_view bytes);

  // As it was when opened.
  virtual uint64_t size() const = 0;

  // Reads exactly `size` bytes.
  virtual absl::Status Read(uint64_t offset, size_t size, void* out) const = 0;

  // Up to `limit` bytes from the start.
  absl::StatusOr<std::string> Head(size_t limit) const;
};

// A little-endian integer at any alignment, from bytes known to hold it.
template <typename T>
T LoadAt(absl::string_view bytes, size_t offset) {
  T value;
  std::memcpy(&value, bytes.data() + offset, sizeof(T));
  return value;
}

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BASE_BYTE_SOURCE_H_
