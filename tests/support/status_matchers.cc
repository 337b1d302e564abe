#include "ferry/tests/support/status_matchers.h"

#include <cstdio>
#include <cstdlib>
#include <ostream>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "gtest/gtest.h"

namespace ferry::testing {

::testing::AssertionResult CheckOk(const absl::Status& status) {
  if (status.ok()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << status;
}

void DieOf(const absl::Status& status) {
  ADD_FAILURE() << status;
  (void)std::fflush(nullptr);
  std::abort();
}

::testing::AssertionResult FailsWith::Check(const absl::Status& status) const {
  if (status.code() == code_ && absl::StrContains(status.message(), text_)) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure()
         << "wanted " << code_ << " with \"" << text_ << "\", got " << status;
}

void FailsWith::DescribeTo(std::ostream* out) const {
  *out << "is " << code_ << " with \"" << text_ << "\"";
}

void FailsWith::DescribeNegationTo(std::ostream* out) const {
  *out << "is not " << code_ << " with \"" << text_ << "\"";
}

}  // namespace ferry::testing
