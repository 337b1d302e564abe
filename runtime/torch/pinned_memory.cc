#include "ferry/runtime/torch/pinned_memory.h"

#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

namespace ferry::pytorch {
namespace {

// CUDA's blocks hold CUDAStreams, which are c10::Streams and nothing more.
using HostBlock = at::HostBlock<c10::Stream>;

struct Loan {
  TensorHandle tensor;
  c10::DataPtr block;
  KeepForStreamFn keep;
};

// Every loan, by its block. A forked child leaves them alone: the memory is
// its parent's, and a lock may have been held at the fork.
struct Loans {
  static Loans& Get() {
    static Loans* const loans = [] {
      pthread_atfork(nullptr, nullptr, [] { Get().in_forked_child = true; });
      return new Loans;
    }();
    return *loans;
  }

  std::atomic<bool> in_forked_child = false;
  std::mutex mutex;
  std::unordered_map<void*, Loan> by_block;
};

// PyTorch's host allocator pins memory and queries events. Unless this thread
// says that it knows better, either ruins a graph capture on any thread.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(c10::DeviceType type) : cuda_(type == c10::kCUDA) {
    Exchange();
  }
  ~RelaxedCapture() { Exchange(); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  void Exchange() {
    if (!cuda_) return;
    // By name, so that building this file takes no CUDA header.
    static const auto exchange = reinterpret_cast<int (*)(int*)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY),
              "cuThreadExchangeStreamCaptureMode"));
    exchange(&mode_);
  }

  bool cuda_;
  int mode_ = 2;  // CU_STREAM_CAPTURE_MODE_RELAXED.
};

std::vector<c10::Stream> StreamsOf(void* context) {
  auto& block = *static_cast<HostBlock*>(context);
  const std::scoped_lock lock(block.mutex_);
  return {block.streams_.begin(), block.streams_.end()};
}

void EndLoan(void* block) {
  Loans& loans = Loans::Get();
  if (loans.in_forked_child) return;
  Loan loan = [&] {
    const std::scoped_lock lock(loans.mutex);
    return std::move(loans.by_block.extract(block).mapped());
  }();
  try {
    for (const c10::Stream stream : StreamsOf(block)) {
      loan.keep(loan.tensor.get(), stream);
    }
  } catch (const std::exception&) {
    // The device has failed or is shutting down. Memory that a copy may still
    // read must not be reused, and a deleter cannot throw.
    std::ignore = loan.tensor.release();
    std::ignore = loan.block.release_context();
  }
}

bool HasHostBlock(const c10::DataPtr& data, c10::DeviceType type) {
  static const c10::DeleterFnPtr deleter =
      at::getHostAllocator(type)->allocate(0).get_deleter();
  return data.get_context() != nullptr &&
         (data.get_deleter() == EndLoan || data.get_deleter() == deleter);
}

}  // namespace

c10::DataPtr LendPinned(void* data, TensorHandle tensor, c10::DeviceType type,
                        KeepForStreamFn keep) {
  const RelaxedCapture relaxed(type);
  c10::DataPtr block = at::getHostAllocator(type)->allocate(1);
  void* context = block.get_context();
  // The block's type is no stable interface, so its layout is checked.
  if (static_cast<HostBlock*>(context)->ptr_ != block.get()) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "this PyTorch's host allocator is not the one that Ferry was "
                "built against; install ferry-torch again");
  }
  Loans& loans = Loans::Get();
  const std::scoped_lock lock(loans.mutex);
  loans.by_block.emplace(
      context, Loan{std::move(tensor), std::move(block), std::move(keep)});
  return {data, context, EndLoan, c10::Device(c10::kCPU)};
}

const FerryTensor* PinnedLender(const c10::DataPtr& data) {
  if (data.get_deleter() != EndLoan) return nullptr;
  Loans& loans = Loans::Get();
  if (loans.in_forked_child) return nullptr;
  const std::scoped_lock lock(loans.mutex);
  return loans.by_block.at(data.get_context()).tensor.get();
}

bool IsPinnedMemory(const c10::DataPtr& data, c10::DeviceType type) {
  return HasHostBlock(data, type) ||
         at::globalContext().isPinnedPtr(data.get(), type);
}

std::optional<std::vector<c10::Stream>> RecordedStreams(
    const c10::DataPtr& data, c10::DeviceType type) {
  if (!HasHostBlock(data, type)) return std::nullopt;
  return StreamsOf(data.get_context());
}

void AddRecordedStream(const c10::DataPtr& data, c10::Stream stream) {
  at::getHostAllocator(stream.device_type())
      ->record_event(data.get(), data.get_context(), stream);
}

}  // namespace ferry::pytorch
