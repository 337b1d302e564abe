// What a launcher of several processes has put in the environment. Known are
// torchrun, DeepSpeed, Lightning, Open MPI, MPICH, MVAPICH and Slurm.

#ifndef FERRY_MEMORY_BASE_LAUNCHER_H_
#define FERRY_MEMORY_BASE_LAUNCHER_H_

#include <cstddef>
#include <optional>
#include <string>

namespace ferry::internal {

struct Launch {
  // Differs between the processes of a job. Unset for a process with no peers.
  std::optional<int> rank;
  // The job's processes on this host. Where the launcher does not say, the most
  // that there can be with one for each GPU.
  size_t local_ranks = 1;
};

// `root` stands before the paths in /dev, for tests.
Launch ReadLaunch(const std::string& root = "");

}  // namespace ferry::internal

#endif  // FERRY_MEMORY_BASE_LAUNCHER_H_
