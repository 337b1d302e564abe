#include "ferry/runtime/io/syntax.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/io/spelling.h"
#include "ferry/runtime/io/utf8.h"

namespace ferry::internal {
namespace {

using Kind = SyntaxNode::Kind;

constexpr absl::string_view kEndsWord = " \t\n\v\f{}[]<>:,;=#\"'";
constexpr absl::string_view kNoBreakSpace = "\xC2\xA0";

// Takes "\uXXXX" from the front of `text`.
std::optional<char32_t> TakeCodeUnit(absl::string_view& text) {
  uint32_t unit = 0;
  if (text.size() < 6 || !absl::StartsWith(text, "\\u") ||
      !std::all_of(text.begin() + 2, text.begin() + 6, absl::ascii_isxdigit) ||
      !absl::SimpleHexAtoi(text.substr(2, 4), &unit)) {
    return std::nullopt;
  }
  text.remove_prefix(6);
  return unit;
}

// C's escapes, and JSON's "\/" and surrogate pairs.
std::optional<std::string> Unescape(absl::string_view text) {
  std::string c_text;
  while (!text.empty()) {
    if (absl::ConsumePrefix(&text, "\\/")) {
      c_text += '/';
      continue;
    }
    absl::string_view rest = text;
    const char32_t high = TakeCodeUnit(rest).value_or(0);
    const char32_t low = TakeCodeUnit(rest).value_or(0);
    if (IsHighSurrogate(high) && IsLowSurrogate(low)) {
      AppendUtf8(JoinSurrogates(high, low), c_text);
      text = rest;
      continue;
    }
    const size_t length = text[0] == '\\' && text.size() > 1 ? 2 : 1;
    c_text.append(text.substr(0, length));
    text.remove_prefix(length);
  }
  std::string plain;
  if (!absl::CUnescape(c_text, &plain)) return std::nullopt;
  return plain;
}

class Parser {
 public:
  // The lines of `text` end in "\n".
  Parser(absl::string_view text, absl::string_view source)
      : rest_(text), source_(source) {}

  absl::StatusOr<SyntaxTree> Parse() {
    SyntaxTree tree;
    if (Peek() == '`') {
      return Error(line_, "found a Markdown fence; remove the lines with ```");
    }
    tree.is_json = Take('{');
    FERRY_RETURN_IF_ERROR(ParseFields(tree.root, tree.is_json ? '}' : '\0', 1));
    if (Peek() != '\0') return Unexpected("the end of the file");
    return tree;
  }

 private:
  void Advance(size_t count) {
    const absl::string_view passed = rest_.substr(0, count);
    line_ += static_cast<int>(std::count(passed.begin(), passed.end(), '\n'));
    rest_.remove_prefix(passed.size());
  }

  // Skips spaces and comments, and returns the next byte; '\0' at the end.
  char Peek() {
    while (!rest_.empty()) {
      if (absl::ascii_isspace(rest_[0])) {
        Advance(1);
      } else if (absl::StartsWith(rest_, kNoBreakSpace)) {
        Advance(kNoBreakSpace.size());
      } else if (rest_[0] == '#' || absl::StartsWith(rest_, "//")) {
        Advance(rest_.find('\n'));
      } else if (absl::StartsWith(rest_, "/*") &&
                 absl::StrContains(rest_.substr(2), "*/")) {
        Advance(rest_.find("*/", 2) + 2);
      } else {
        return rest_[0];
      }
    }
    return '\0';
  }

  bool Take(char c) {
    if (Peek() != c) return false;
    Advance(1);
    return true;
  }

  bool AtQuote() { return Peek() == '"' || Peek() == '\''; }

  // U+2018 to U+201F, which word processors put in place of quotes.
  bool AtCurlyQuote() const {
    return rest_.size() >= 3 && absl::StartsWith(rest_, "\xE2\x80") &&
           (rest_[2] & 0xF8) == 0x98;
  }

  absl::string_view NextWord() const {
    if (AtCurlyQuote() || absl::StartsWith(rest_, "/*")) return {};
    const absl::string_view word =
        rest_.substr(0, rest_.find_first_of(kEndsWord));
    return word.substr(0, std::min({word.find("//"), word.find("/*"),
                                    word.find(kNoBreakSpace)}));
  }

  absl::Status Error(int line, absl::string_view message) const {
    return absl::InvalidArgumentError(
        absl::StrCat(source_, ":", line, ": ", message));
  }

  absl::Status Unexpected(absl::string_view wanted) const {
    if (AtCurlyQuote()) {
      return Error(line_, "found a curly quote; write a straight one (\")");
    }
    if (absl::StartsWith(rest_, "/*")) {
      return Error(line_, "this comment is never closed; add */");
    }
    const size_t length = std::max<size_t>(1, NextWord().size());
    return Error(line_,
                 absl::StrCat("expected ", wanted, ", but found ",
                              rest_.empty() ? "the end of the file"
                                            : Quote(rest_.substr(0, length))));
  }

  absl::Status Unclosed(const SyntaxNode& node, char closer) const {
    return Error(
        node.line,
        absl::StrCat(node.name.empty() ? "this bracket" : Quote(node.name),
                     " is never closed; add ", std::string(1, closer),
                     ", or check whether the file was cut short"));
  }

  // Strings in a row are one string.
  absl::StatusOr<std::string> ParseString() {
    std::string value;
    do {
      size_t end = 1;
      while (end < rest_.size() && rest_[end] != rest_[0] &&
             rest_[end] != '\n') {
        end += rest_[end] == '\\' ? 2 : 1;
      }
      if (end >= rest_.size() || rest_[end] == '\n') {
        return Error(line_, "a quote is not closed on its line; close it");
      }
      const absl::string_view raw = rest_.substr(1, end - 1);
      const std::optional<std::string> plain = Unescape(raw);
      if (!plain.has_value()) {
        return Error(line_, absl::StrCat(Quote(raw),
                                         " has an unknown escape; write a "
                                         "backslash as \\\\"));
      }
      value += *plain;
      Advance(end + 1);
    } while (AtQuote());
    return value;
  }

  // Reads on through "8 GB" and "1,5GB", so that the message about the missing
  // quotes can show the whole value.
  std::string ParseBare(bool in_list) {
    const absl::string_view all = rest_;
    Advance(NextWord().size());
    while (!in_list && !rest_.empty()) {
      Parser ahead = *this;
      const bool in_number =
          rest_.size() > 1 && rest_[0] == ',' && absl::ascii_isdigit(rest_[1]);
      ahead.Advance(in_number ? 1 : rest_.find_first_not_of(" \t"));
      if (ahead.NextWord().empty()) break;
      ahead.Advance(ahead.NextWord().size());
      const Parser after_word = ahead;
      if (absl::StrContains(":={<[\"'", ahead.Peek())) break;
      *this = after_word;
    }
    return std::string(all.substr(0, all.size() - rest_.size()));
  }

  absl::Status ParseValue(SyntaxNode& node, int depth, bool in_list) {
    if (depth > kMaxNesting) {
      return Error(line_, absl::StrCat("brackets are nested more than ",
                                       kMaxNesting, " deep"));
    }
    if (++values_ > kMaxValues) {
      return Error(line_,
                   absl::StrCat("there are more than ", kMaxValues, " values"));
    }
    if (Take('{')) return ParseFields(node, '}', depth + 1);
    if (Take('<')) return ParseFields(node, '>', depth + 1);
    if (Take('[')) return ParseList(node, depth + 1);
    if (AtQuote()) {
      node.kind = Kind::kQuoted;
      FERRY_ASSIGN_OR_RETURN(node.text, ParseString());
      if (Peek() == ':' && !in_list) {
        return Error(node.line, absl::StrCat("a comma is missing after ",
                                             Quote(node.name), "; add it"));
      }
      return absl::OkStatus();
    }
    if (NextWord().empty()) {
      return Unexpected(
          in_list ? "a value" : absl::StrCat("a value for ", Quote(node.name)));
    }
    node.kind = Kind::kBare;
    node.text = ParseBare(in_list);
    if (Peek() == ':' && !in_list) {
      return Error(
          node.line,
          absl::StrCat(Quote(node.name),
                       " has no value; if it is a section, put its fields in "
                       "braces: name { field: value }"));
    }
    return absl::OkStatus();
  }

  absl::Status ParseList(SyntaxNode& list, int depth) {
    list.kind = Kind::kList;
    while (!Take(']')) {
      if (Peek() == '\0') return Unclosed(list, ']');
      SyntaxNode& element = list.children.emplace_back();
      element.line = line_;
      FERRY_RETURN_IF_ERROR(ParseValue(element, depth, /*in_list=*/true));
      if (!Take(',') && Peek() != ']' && Peek() != '\0') {
        return Unexpected("\",\" or \"]\"");
      }
    }
    return absl::OkStatus();
  }

  // Up to and including `closer`, which is '\0' for the end of the text.
  absl::Status ParseFields(SyntaxNode& section, char closer, int depth) {
    while (!Take(closer)) {
      if (Peek() == '\0') return Unclosed(section, closer);
      SyntaxNode& field = section.children.emplace_back();
      field.line = line_;
      if (AtQuote()) {
        FERRY_ASSIGN_OR_RETURN(field.name, ParseString());
      } else if (NextWord().empty()) {
        return Unexpected(
            "a field's name (the formats are text proto and JSON)");
      } else {
        field.name = NextWord();
        Advance(field.name.size());
      }
      if (!Take(':') && !absl::StrContains("{<[", Peek())) {
        return Unexpected(
            absl::StrCat("\":\" or \"{\" after ", Quote(field.name)));
      }
      FERRY_RETURN_IF_ERROR(ParseValue(field, depth, /*in_list=*/false));
      if (!Take(',')) Take(';');
    }
    return absl::OkStatus();
  }

  absl::string_view rest_;
  absl::string_view source_;
  int line_ = 1;
  int values_ = 0;
};

}  // namespace

absl::StatusOr<SyntaxTree> ParseSyntax(absl::string_view text,
                                       absl::string_view source) {
  const std::string lines =
      absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}});
  return Parser(lines, source).Parse();
}

}  // namespace ferry::internal
