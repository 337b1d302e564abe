// The part of message_io.h that writes messages out.

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/io/utf8.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"

namespace ferry::internal {
namespace {

using ::google::protobuf::Descriptor;
using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;
using ::google::protobuf::Reflection;

void AppendJson(const Message& message, int depth, std::string& out);

// `index` is -1 for a field that is not repeated.
void AppendJsonValue(const Message& message, const FieldDescriptor& field,
                     int index, int depth, std::string& out) {
  const Reflection& access = *message.GetReflection();
  if (field.message_type() != nullptr) {
    AppendJson(index < 0 ? access.GetMessage(message, &field)
                         : access.GetRepeatedMessage(message, &field, index),
               depth, out);
    return;
  }
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
    AppendJsonString(index < 0
                         ? access.GetString(message, &field)
                         : access.GetRepeatedString(message, &field, index),
                     out);
    return;
  }
  std::string text;
  google::protobuf::TextFormat::PrintFieldValueToString(message, &field, index,
                                                        &text);
  if (field.enum_type() != nullptr) {
    AppendJsonString(text, out);
  } else {
    out += text;
  }
}

void AppendJson(const Message& message, int depth, std::string& out) {
  const auto new_line = [&](int level) {
    absl::StrAppendFormat(&out, "\n%*s", 2 * level, "");
  };
  const Descriptor& type = *message.GetDescriptor();
  out += '{';
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor& field = *type.field(i);
    if (i > 0) out += ',';
    new_line(depth + 1);
    absl::StrAppend(&out, "\"", field.name(), "\": ");
    if (!field.is_repeated()) {
      AppendJsonValue(message, field, -1, depth + 1, out);
      continue;
    }
    const int count = message.GetReflection()->FieldSize(message, &field);
    out += '[';
    for (int index = 0; index < count; ++index) {
      if (index > 0) out += ',';
      new_line(depth + 2);
      AppendJsonValue(message, field, index, depth + 2, out);
    }
    if (count > 0) new_line(depth + 1);
    out += ']';
  }
  new_line(depth);
  out += '}';
}

}  // namespace

void ClearFieldsEqualTo(const Message& defaults, Message& message) {
  const Reflection& access = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  access.ListFields(message, &fields);
  for (const FieldDescriptor* field : fields) {
    if (field->is_repeated() || !access.HasField(defaults, field)) continue;
    if (field->message_type() != nullptr) {
      Message& section = *access.MutableMessage(&message, field);
      ClearFieldsEqualTo(access.GetMessage(defaults, field), section);
      if (section.ByteSizeLong() == 0) access.ClearField(&message, field);
      continue;
    }
    std::string given;
    std::string usual;
    AppendJsonValue(message, *field, -1, 0, given);
    AppendJsonValue(defaults, *field, -1, 0, usual);
    if (given == usual) access.ClearField(&message, field);
  }
}

std::string MessageToJson(const Message& message) {
  std::string json;
  AppendJson(message, 0, json);
  return json;
}

std::string MessageToText(const Message& message) {
  google::protobuf::TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  printer.SetUseShortRepeatedPrimitives(true);
  std::string text;
  printer.PrintToString(message, &text);
  return text;
}

}  // namespace ferry::internal
