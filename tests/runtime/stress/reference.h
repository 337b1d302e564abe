#ifndef FERRY_TESTS_RUNTIME_STRESS_REFERENCE_H_
#define FERRY_TESTS_RUNTIME_STRESS_REFERENCE_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device_allocator.h"
#include "ferry/memory/tensor.h"

namespace ferry::testing {

// What a tensor should hold. It stays readable until Reference::Verify.
using Value = absl::Span<const uint8_t>;

// Writes known bytes into tensors and checks them later, in stream order, with
// raw device calls that order nothing else. Thread-safe.
class Reference {
 public:
  // Mostly bf16 activations, with stretches of noise and of zeros.
  static Value Corpus();

  explicit Reference(std::shared_ptr<Device> device);
  ~Reference();
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;

  Device& device() const { return *device_; }

  // Keeps a value that is not part of the corpus.
  Value Keep(const void* data, size_t size);

  // `value` is part of the corpus.
  absl::Status Write(const Tensor& tensor, Value value, Stream& stream);

  // Queues a reader of the tensor's span. Verify reports a difference.
  absl::Status Expect(const char* what, const Tensor& tensor, Value value,
                      Stream& stream);

  // Compares host memory now.
  absl::Status ExpectOnHost(const char* what, const Tensor& tensor,
                            Value value);

  // Waits for the device, and returns the number of tensors that were compared.
  absl::StatusOr<size_t> Verify();

 private:
  struct Snapshot {
    const char* what;
    size_t offset;
    Value value;
  };

  void Compare(const char* what, const void* data, Value value);

  std::shared_ptr<Device> device_;
  // A GPU reads a corpus of its own, and copies what it sees to `snapshots_`.
  uint8_t* pinned_ = nullptr;
  const uint8_t* source_;

  std::mutex mutex_;
  std::deque<std::vector<uint8_t>> kept_;
  std::vector<Snapshot> snapshots_;
  size_t used_ = 0;
  size_t compared_ = 0;
  absl::Status first_difference_;
};

// Overwrites memory as it is allocated and freed, as `sim` does by itself.
std::shared_ptr<DeviceAllocator> MakePoisoningAllocator();

}  // namespace ferry::testing

#endif  // FERRY_TESTS_RUNTIME_STRESS_REFERENCE_H_
