// Protobuf's text format and JSON, read into one tree that knows its lines.
// Protobuf's own JSON parser keeps no positions and takes no comments, and a
// mistake should get the same message in either form.

#ifndef FERRY_RUNTIME_IO_SYNTAX_H_
#define FERRY_RUNTIME_IO_SYNTAX_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {

inline constexpr int kMaxNesting = 32;
inline constexpr int kMaxValues = 1 << 22;

struct SyntaxNode {
  enum class Kind : uint8_t { kBare, kQuoted, kSection, kList };

  std::string name;  // Empty for the root and the elements of a list.
  int line = 1;
  Kind kind = Kind::kSection;
  std::string text;  // Of a bare or quoted value, with escapes resolved.
  std::vector<SyntaxNode> children;
};

struct SyntaxTree {
  SyntaxNode root;
  bool is_json = false;
};

// `text` is UTF-8. Comments (#, // and /* */), single quotes and trailing
// commas are allowed in both forms. Errors begin "<source>:<line>: ".
absl::StatusOr<SyntaxTree> ParseSyntax(absl::string_view text,
                                       absl::string_view source);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_SYNTAX_H_
