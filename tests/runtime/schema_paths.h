#ifndef FERRY_TESTS_RUNTIME_SCHEMA_PATHS_H_
#define FERRY_TESTS_RUNTIME_SCHEMA_PATHS_H_

#include <map>
#include <string>

#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"

namespace ferry::testing {

// Every field that holds a value, by paths like "loader.fields.name".
inline std::map<std::string, const google::protobuf::FieldDescriptor*>
LeafFields(const google::protobuf::Descriptor& type,
           const std::string& prefix = "") {
  std::map<std::string, const google::protobuf::FieldDescriptor*> leaves;
  for (int i = 0; i < type.field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = type.field(i);
    const std::string path = absl::StrCat(prefix, field->name());
    if (field->message_type() == nullptr) {
      leaves[path] = field;
    } else {
      leaves.merge(LeafFields(*field->message_type(), path + "."));
    }
  }
  return leaves;
}

}  // namespace ferry::testing

#endif  // FERRY_TESTS_RUNTIME_SCHEMA_PATHS_H_
