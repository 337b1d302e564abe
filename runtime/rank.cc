#include "ferry/runtime/rank.h"

#include <array>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {
namespace {

struct Launcher {
  const char* rank;
  const char* world_size;
};

// The innermost launcher comes first, because Slurm often starts torchrun.
constexpr std::array<Launcher, 4> kLaunchers = {{
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_NTASKS"},
}};

std::optional<int> NumberIn(const char* variable) {
  const char* text = std::getenv(variable);
  int number = 0;
  if (text == nullptr || !absl::SimpleAtoi(text, &number) || number < 0) {
    return std::nullopt;
  }
  return number;
}

}  // namespace

std::optional<int> LauncherRank() {
  for (const Launcher& launcher : kLaunchers) {
    const std::optional<int> rank = NumberIn(launcher.rank);
    if (rank.has_value() && (rank > 0 || NumberIn(launcher.world_size) > 1)) {
      return rank;
    }
  }
  return std::nullopt;
}

std::string PathForRank(absl::string_view path, std::optional<int> rank) {
  if (path.empty() || !rank.has_value() || absl::StrContains(path, "{rank}")) {
    return absl::StrReplaceAll(path,
                               {{"{rank}", absl::StrCat(rank.value_or(0))}});
  }
  const size_t name = path.rfind('/') + 1;
  size_t extension = path.rfind('.');
  if (extension == absl::string_view::npos || extension <= name) {
    extension = path.size();
  }
  return absl::StrCat(path.substr(0, extension), ".rank", *rank,
                      path.substr(extension));
}

}  // namespace ferry::internal
