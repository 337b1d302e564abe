#include "ferry/memory/base/launcher.h"

#include <cstddef>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "gtest/gtest.h"

namespace ferry::internal {
namespace {

struct Case {
  const char* environment;
  std::optional<int> rank;
  size_t local_ranks;
  int gpus = 8;
};

// NOLINTBEGIN(concurrency-mt-unsafe): there is one thread.
void Expect(const std::vector<Case>& cases) {
  for (const Case& c : cases) {
    SCOPED_TRACE(c.environment);
    const std::string root = absl::StrCat(::testing::TempDir(), "/", c.gpus);
    std::filesystem::create_directories(root + "/dev/nvidia-caps");
    std::ofstream(root + "/dev/nvidiactl").close();
    for (int i = 0; i < c.gpus; ++i) {
      std::ofstream(absl::StrCat(root, "/dev/nvidia", i)).close();
    }
    std::vector<std::pair<std::string, std::string>> variables;
    for (const absl::string_view word :
         absl::StrSplit(c.environment, ' ', absl::SkipEmpty())) {
      const auto& [name, value] = variables.emplace_back(
          std::pair<std::string, std::string>(absl::StrSplit(word, '=')));
      setenv(name.c_str(), value.c_str(), 1);
    }
    const Launch launch = ReadLaunch(root);
    EXPECT_EQ(launch.rank, c.rank);
    EXPECT_EQ(launch.local_ranks, c.local_ranks);
    for (const auto& [name, value] : variables) unsetenv(name.c_str());
  }
}
// NOLINTEND(concurrency-mt-unsafe)

TEST(LauncherTest, ALoneProcessHasTheHost) {
  Expect({{"", std::nullopt, 1},
          {"RANK=0 WORLD_SIZE=1 LOCAL_RANK=0", std::nullopt, 1},
          {"RANK=0 WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", {}, 1},
          {"LOCAL_RANK=-1 RANK=x LOCAL_SIZE= LOCAL_WORLD_SIZE=-3", {}, 1},
          {"SLURM_STEP_TASKS_PER_NODE=(x,),x(x", std::nullopt, 1}});
}

TEST(LauncherTest, BelievesALauncherThatCounts) {
  Expect({
      {"RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4", 5, 4},
      {"RANK=3 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", 3, 1},
      {"RANK=0 WORLD_SIZE=12 LOCAL_RANK=0 LOCAL_SIZE=6", 0, 6},
      {"OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3", 2, 3},
      {"MV2_COMM_WORLD_RANK=2 MV2_COMM_WORLD_LOCAL_SIZE=3", 2, 3},
      {"PMI_RANK=0 PMI_SIZE=4 MPI_LOCALNRANKS=2", 0, 2},
  });
}

TEST(LauncherTest, FindsItsNodeInSlurmsList) {
  Expect({
      {"SLURM_STEP_TASKS_PER_NODE=1,8 SLURM_NODEID=0", std::nullopt, 1},
      {"SLURM_STEP_TASKS_PER_NODE=1,8 SLURM_NODEID=1 SLURM_PROCID=1", 1, 8},
      {"SLURM_STEP_TASKS_PER_NODE=2(x3),7,4(x2) SLURM_NODEID=2", {}, 2},
      {"SLURM_STEP_TASKS_PER_NODE=2(x3),7,4(x2) SLURM_NODEID=3", {}, 7},
      {"SLURM_STEP_TASKS_PER_NODE=2(x3),7,4(x2) SLURM_NODEID=5", {}, 4},
      {"SLURM_STEP_TASKS_PER_NODE=2(x3),7,4(x2) SLURM_NODEID=6", {}, 7},
      {"SLURM_STEP_TASKS_PER_NODE=2(x3),7,4(x2)", {}, 7},
      {"SLURM_NTASKS_PER_NODE=4 SLURM_PROCID=0 SLURM_NTASKS=8", 0, 4},
      {"SLURM_NTASKS_PER_NODE=8 SLURM_STEP_TASKS_PER_NODE=2", {}, 2},
  });
}

TEST(LauncherTest, AssumesARankForEachGpuUnderLightning) {
  Expect({
      {"LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=8", 0, 8},
      {"LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", 1, 2},
      {"LOCAL_RANK=3 NODE_RANK=2 WORLD_SIZE=32", 19, 8},
      {"LOCAL_RANK=0 NODE_RANK=1 WORLD_SIZE=2", 1, 1, /*gpus=*/1},
      {"LOCAL_RANK=2 NODE_RANK=0 WORLD_SIZE=4", 2, 4, /*gpus=*/0},
      {"LOCAL_RANK=0", 0, 8},
      {"LOCAL_RANK=0", std::nullopt, 1, /*gpus=*/1},
      {"LOCAL_RANK=5", 5, 6, /*gpus=*/0},
      {"LOCAL_RANK=1 RANK=9 WORLD_SIZE=16", 9, 8},
  });
}

TEST(LauncherTest, SeesThroughNestedLaunchers) {
  Expect({
      // srun starts torchrun once on each node, or once for each GPU.
      {"SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=1 SLURM_NTASKS=2 RANK=11 "
       "WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8",
       11, 8},
      {"SLURM_STEP_TASKS_PER_NODE=8 SLURM_PROCID=5 SLURM_NTASKS=8 RANK=0 "
       "WORLD_SIZE=1 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1",
       5, 8},
      // srun or mpirun starts Lightning once on each node.
      {"SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=1 SLURM_NTASKS=2 "
       "LOCAL_RANK=3 NODE_RANK=1 WORLD_SIZE=16",
       11, 8},
      {"OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 "
       "OMPI_COMM_WORLD_LOCAL_SIZE=1 LOCAL_RANK=3 NODE_RANK=1 WORLD_SIZE=16",
       11, 8},
      // A script has copied Slurm's numbers.
      {"SLURM_STEP_TASKS_PER_NODE=1(x4) SLURM_PROCID=2 SLURM_NTASKS=4 "
       "LOCAL_RANK=0 WORLD_SIZE=4",
       2, 1},
  });
}

}  // namespace
}  // namespace ferry::internal
