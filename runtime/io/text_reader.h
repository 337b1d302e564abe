#ifndef FERRY_RUNTIME_IO_TEXT_READER_H_
#define FERRY_RUNTIME_IO_TEXT_READER_H_

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/runtime/io/message_io.h"

namespace ferry::internal {

inline std::string JoinPath(absl::string_view path, absl::string_view name) {
  return absl::StrCat(path, path.empty() ? "" : ".", name);
}

// Reads text proto or JSON, as DecodeText returns it, and notes each field's
// line in `map`.
//
// Protobuf converts the strings and the values, but this code walks the
// brackets, because no library parser takes the dialect of docs/config.md:
// TextFormat has only # comments and one spelling of each name, and the JSON
// parsers do not say on which line a field was.
absl::Status ReadText(absl::string_view text, const ReadOptions& options,
                      google::protobuf::Message& message, SourceMap& map);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_TEXT_READER_H_
