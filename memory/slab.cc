#include "ferry/memory/slab.h"

#include <linux/mempolicy.h>
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/progress.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kMaxTouchThreads = 16;

size_t PageSize() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

// Maps `size` bytes that start on a huge page.
std::byte* MapAligned(size_t size, bool shared) {
  const size_t length = RoundUp(size, PageSize());
  void* mapping =
      mmap(nullptr, length + kHugePage, PROT_READ | PROT_WRITE,
           (shared ? MAP_SHARED : MAP_PRIVATE) | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  auto* first = static_cast<std::byte*>(mapping);
  const size_t head = -reinterpret_cast<uintptr_t>(mapping) % kHugePage;
  if (head > 0) munmap(first, head);
  munmap(first + head + length, kHugePage - head);
  return first + head;
}

// Only advice: containers often forbid it, and the memory works anywhere.
void PreferNode(std::byte* data, size_t size, int node) {
  if (node < 0 || node >= 64) return;
  const uint64_t mask = uint64_t{1} << node;
  syscall(SYS_mbind, data, size, MPOL_PREFERRED, &mask, 65, 0);
}

// Faults pages in, a huge page at a time, on as many threads as call Run.
struct Toucher {
  static void* Run(void* self) {
    auto& job = *static_cast<Toucher*>(self);
    const size_t page = PageSize();
    for (size_t begin = 0;
         (begin = job.next.fetch_add(kHugePage)) < job.size;) {
      const size_t end = std::min(begin + kHugePage, job.size);
      for (size_t i = begin; i < end; i += page) job.data[i] = std::byte{0};
      job.progress.Advance(end - begin);
    }
    return nullptr;
  }

  volatile std::byte* data;
  size_t size;
  Progress& progress;
  std::atomic<size_t> next{0};
};

void Touch(std::byte* data, size_t size, Progress& progress) {
  cpu_set_t cpus;
  const size_t cores =
      sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus) : 1;
  const size_t wanted =
      std::min({cores, kMaxTouchThreads, size / (2 * kHugePage)});
  Toucher job{data, size, progress};
  // Unlike std::thread, pthread_create can fail without an exception; the
  // threads that did start then do the rest.
  std::vector<pthread_t> threads;
  for (pthread_t thread{}; threads.size() + 1 < wanted;) {
    if (pthread_create(&thread, nullptr, &Toucher::Run, &job) != 0) break;
    threads.push_back(thread);
  }
  Toucher::Run(&job);
  for (const pthread_t thread : threads) pthread_join(thread, nullptr);
}

absl::Status CannotPin(const absl::Status& status, size_t size) {
  return Annotate(status, absl::StrCat("cannot pin ", FormatBytes(size)));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Slab>> Slab::Create(
    std::shared_ptr<Device> device, size_t size, bool inherited) {
  Progress progress("pinning host memory", size, /*passes=*/2);
  if (!device->CanPin()) {
    const absl::StatusOr<void*> data = device->AllocatePinned(size);
    if (!data.ok()) return CannotPin(data.status(), size);
    progress.Advance(2 * size);
    return std::unique_ptr<Slab>(new Slab(std::move(device),
                                          static_cast<std::byte*>(*data), size,
                                          /*inherited=*/true));
  }
  // A fork copies every private page that is pinned, or on old kernels moves it
  // away from under the device. So the child shares a slab or does not get it.
  // The `host` back end pins nothing.
  const bool pins = device->kind() != DeviceKind::kHost;
  std::byte* data = MapAligned(size, /*shared=*/pins && inherited);
  if (data == nullptr) {
    return absl::ErrnoToStatus(
        errno, absl::StrCat("cannot map ", FormatBytes(size),
                            " of host memory; lower pinned_pool.limit"));
  }
  if (pins && !inherited) madvise(data, size, MADV_DONTFORK);
  if (device->kind() == DeviceKind::kCuda) {
    madvise(data, size, MADV_HUGEPAGE);
    PreferNode(data, size, device->numa_node());
    Touch(data, size, progress);
  } else {
    progress.Advance(size);
  }
  if (const absl::Status status = device->Pin(data, size); !status.ok()) {
    munmap(data, size);
    return CannotPin(status, size);
  }
  progress.Advance(size);
  return std::unique_ptr<Slab>(
      new Slab(std::move(device), data, size, inherited || !pins));
}

Slab::~Slab() {
  // In a forked child the range may by now be another mapping.
  if (device_->InForkedChild()) return;
  if (!device_->CanPin()) {
    device_->Fail(device_->FreePinned(data_));
    return;
  }
  device_->Fail(device_->Unpin(data_, size_));
  munmap(data_, size_);
}

}  // namespace ferry::internal
