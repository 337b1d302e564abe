#ifndef FERRY_TESTS_SUPPORT_STATUS_MATCHERS_H_
#define FERRY_TESTS_SUPPORT_STATUS_MATCHERS_H_

#include <ostream>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/memory/base/status_macros.h"
#include "gtest/gtest.h"

namespace ferry::testing {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

::testing::AssertionResult CheckOk(const absl::Status& status);

// Ends the program, naming the error.
[[noreturn]] void DieOf(const absl::Status& status);

// The value, where an assertion cannot return: in constructors and helpers.
template <typename T>
T ValueOrDie(absl::StatusOr<T> result) {
  if (!result.ok()) DieOf(result.status());
  return *std::move(result);
}

// Matches a Status or StatusOr with this code whose message contains `text`:
//   EXPECT_THAT(pool.Allocate(n), FailsWith(kResourceExhausted, "limit"));
// EXPECT_THAT is in gmock/gmock.h; FERRY_EXPECT_ERROR compiles faster.
class FailsWith {
 public:
  using is_gtest_matcher = void;

  explicit FailsWith(absl::StatusCode code, std::string text = "")
      : code_(code), text_(std::move(text)) {}

  ::testing::AssertionResult Check(const absl::Status& status) const;

  template <typename T>
  bool MatchAndExplain(const T& result, std::ostream* out) const {
    if (out != nullptr) *out << "whose status is " << StatusOf(result);
    return static_cast<bool>(Check(StatusOf(result)));
  }
  void DescribeTo(std::ostream* out) const;
  void DescribeNegationTo(std::ostream* out) const;

 private:
  absl::StatusCode code_;
  std::string text_;
};

}  // namespace ferry::testing

// These take a Status or a StatusOr.
#define FERRY_ASSERT_OK(...) \
  ASSERT_TRUE(               \
      ::ferry::testing::CheckOk(::ferry::testing::StatusOf((__VA_ARGS__))))
#define FERRY_EXPECT_OK(...) \
  EXPECT_TRUE(               \
      ::ferry::testing::CheckOk(::ferry::testing::StatusOf((__VA_ARGS__))))

// FERRY_EXPECT_ERROR(pool.Allocate(n), kResourceExhausted, "limit");
#define FERRY_EXPECT_ERROR(result, code, text)                            \
  EXPECT_TRUE(::ferry::testing::FailsWith(::absl::StatusCode::code, text) \
                  .Check(::ferry::testing::StatusOf((result))))

#define FERRY_ASSERT_OK_AND_ASSIGN(lhs, ...) \
  FERRY_INTERNAL_ASSERT_AND_ASSIGN(          \
      FERRY_INTERNAL_CONCAT(ferry_result_, __LINE__), lhs, __VA_ARGS__)

// NOLINTBEGIN(bugprone-macro-parentheses): `lhs` may be a declaration.
#define FERRY_INTERNAL_ASSERT_AND_ASSIGN(result, lhs, ...)                 \
  auto result = (__VA_ARGS__);                                             \
  ASSERT_TRUE(::ferry::testing::CheckOk(result.status())) << #__VA_ARGS__; \
  lhs = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)

#endif  // FERRY_TESTS_SUPPORT_STATUS_MATCHERS_H_
