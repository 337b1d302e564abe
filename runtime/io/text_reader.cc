#include "ferry/runtime/io/text_reader.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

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
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/io/spelling.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/tokenizer.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"

namespace ferry::internal {
namespace {

using ::google::protobuf::Descriptor;
using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;
using ::google::protobuf::io::Tokenizer;

constexpr int kMaxNesting = 32;
constexpr size_t kMaxValues = 1 << 22;

// Without a collector, protobuf would log each error.
struct Errors final : google::protobuf::io::ErrorCollector {
  void RecordError(int, int, absl::string_view) override { any = true; }
  bool any = false;
};

const FieldDescriptor* FindField(const Descriptor& type,
                                 absl::string_view name) {
  const FieldDescriptor* field = type.FindFieldByName(name);
  return field != nullptr ? field : type.FindFieldByCamelcaseName(name);
}

// Every path under `type` that ends in `name`. No schema here is recursive.
void FindPaths(const Descriptor& type, absl::string_view path,
               absl::string_view name, std::vector<std::string>& paths) {
  if (FindField(type, name) != nullptr) paths.push_back(JoinPath(path, name));
  for (int i = 0; i < type.field_count(); ++i) {
    if (const Descriptor* inner = type.field(i)->message_type()) {
      FindPaths(*inner, JoinPath(path, type.field(i)->name()), name, paths);
    }
  }
}

// What to write in place of `name`, which `type` lacks.
std::string SuggestField(absl::string_view name, const Descriptor& type,
                         const Descriptor& root) {
  if (const auto* section = FindField(type, name.substr(0, name.find('.')))) {
    return absl::StrCat("a field goes inside its section's braces: ",
                        section->name(), " { ... }");
  }
  std::vector<std::string> names(type.field_count());
  for (int i = 0; i < type.field_count(); ++i) names[i] = type.field(i)->name();
  std::vector<std::string> elsewhere;
  FindPaths(root, "", name, elsewhere);
  return elsewhere.size() == 1 && !NearestName(name, names)
             ? absl::StrCat("did you mean ", elsewhere[0], "?")
             : SuggestName(name, names);
}

// A number as TextFormat reads it, or "" if `text` is not a finite number.
// JSON writers print whole numbers as "2.0" and "1e3" too. "010" is refused,
// because it would be octal and its writer may have meant 10.
std::string Number(absl::string_view text) {
  double value = 0;
  if (!absl::SimpleAtod(text, &value) || !std::isfinite(value) ||
      (text.size() > 2 && text[0] == '0' && absl::ascii_isdigit(text[1]))) {
    return "";
  }
  return value == std::floor(value) && std::abs(value) < 0x1p53
             ? absl::StrCat(static_cast<int64_t>(value))
             : std::string(text);
}

// Sets or adds a value that is not a message. Returns what is wrong, if
// anything.
std::string SetScalar(absl::string_view text, const FieldDescriptor& field,
                      Message& message) {
  const auto set = [&](absl::string_view literal) {
    Errors errors;
    google::protobuf::TextFormat::Parser parser;
    parser.RecordErrorsTo(&errors);
    return parser.ParseFieldValueFromString(literal, &field, &message) &&
           !errors.any;
  };
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    return RepairUtf8(text) == text &&
                   set(absl::StrCat("'", absl::CEscape(text), "'"))
               ? ""
               : "the value is not valid UTF-8; save the file as UTF-8";
  }
  text = absl::StripAsciiWhitespace(text);
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    bool value = false;
    if (absl::SimpleAtob(text, &value) && set(value ? "1" : "0")) return "";
    return Quote(text) + " is not a truth value; write true or false";
  }
  if (const auto* type = field.enum_type()) {
    std::vector<std::string> names;
    for (int i = 0; i < type->value_count(); ++i) {
      const std::string& name = names.emplace_back(type->value(i)->name());
      const bool matches = absl::EqualsIgnoreCase(text, name) ||
                           text == absl::StrCat(type->value(i)->number());
      if (matches && set(name)) return "";
    }
    return Quote(text) + " is not a known value; " + SuggestName(text, names);
  }
  if (set(Number(text))) return "";
  return absl::StrCat(
      Quote(text), " is not a ",
      field.cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE ? "" : "whole ",
      "number that fits ", field.type_name(),
      "; write plain digits, with no leading zero");
}

class Reader {
 public:
  Reader(absl::string_view text, const ReadOptions& options, Message& root,
         SourceMap& map)
      : rest_(text), options_(options), root_(root), map_(map) {}

  // With `search`, it reads only the section that `options.within` names.
  absl::Status Read(bool search) {
    is_json_ = Take('{');
    FERRY_RETURN_IF_ERROR(
        ReadFields(search ? nullptr : &root_, "", is_json_ ? '}' : '\0', 0));
    return Peek() == '\0' ? absl::OkStatus() : Expected("the end of the file");
  }

 private:
  // Where a value goes. With no `field`, it is checked for syntax and dropped.
  struct Target {
    Message* message;
    const FieldDescriptor* field;
    absl::string_view name;
    absl::string_view parent_path;
    int depth;
    bool in_list = false;
  };

  void Advance(size_t count) {
    const absl::string_view passed = rest_.substr(0, count);
    line_ += static_cast<int>(std::ranges::count(passed, '\n'));
    rest_.remove_prefix(passed.size());
  }

  bool At(absl::string_view text) const {
    return absl::StartsWith(rest_, text);
  }

  // Skips spaces and comments, and returns the next byte, or '\0' at the end.
  char Peek() {
    while (!rest_.empty()) {
      if (absl::ascii_isspace(rest_[0]) || At("\u00A0")) {
        Advance(CharacterLength(rest_));
      } else if (At("#") || At("//")) {
        Advance(rest_.find('\n'));
      } else if (At("/*") && absl::StrContains(rest_.substr(2), "*/")) {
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

  template <typename... Pieces>
  absl::Status Error(int line, const Pieces&... pieces) const {
    return absl::InvalidArgumentError(
        absl::StrCat(map_.source, ":", line, ": ", pieces...));
  }

  absl::Status Expected(absl::string_view what) const {
    if (At("`")) return Error(line_, "found a Markdown fence; remove it");
    if (At("/*")) return Error(line_, "this comment is never closed; add */");
    if (At("\u201C") || At("\u201D") || At("\u2018")) {
      return Error(line_, "found a curly quote; write a straight one (\")");
    }
    return Error(line_, "expected ", what, ", but found ",
                 rest_.empty()
                     ? "the end of the file"
                     : Quote(rest_.substr(0, rest_.find_first_of(" \n"))));
  }

  // A bare word, or the contents of one or more strings in a row.
  absl::StatusOr<std::string> ReadToken(absl::string_view what) {
    std::string text;
    if (!AtQuote()) {
      while (!rest_.empty() && !At("//") && !At("/*") &&
             (absl::ascii_isalnum(rest_[0]) ||
              absl::StrContains("_.+-~/", rest_[0]))) {
        text += rest_[0];
        Advance(1);
      }
      if (text.empty()) return Expected(what);
      return text;
    }
    while (AtQuote()) {
      google::protobuf::io::ArrayInputStream input(
          rest_.data(), static_cast<int>(rest_.size()));
      Errors errors;
      Tokenizer tokenizer(&input, &errors);
      tokenizer.Next();
      if (errors.any) {
        return Error(line_,
                     "a quote is not closed on its line, or an escape is "
                     "unknown; write a backslash as \\\\");
      }
      Tokenizer::ParseStringAppend(tokenizer.current().text, &text);
      Advance(tokenizer.current().text.size());
    }
    return text;
  }

  // Reads up to and including `closer`. With no `message`, it drops the fields.
  absl::Status ReadFields(Message* message, absl::string_view path, char closer,
                          int depth) {
    const int first_line = line_;
    while (!Take(closer)) {
      if (Peek() == '\0') {
        return Error(first_line, path.empty() ? "this bracket" : Quote(path),
                     " is never closed; was the file cut short?");
      }
      const int line = line_;
      FERRY_ASSIGN_OR_RETURN(
          const std::string name,
          ReadToken("a field's name (the formats are text proto and JSON)"));
      if (!Take(':') && !absl::StrContains("{<[", Peek())) {
        return Expected("\":\" or \"{\" after " + Quote(name));
      }
      const Descriptor* type = message ? message->GetDescriptor() : nullptr;
      const Target target = {message, type ? FindField(*type, name) : nullptr,
                             name, path, depth + 1};
      if (depth == 0 && !message && name == options_.within && Take('{')) {
        FERRY_RETURN_IF_ERROR(ReadFields(&root_, "", '}', 1));
      } else if (target.field && target.field->is_repeated() && Take('[')) {
        FERRY_RETURN_IF_ERROR(ReadList(target));
      } else {
        FERRY_RETURN_IF_ERROR(ReadValue(target, line));
      }
      if (type && !target.field && !options_.skip_unknown_fields) {
        return Error(line, "unknown field ", Quote(name),
                     path.empty() ? "" : " in ", path, "; ",
                     SuggestField(name, *type, *root_.GetDescriptor()));
      }
      if (!Take(',')) Take(';');
    }
    return absl::OkStatus();
  }

  absl::Status ReadList(Target target) {
    ++target.depth;
    target.in_list = true;
    while (!Take(']')) {
      FERRY_RETURN_IF_ERROR(ReadValue(target, line_));
      if (!Take(',') && Peek() != ']') return Expected("\",\" or \"]\"");
    }
    return absl::OkStatus();
  }

  absl::Status ReadValue(const Target& target, int line) {
    const auto& [message, field, name, parent_path, depth, in_list] = target;
    if (depth > kMaxNesting || map_.lines.size() > kMaxValues) {
      return Error(line_, "there are brackets nested more than ", kMaxNesting,
                   " deep, or more than ", kMaxValues, " values");
    }
    const char opener = Peek();
    const char closer = opener == '<' ? '>' : '}';
    const bool quoted = AtQuote();
    const absl::string_view start = rest_;
    const bool bracketed = Take('{') || Take('<') || Take('[');
    std::string text;
    if (!bracketed) {
      FERRY_ASSIGN_OR_RETURN(text, ReadToken("a value for " + Quote(name)));
      // The token was the next field's name, or has been joined to that name.
      if (Peek() == ':') {
        return quoted ? Error(line, "a comma is missing after ", Quote(name))
                      : Error(line, Quote(name),
                              " has no value; if it is a section, put its "
                              "fields in braces: name { field: value }");
      }
      const bool is_null = !quoted && (text == "null" || text == "None");
      if (is_json_ && is_null && !in_list) return absl::OkStatus();
    }
    if (field == nullptr) {
      if (!bracketed) return absl::OkStatus();
      return opener == '[' ? ReadList(target)
                           : ReadFields(nullptr, "", closer, depth);
    }

    const auto& access = *message->GetReflection();
    std::string path = JoinPath(parent_path, field->name());
    if (field->is_repeated()) {
      absl::StrAppend(&path, "[", access.FieldSize(*message, field), "]");
    }
    if (const int earlier = std::exchange(map_.lines[path], line)) {
      return map_.Error(path, absl::StrCat("already given on line ", earlier,
                                           "; keep only one"));
    }
    if (field->message_type() != nullptr) {
      if (!bracketed || opener == '[') {
        return map_.Error(
            path, absl::StrCat("this is a section; write ", name, " { ... }"));
      }
      return ReadFields(field->is_repeated()
                            ? access.AddMessage(message, field)
                            : access.MutableMessage(message, field),
                        path, closer, depth);
    }
    if (bracketed) {
      return map_.Error(path, "this takes one value; remove the brackets");
    }
    if (!quoted && field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      // A script that writes JSON gives a size as a number of bytes.
      text = is_json_ ? Number(text) : "";
      if (int64_t bytes = 0; !absl::SimpleAtoi(text, &bytes)) {
        return map_.Error(
            path, "the value needs quotes; write " + Quote(BareValue(start)));
      }
    }
    const std::string problem = SetScalar(text, *field, *message);
    return problem.empty() ? absl::OkStatus() : map_.Error(path, problem);
  }

  // All of an unquoted value such as "8 GB", less the next field's name.
  static absl::string_view BareValue(absl::string_view text) {
    size_t end = text.find_first_of("\n#;:{}");
    if (end < text.size() && absl::StrContains(":{", text[end])) {
      end = std::min(end, text.rfind(' ', text.find_last_not_of(' ', end - 1)));
    }
    return absl::StripSuffix(absl::StripAsciiWhitespace(text.substr(0, end)),
                             ",");
  }

  absl::string_view rest_;
  const ReadOptions& options_;
  Message& root_;
  SourceMap& map_;
  int line_ = 1;
  bool is_json_ = false;
};

}  // namespace

absl::Status ReadText(absl::string_view text, const ReadOptions& options,
                      Message& message, SourceMap& map) {
  // JSON's "\/" is the only one of its escapes that the tokenizer lacks.
  const std::string input =
      absl::StrReplaceAll(text, {{R"(\\)", R"(\\)"}, {R"(\/)", R"(\057)"}});
  if (!options.within.empty()) {
    FERRY_RETURN_IF_ERROR(
        Reader(input, options, message, map).Read(/*search=*/true));
    if (!map.lines.empty()) return absl::OkStatus();
  }
  return Reader(input, options, message, map).Read(/*search=*/false);
}

}  // namespace ferry::internal
