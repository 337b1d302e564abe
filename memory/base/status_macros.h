#ifndef FERRY_MEMORY_BASE_STATUS_MACROS_H_
#define FERRY_MEMORY_BASE_STATUS_MACROS_H_

#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace ferry {

// Returns `status` with "<context>: " before its message. OK stays OK.
inline absl::Status Annotate(const absl::Status& status,
                             absl::string_view context) {
  if (status.ok()) return status;
  return absl::Status(status.code(),
                      absl::StrCat(context, ": ", status.message()));
}

}  // namespace ferry

// Returns from the enclosing function if the absl::Status is an error.
#define FERRY_RETURN_IF_ERROR(...)               \
  do {                                           \
    ::absl::Status ferry_status = (__VA_ARGS__); \
    if (!ferry_status.ok()) [[unlikely]] {       \
      return ferry_status;                       \
    }                                            \
  } while (false)

// Assigns the value of an absl::StatusOr to `lhs`, which may be a declaration,
// or returns its error from the enclosing function.
#define FERRY_ASSIGN_OR_RETURN(lhs, ...)                                     \
  FERRY_INTERNAL_ASSIGN(FERRY_INTERNAL_CONCAT(ferry_result_, __LINE__), lhs, \
                        __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `lhs` may be a declaration.
#define FERRY_INTERNAL_ASSIGN(result, lhs, ...) \
  auto result = (__VA_ARGS__);                  \
  if (!result.ok()) [[unlikely]] {              \
    return std::move(result).status();          \
  }                                             \
  lhs = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#define FERRY_INTERNAL_CONCAT(a, b) FERRY_INTERNAL_CONCAT_EXPANDED(a, b)
#define FERRY_INTERNAL_CONCAT_EXPANDED(a, b) a##b

#endif  // FERRY_MEMORY_BASE_STATUS_MACROS_H_
