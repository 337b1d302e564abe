#ifndef FERRY_TESTS_RUNTIME_SCRATCH_H_
#define FERRY_TESTS_RUNTIME_SCRATCH_H_

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace ferry::testing {

// A path in a folder that is new for each test case.
std::string ScratchPath(absl::string_view name);

// Writes a file there, and returns its path.
std::string WriteScratch(absl::string_view name, absl::string_view content);

// Empty if the file cannot be read.
std::string Contents(const std::string& path);

// The names in a folder, hidden ones too, in order.
std::vector<std::string> ListFolder(const std::string& path);

}  // namespace ferry::testing

#define FERRY_EXPECT_CONTAINS(text, part)                        \
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, std::string(part), \
                      std::string(text))
#define FERRY_EXPECT_LACKS(text, part)                              \
  EXPECT_PRED_FORMAT2(::testing::IsNotSubstring, std::string(part), \
                      std::string(text))

#endif  // FERRY_TESTS_RUNTIME_SCRATCH_H_
