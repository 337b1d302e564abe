#include "ferry/memory/base/launcher.h"

#include <glob.h>

#include <algorithm>
#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"

namespace ferry::internal {
namespace {

struct Variables {
  const char* rank;
  const char* world_size;
  const char* local_size;
};

// The innermost launcher comes first, because MPI can start torchrun.
constexpr std::array<Variables, 5> kLaunchers = {{
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},  // torchrun
    {"RANK", "WORLD_SIZE", "LOCAL_SIZE"},        // DeepSpeed
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE"},
    {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},  // MPICH and Intel MPI
}};

absl::string_view TextOf(const char* variable) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): Ferry never sets a variable.
  return absl::NullSafeStringView(std::getenv(variable));
}

std::optional<int> Number(absl::string_view text) {
  int number = 0;
  if (!absl::SimpleAtoi(text, &number) || number < 0) return std::nullopt;
  return number;
}

std::optional<int> NumberIn(const char* variable) {
  return Number(TextOf(variable));
}

std::optional<int> RankAmongPeers(const char* rank, const char* world_size) {
  const std::optional<int> number = NumberIn(rank);
  return number > 0 || NumberIn(world_size) > 1 ? number : std::nullopt;
}

// Slurm lists the task counts in the order of the nodes, as in "8(x2),4". If
// this node's place is unknown, the result is the largest count.
int SlurmTasksOnThisNode(const char* variable) {
  const std::optional<int> node = NumberIn("SLURM_NODEID");
  int largest = 0;
  int64_t nodes = 0;
  for (const absl::string_view entry : absl::StrSplit(TextOf(variable), ',')) {
    const std::pair<absl::string_view, absl::string_view> run =
        absl::StrSplit(absl::StripSuffix(entry, ")"), "(x");
    const int tasks = Number(run.first).value_or(0);
    nodes += Number(run.second).value_or(1);
    if (node.has_value() && *node < nodes) return tasks;
    largest = std::max(largest, tasks);
  }
  return largest;
}

// The device files are counted because CUDA_VISIBLE_DEVICES may show each rank
// only its own GPU.
int GpusOnHost(const std::string& root) {
  glob_t found = {};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): only GLOB_TILDE is.
  glob((root + "/dev/nvidia[0-9]*").c_str(), GLOB_NOSORT, nullptr, &found);
  const size_t count = found.gl_pathc;
  globfree(&found);
  return static_cast<int>(count);
}

// Lightning sets LOCAL_RANK and no local size. It sets WORLD_SIZE and NODE_RANK
// too, unless it spawns or forks its ranks.
Launch FromLocalRank(int local_rank, const std::string& root) {
  const std::optional<int> world = NumberIn("WORLD_SIZE");
  const int gpus = GpusOnHost(root);
  const int64_t node = NumberIn("NODE_RANK").value_or(0);
  const int64_t most = std::max<int64_t>(
      gpus > 0 ? std::min(gpus, world.value_or(gpus)) : world.value_or(1),
      int64_t{local_rank} + 1);
  Launch launch = {.local_ranks = static_cast<size_t>(most)};
  if (most > 1 || world > 1) {
    launch.rank = std::min<int64_t>(node * most + local_rank, INT_MAX);
  }
  return launch;
}

}  // namespace

Launch ReadLaunch(const std::string& root) {
  // Launchers nest, and one that starts a single process hides the others'
  // counts, so the largest count is taken.
  std::optional<int> rank;
  int reported = SlurmTasksOnThisNode("SLURM_STEP_TASKS_PER_NODE");
  for (const Variables& launcher : kLaunchers) {
    reported = std::max(reported, NumberIn(launcher.local_size).value_or(0));
    if (!rank) rank = RankAmongPeers(launcher.rank, launcher.world_size);
  }

  // Scripts that srun or mpirun starts often copy their numbers to LOCAL_RANK
  // and WORLD_SIZE. Otherwise these variables come from a launcher inside.
  const std::optional<int> world = NumberIn("WORLD_SIZE");
  const bool counted =
      reported > 1 || NumberIn("LOCAL_WORLD_SIZE") || NumberIn("LOCAL_SIZE") ||
      (reported > 0 && world.has_value() &&
       (world == NumberIn("SLURM_NTASKS") || world == NumberIn("PMI_SIZE") ||
        world == NumberIn("OMPI_COMM_WORLD_SIZE")));
  Launch launch;
  if (const std::optional<int> local = NumberIn("LOCAL_RANK");
      local.has_value() && !counted) {
    launch = FromLocalRank(*local, root);
    if (NumberIn("RANK") && rank) launch.rank = rank;
  } else {
    // The last resort is what the job asked Slurm for.
    launch.local_ranks = std::max(
        1, reported > 0 ? reported
                        : SlurmTasksOnThisNode("SLURM_NTASKS_PER_NODE"));
  }
  if (!launch.rank) launch.rank = rank;
  if (!launch.rank)
    launch.rank = RankAmongPeers("SLURM_PROCID", "SLURM_NTASKS");
  return launch;
}

}  // namespace ferry::internal
