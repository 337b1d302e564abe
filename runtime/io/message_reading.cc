// The part of message_io.h that reads messages in.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/io/spelling.h"
#include "ferry/runtime/io/syntax.h"
#include "ferry/runtime/io/utf8.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "google/protobuf/unknown_field_set.h"

namespace ferry::internal {
namespace {

using ::google::protobuf::Descriptor;
using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;
using ::google::protobuf::Reflection;
using ::google::protobuf::UnknownField;
using Kind = SyntaxNode::Kind;

std::string Join(absl::string_view path, absl::string_view name) {
  return absl::StrCat(path, path.empty() ? "" : ".", name);
}

const FieldDescriptor* FindField(const Descriptor& type,
                                 absl::string_view name) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    if (field->name() == name || field->json_name() == name) return field;
  }
  return nullptr;
}

// Every path under `type` that ends in `name`. No schema here is recursive.
void FindPaths(const Descriptor& type, absl::string_view path,
               absl::string_view name, std::vector<std::string>& paths) {
  if (const FieldDescriptor* field = FindField(type, name)) {
    paths.push_back(Join(path, field->name()));
  }
  for (int i = 0; i < type.field_count(); ++i) {
    if (const Descriptor* inner = type.field(i)->message_type()) {
      FindPaths(*inner, Join(path, type.field(i)->name()), name, paths);
    }
  }
}

// Also "2.0" and "1e3", as JSON writers print them, and "0x10".
template <typename T>
std::optional<T> ParseInteger(absl::string_view text) {
  T value = 0;
  if (absl::StartsWithIgnoreCase(text, "0x")) {
    return absl::SimpleHexAtoi(text, &value) ? std::optional(value)
                                             : std::nullopt;
  }
  // The text format reads "010" as 8, and its writer may have meant 10.
  if (text.size() > 2 && text[0] == '0' && absl::ascii_isdigit(text[1])) {
    return std::nullopt;
  }
  if (absl::SimpleAtoi(text, &value)) return value;
  constexpr double kLargestExact = 9007199254740992.0;
  double real = 0;
  if (!absl::SimpleAtod(text, &real) || real != std::floor(real) ||
      std::abs(real) > kLargestExact ||
      !std::in_range<T>(static_cast<int64_t>(real))) {
    return std::nullopt;
  }
  return static_cast<T>(real);
}

// Puts a syntax tree's values into a message.
class Binder {
 public:
  Binder(const Descriptor& root, bool is_json, const ReadOptions& options,
         SourceMap& map)
      : root_(root), is_json_(is_json), options_(options), map_(map) {}

  absl::Status BindSection(const SyntaxNode& section, const std::string& path,
                           Message& message) {
    const Descriptor& type = *message.GetDescriptor();
    for (const SyntaxNode& node : section.children) {
      const FieldDescriptor* field = FindField(type, node.name);
      if (field == nullptr) {
        if (options_.skip_unknown_fields) continue;
        return NoSuchField(node, path, type);
      }
      if (is_json_ && node.kind == Kind::kBare &&
          (node.text == "null" || node.text == "None")) {
        continue;
      }
      const std::string field_path = Join(path, field->name());
      if (!field->is_repeated()) {
        FERRY_RETURN_IF_ERROR(BindValue(node, field_path, *field, message));
        continue;
      }
      const bool is_list = node.kind == Kind::kList;
      for (size_t i = 0; i < (is_list ? node.children.size() : 1); ++i) {
        const int index = message.GetReflection()->FieldSize(message, field);
        FERRY_RETURN_IF_ERROR(BindValue(
            is_list ? node.children[i] : node,
            absl::StrCat(field_path, "[", index, "]"), *field, message));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status NoSuchField(const SyntaxNode& node, const std::string& path,
                           const Descriptor& type) const {
    std::vector<std::string> names;
    names.reserve(type.field_count());
    for (int i = 0; i < type.field_count(); ++i) {
      names.emplace_back(type.field(i)->name());
    }
    std::string remedy = SuggestName(node.name, names);
    std::vector<std::string> elsewhere;
    FindPaths(root_, "", node.name, elsewhere);
    const size_t dot = node.name.find('.');
    if (dot != std::string::npos && FindField(type, node.name.substr(0, dot))) {
      remedy = absl::StrCat("a field goes inside its section's braces: ",
                            node.name.substr(0, dot), " { ... }");
    } else if (elsewhere.size() == 1 && !NearestName(node.name, names)) {
      remedy = absl::StrCat("did you mean ", elsewhere[0], "?");
    }
    return absl::InvalidArgumentError(absl::StrCat(
        map_.source, ":", node.line, ": unknown field ", Quote(node.name),
        path.empty() ? "" : " in ", path, "; ", remedy));
  }

  absl::Status BindValue(const SyntaxNode& node, const std::string& path,
                         const FieldDescriptor& field, Message& message) {
    const int earlier_line = std::exchange(map_.lines[path], node.line);
    if (earlier_line != 0) {
      return map_.Error(path, absl::StrCat("already given on line ",
                                           earlier_line, "; keep only one"));
    }
    if (field.cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
      if (node.kind != Kind::kSection) {
        return map_.Error(path, absl::StrCat("this is a section; write ",
                                             field.name(), " { ... }"));
      }
      const Reflection& access = *message.GetReflection();
      return BindSection(node, path,
                         field.is_repeated()
                             ? *access.AddMessage(&message, &field)
                             : *access.MutableMessage(&message, &field));
    }
    if (node.kind == Kind::kSection || node.kind == Kind::kList) {
      return map_.Error(path, "this takes one value; remove the brackets");
    }
    const absl::Status status = BindScalar(node, field, message);
    return status.ok() ? status : map_.Error(path, status.message());
  }

  template <typename T>
  using Setter = void (Reflection::*)(Message*, const FieldDescriptor*,
                                      T) const;

  absl::Status BindScalar(const SyntaxNode& node, const FieldDescriptor& field,
                          Message& message) const {
    const absl::string_view text = absl::StripAsciiWhitespace(node.text);
    const auto store = [&]<typename T>(T value, Setter<T> set, Setter<T> add) {
      (message.GetReflection()->*(field.is_repeated() ? add : set))(
          &message, &field, std::move(value));
      return absl::OkStatus();
    };
    const auto refuse = [&](const auto&... why) {
      return absl::InvalidArgumentError(absl::StrCat(Quote(text), why...));
    };
    const auto integer = [&]<typename T>(Setter<T> set, Setter<T> add) {
      const std::optional<T> value = ParseInteger<T>(text);
      if (value.has_value()) return store(*value, set, add);
      return refuse(" is not a whole number from ",
                    std::numeric_limits<T>::min(), " to ",
                    std::numeric_limits<T>::max(),
                    "; write plain digits, with no leading zero");
    };
    switch (field.cpp_type()) {
      case FieldDescriptor::CPPTYPE_INT32:
        return integer(&Reflection::SetInt32, &Reflection::AddInt32);
      case FieldDescriptor::CPPTYPE_INT64:
        return integer(&Reflection::SetInt64, &Reflection::AddInt64);
      case FieldDescriptor::CPPTYPE_UINT32:
        return integer(&Reflection::SetUInt32, &Reflection::AddUInt32);
      case FieldDescriptor::CPPTYPE_UINT64:
        return integer(&Reflection::SetUInt64, &Reflection::AddUInt64);
      case FieldDescriptor::CPPTYPE_DOUBLE: {
        double value = 0;
        if (!absl::SimpleAtod(text, &value) || !std::isfinite(value)) {
          return refuse(" is not a number; write one like 1.5");
        }
        return store(value, &Reflection::SetDouble, &Reflection::AddDouble);
      }
      case FieldDescriptor::CPPTYPE_BOOL: {
        bool value = false;
        if (!absl::SimpleAtob(text, &value)) {
          return refuse(" is not a truth value; write true or false");
        }
        return store(value, &Reflection::SetBool, &Reflection::AddBool);
      }
      case FieldDescriptor::CPPTYPE_ENUM: {
        std::vector<std::string> names;
        for (int i = 0; i < field.enum_type()->value_count(); ++i) {
          const auto& value = *field.enum_type()->value(i);
          if (absl::EqualsIgnoreCase(text, value.name()) ||
              text == absl::StrCat(value.number())) {
            return store(value.number(), &Reflection::SetEnumValue,
                         &Reflection::AddEnumValue);
          }
          names.emplace_back(value.name());
        }
        return refuse(" is not a known value; ", SuggestName(text, names));
      }
      case FieldDescriptor::CPPTYPE_STRING: {
        std::string value = node.text;
        if (node.kind == Kind::kBare) {
          // A script that writes JSON gives a size as a number of bytes.
          const std::optional<int64_t> number = ParseInteger<int64_t>(text);
          if (!is_json_ || !number.has_value()) {
            return absl::InvalidArgumentError(
                absl::StrCat("the value needs quotes; write ", Quote(text)));
          }
          value = absl::StrCat(*number);
        }
        if (!IsUtf8(value)) {
          return absl::InvalidArgumentError(
              "the value is not valid UTF-8; save the file as UTF-8");
        }
        return store.template operator()<std::string>(
            std::move(value), &Reflection::SetString, &Reflection::AddString);
      }
      default:
        return absl::UnimplementedError("no schema has a field of this type");
    }
  }

  const Descriptor& root_;
  bool is_json_;
  const ReadOptions& options_;
  SourceMap& map_;
};

// The path of a field that the schema lacks, if `message` has one.
std::optional<std::string> FindUnknownField(const Message& message,
                                            absl::string_view path) {
  const Reflection& access = *message.GetReflection();
  const auto& unknown = access.GetUnknownFields(message);
  if (!unknown.empty()) {
    return Join(path, absl::StrCat("#", unknown.field(0).number()));
  }
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->message_type() == nullptr) continue;
    const bool repeated = field->is_repeated();
    for (int i = 0; i < (repeated ? access.FieldSize(message, field) : 1);
         ++i) {
      std::optional<std::string> found = FindUnknownField(
          repeated ? access.GetRepeatedMessage(message, field, i)
                   : access.GetMessage(message, field),
          Join(path, field->name()));
      if (found.has_value()) return found;
    }
  }
  return std::nullopt;
}

absl::Status ReadText(absl::string_view text, const ReadOptions& options,
                      Message& message, SourceMap& map) {
  FERRY_ASSIGN_OR_RETURN(const SyntaxTree tree, ParseSyntax(text, map.source));
  const SyntaxNode* top = &tree.root;
  for (const SyntaxNode& node : tree.root.children) {
    if (!options.within.empty() && node.name == options.within &&
        node.kind == Kind::kSection) {
      top = &node;
    }
  }
  return Binder(*message.GetDescriptor(), tree.is_json, options, map)
      .BindSection(*top, "", message);
}

// Whether `bytes` are a binary `type` whose strings are all UTF-8. If a string
// is not, `bad_string` gets its path. Protobuf's parser would refuse it too,
// but only with a line of its own on standard error.
bool IsWellFormed(absl::string_view bytes, const Descriptor& type,
                  absl::string_view path, std::string& bad_string) {
  google::protobuf::UnknownFieldSet fields;
  if (!fields.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return false;
  }
  for (int i = 0; i < fields.field_count(); ++i) {
    const UnknownField& given = fields.field(i);
    const FieldDescriptor* field = type.FindFieldByNumber(given.number());
    if (field == nullptr ||
        given.type() != UnknownField::TYPE_LENGTH_DELIMITED) {
      continue;
    }
    const absl::string_view value = given.length_delimited();
    if (field->type() == FieldDescriptor::TYPE_STRING && !IsUtf8(value)) {
      bad_string = Join(path, field->name());
      return false;
    }
    if (field->message_type() != nullptr &&
        !IsWellFormed(value, *field->message_type(), Join(path, field->name()),
                      bad_string)) {
      return false;
    }
  }
  return true;
}

// Explains why a file that starts as text was not taken for text. A binary
// message has a control character among its first few bytes.
absl::Status RefuseStrayControl(absl::string_view content,
                                absl::string_view source) {
  const auto stray =
      std::find_if(content.begin(), content.end(), IsStrayControl);
  if (stray == content.end() ||
      (stray - content.begin() < 16 && *stray != '\x1B')) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s:%d: found the control character 0x%02X; remove it, and any terminal "
      "colour codes",
      source, 1 + std::count(content.begin(), stray, '\n'), *stray));
}

}  // namespace

absl::Status SourceMap::Error(absl::string_view path,
                              absl::string_view problem) const {
  std::string place = source;
  for (absl::string_view outer = path; !outer.empty();) {
    if (const auto found = lines.find(std::string(outer));
        found != lines.end()) {
      absl::StrAppend(&place, ":", found->second);
      break;
    }
    const size_t dot = outer.rfind('.');
    outer = outer.substr(0, dot == absl::string_view::npos ? 0 : dot);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(place, ": ", path, ": ", problem));
}

absl::StatusOr<SourceMap> ReadMessage(absl::string_view content,
                                      absl::string_view source,
                                      Message& message,
                                      const ReadOptions& options) {
  SourceMap map{.source = std::string(source)};
  // A short binary message can pass for text, so each form gets its turn.
  const std::optional<std::string> text = DecodeText(content);
  absl::Status text_status;
  if (text.has_value()) {
    text_status = ReadText(*text, options, message, map);
    if (text_status.ok()) return map;
    map.lines.clear();
  }
  std::string bad_string;
  const bool is_binary =
      IsWellFormed(content, *message.GetDescriptor(), "", bad_string) &&
      message.ParseFromArray(content.data(), static_cast<int>(content.size()));
  absl::Status known = RefuseUnknownFields(message, map);
  if (is_binary && known.ok()) return map;
  if (text.has_value()) return text_status;
  if (!bad_string.empty()) {
    return map.Error(bad_string,
                     "the value is not valid UTF-8; check that this is the "
                     "right file, and that it is not damaged");
  }
  if (!is_binary) {
    FERRY_RETURN_IF_ERROR(RefuseStrayControl(content, source));
    return absl::InvalidArgumentError(absl::StrCat(
        source, ": neither text nor a whole binary ",
        message.GetDescriptor()->full_name(),
        "; check that it is the right file, and that it was not cut short"));
  }
  if (options.skip_unknown_fields) return map;
  return known;
}

absl::Status RefuseUnknownFields(const Message& message, const SourceMap& map) {
  const std::optional<std::string> path = FindUnknownField(message, "");
  if (!path.has_value()) return absl::OkStatus();
  return map.Error(*path, absl::StrCat(message.GetDescriptor()->full_name(),
                                       " has no such field; this is another "
                                       "kind of file, or needs a later Ferry"));
}

}  // namespace ferry::internal
