// The part of message_io.h that prints.

#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "ferry/runtime/io/message_io.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "google/protobuf/text_format.h"
#include "nlohmann/json.hpp"

namespace ferry::internal {
namespace {

using ::google::protobuf::FieldDescriptor;
using ::google::protobuf::Message;
using ::google::protobuf::Reflection;
using ::google::protobuf::TextFormat;
using Json = nlohmann::ordered_json;

std::string Dump(const Json& json) {
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

std::string ValueText(const Message& message, const FieldDescriptor* field) {
  std::string text;
  TextFormat::PrintFieldValueToString(message, field, -1, &text);
  return text;
}

// In the schemas that are printed, only messages and strings are repeated.
Json ToJson(const Message& message, Unset unset) {
  const Reflection& access = *message.GetReflection();
  Json object = Json::object();
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const FieldDescriptor* field = message.GetDescriptor()->field(i);
    if (unset == Unset::kOmitted && !field->is_repeated() &&
        !access.HasField(message, field)) {
      continue;
    }
    Json& value = object[std::string(field->name())];
    if (field->is_repeated()) {
      value = Json::array();
      for (int j = 0; j < access.FieldSize(message, field); ++j) {
        value.push_back(
            field->message_type() != nullptr
                ? ToJson(access.GetRepeatedMessage(message, field, j), unset)
                : Json(access.GetRepeatedString(message, field, j)));
      }
    } else if (field->message_type() != nullptr) {
      value = ToJson(access.GetMessage(message, field), unset);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_STRING) {
      value = access.GetString(message, field);
    } else if (field->enum_type() != nullptr) {
      value = ValueText(message, field);
    } else if (Json number =
                   Json::parse(ValueText(message, field), nullptr, false);
               !number.is_discarded()) {  // JSON has no NaN, so that is null.
      value = number;
    }
  }
  return object;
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
    } else if (ValueText(message, field) == ValueText(defaults, field)) {
      access.ClearField(&message, field);
    }
  }
}

std::string MessageToJson(const Message& message, Unset unset) {
  return Dump(ToJson(message, unset));
}

std::string MessageToText(const Message& message) {
  TextFormat::Printer printer;
  printer.SetUseUtf8StringEscaping(true);
  std::string text;
  printer.PrintToString(message, &text);
  return text;
}

std::string JsonString(absl::string_view text) {
  return Dump(std::string(text));
}

std::string RepairUtf8(absl::string_view text) {
  return Json::parse(JsonString(text)).get<std::string>();
}

}  // namespace ferry::internal
