// The part of message_io.h that reads.

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/runtime/io/encoding.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/io/text_reader.h"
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

// The path of a field that the schema lacks, if `message` has one.
std::optional<std::string> FindUnknownField(const Message& message,
                                            absl::string_view path) {
  const Reflection& access = *message.GetReflection();
  const auto& unknown = access.GetUnknownFields(message);
  if (!unknown.empty()) {
    return JoinPath(path, absl::StrCat("#", unknown.field(0).number()));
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
          JoinPath(path, field->name()));
      if (found.has_value()) return found;
    }
  }
  return std::nullopt;
}

// Whether `bytes` are a binary `type` whose strings are all UTF-8. If a string
// is not, `bad_string` gets its path. Protobuf's parser would refuse it too,
// but it would say why only in a log line on standard error.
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
    if (field->type() == FieldDescriptor::TYPE_STRING &&
        RepairUtf8(value) != value) {
      bad_string = JoinPath(path, field->name());
      return false;
    }
    if (field->message_type() != nullptr &&
        !IsWellFormed(value, *field->message_type(),
                      JoinPath(path, field->name()), bad_string)) {
      return false;
    }
  }
  return true;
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
  // A short binary message can pass for text, so each format gets its turn.
  const absl::StatusOr<std::string> text = DecodeText(content, source);
  absl::Status text_status;
  if (text.ok()) {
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
  if (text.ok()) return text_status;
  if (!bad_string.empty()) {
    return map.Error(bad_string,
                     "the value is not valid UTF-8; check that this is the "
                     "right file, and that it is not damaged");
  }
  if (!is_binary) {
    return absl::InvalidArgumentError(absl::StrCat(
        text.status().message(), ", and it is neither text nor a whole binary ",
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
