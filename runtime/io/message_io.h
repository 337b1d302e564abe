// Reads any message from text proto, JSON or binary, and prints it as text
// proto or JSON.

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

// The line on which each field was written, by paths like
// "loader.fields[0].name".
struct SourceMap {
  // "<source>:<line>: <path>: <problem>". The line is that of the field or of
  // the nearest section around it, and is left out if none is known.
  absl::Status Error(absl::string_view path, absl::string_view problem) const;

  std::string source;
  std::map<std::string, int> lines;
};

struct ReadOptions {
  // Ignores the fields that a later version may have added.
  bool skip_unknown_fields = false;
  // If the text has a top-level section of this name, only that is read.
  absl::string_view within;
};

// Fills the empty `message` from `content`, which may be in any of the three
// formats. `source` names it in errors, after which `message` is unspecified.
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

enum class Unset : bool { kZero, kOmitted };

// JSON with the proto's field names and with zeros. Protobuf's own printer
// omits unset sections and quotes the largest 64-bit integers; this does not.
std::string MessageToJson(const google::protobuf::Message& message,
                          Unset unset = Unset::kZero);

std::string MessageToText(const google::protobuf::Message& message);

// Both replace bytes that are not valid UTF-8 with U+FFFD. JsonString also
// quotes and escapes the text.
std::string RepairUtf8(absl::string_view text);
std::string JsonString(absl::string_view text);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_MESSAGE_IO_H_
