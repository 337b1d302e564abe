#include "ferry/tests/runtime/scratch.h"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "gtest/gtest.h"

namespace ferry::testing {

std::string ScratchPath(absl::string_view name) {
  const auto& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::string folder =
      absl::StrCat(::testing::TempDir(), getpid(), "-",
                   absl::StrReplaceAll(test.name(), {{"/", "-"}}));
  mkdir(folder.c_str(), 0777);
  return absl::StrCat(folder, "/", name);
}

std::string WriteScratch(absl::string_view name, absl::string_view content) {
  const std::string path = ScratchPath(name);
  std::ofstream(path, std::ios::binary) << content;
  return path;
}

std::string Contents(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::vector<std::string> ListFolder(const std::string& path) {
  std::vector<std::string> names;
  DIR* folder = opendir(path.c_str());
  if (folder == nullptr) return names;
  while (const dirent* entry = readdir(folder)) {
    const std::string name = entry->d_name;
    if (name != "." && name != "..") names.push_back(name);
  }
  closedir(folder);
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace ferry::testing
