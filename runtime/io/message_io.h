// Any message from text, JSON or binary, and to text or JSON.

#ifndef FERRY_RUNTIME_IO_MESSAGE_IO_H_
#define FERRY_RUNTIME_IO_MESSAGE_IO_H_

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace google::protobuf {
class Message;
}  // namespace google::protobuf

namespace ferry::internal {

// Where a message's fields were written, by paths like "loader.fields[0].name".
struct SourceMap {
  // "<source>:<line>: <path>: <problem>". The line is that of the field or of
  // the nearest section around it, and is left out if none is known.
  absl::Status Error(absl::string_view path, absl::string_view problem) const;

  std::string source;
  std::map<std::string, int> lines;
};

struct ReadOptions {
  // Passes over the fields that a later version may have added.
  bool skip_unknown_fields = false;
  // If the text has a section of this name at its top, only that is read.
  absl::string_view within;
};

// Fills the empty `message`. The content tells which form it is in. `source`
// names it in errors, after which `message` is of no use.
absl::StatusOr<SourceMap> ReadMessage(absl::string_view content,
                                      absl::string_view source,
                                      google::protobuf::Message& message,
                                      const ReadOptions& options = {});

// Fails if `message` was parsed from binary with fields that its schema lacks.
absl::Status RefuseUnknownFields(const google::protobuf::Message& message,
                                 const SourceMap& map);

// Clears the fields that `defaults` has with the same value, and the sections
// that this leaves empty. Repeated fields stay.
void ClearFieldsEqualTo(const google::protobuf::Message& defaults,
                        google::protobuf::Message& message);

// JSON with the proto's field names and with zeros. Unlike protobuf's printer
// it writes 64-bit integers as numbers, which every JSON proto parser accepts.
std::string MessageToJson(const google::protobuf::Message& message);

std::string MessageToText(const google::protobuf::Message& message);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_MESSAGE_IO_H_
