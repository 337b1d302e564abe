#include "ferry/memory/residency/parallel_pieces.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"

namespace ferry::internal {
namespace {

constexpr size_t kPieceSize = 8 * kMiB;
constexpr size_t kMaxThreads = 8;

struct Piece {
  size_t range;
  size_t offset;
  size_t size;
};

struct Job {
  void Run() {
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const absl::Status result =
          work(pieces[i].range, pieces[i].offset, pieces[i].size);
      const MutexLock lock(&mutex);
      status.Update(result);
      if (!status.ok()) return;
    }
  }

  absl::FunctionRef<absl::Status(size_t, size_t, size_t)> work;
  std::vector<Piece> pieces;
  std::atomic<size_t> next{0};
  absl::Mutex mutex;
  absl::Status status ABSL_GUARDED_BY(mutex);
};

void* RunJob(void* job) {
  static_cast<Job*>(job)->Run();
  return nullptr;
}

}  // namespace

absl::Status ForEachPiece(
    absl::Span<const size_t> sizes,
    absl::FunctionRef<absl::Status(size_t, size_t, size_t)> work) {
  Job job = {.work = work};
  size_t total = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    total += sizes[i];
    for (size_t at = 0; at < sizes[i]; at += kPieceSize) {
      job.pieces.push_back({i, at, std::min(kPieceSize, sizes[i] - at)});
    }
  }
  const size_t threads =
      std::min({kMaxThreads, size_t{std::thread::hardware_concurrency()},
                total / kPieceSize});
  // std::thread would throw where the system has no more threads to give.
  std::vector<pthread_t> helpers;
  for (size_t i = 1; i < threads; ++i) {
    pthread_t helper;
    if (pthread_create(&helper, nullptr, RunJob, &job) != 0) break;
    helpers.push_back(helper);
  }
  job.Run();
  for (const pthread_t helper : helpers) pthread_join(helper, nullptr);
  const MutexLock lock(&job.mutex);
  return job.status;
}

}  // namespace ferry::internal
