#include "ferry/memory/residency/parallel_pieces.h"

#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"

namespace ferry::internal {
namespace {

constexpr size_t kPieceSize = 8 * kMiB;
constexpr size_t kMaxThreads = 8;

struct Job {
  void Run() {
    std::unique_lock lock(mutex);
    while (status.ok() && range < sizes.size()) {
      const size_t size = std::min(kPieceSize, sizes[range] - offset);
      if (size == 0) {
        ++range;
        offset = 0;
        continue;
      }
      const size_t my_range = range;
      const size_t my_offset = offset;
      offset += size;
      lock.unlock();
      const absl::Status result = work(my_range, my_offset, size);
      lock.lock();
      status.Update(result);
    }
  }

  absl::Span<const size_t> sizes;
  absl::FunctionRef<absl::Status(size_t, size_t, size_t)> work;
  std::mutex mutex;
  size_t range = 0;
  size_t offset = 0;
  absl::Status status;
};

void* RunJob(void* job) {
  static_cast<Job*>(job)->Run();
  return nullptr;
}

}  // namespace

absl::Status ForEachPiece(
    absl::Span<const size_t> sizes,
    absl::FunctionRef<absl::Status(size_t, size_t, size_t)> work) {
  size_t total = 0;
  for (const size_t size : sizes) total += size;
  const size_t threads =
      std::min({kMaxThreads, size_t{std::thread::hardware_concurrency()},
                total / kPieceSize});
  Job job = {.sizes = sizes, .work = work};
  // std::thread would throw where the system has no more threads to give.
  std::vector<pthread_t> helpers;
  for (size_t i = 1; i < threads; ++i) {
    pthread_t helper;
    if (pthread_create(&helper, nullptr, RunJob, &job) != 0) break;
    helpers.push_back(helper);
  }
  job.Run();
  for (const pthread_t helper : helpers) pthread_join(helper, nullptr);
  return job.status;
}

}  // namespace ferry::internal
