#include "ferry/runtime/readback/future_tensors.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/readback/named_values.h"

namespace ferry {
namespace {

// This alignment suits every dtype, and the copy kernel's widest stores.
constexpr size_t kAlignment = 16;

// How a tensor reaches its place in the pinned block.
enum class Route : uint8_t {
  kDirect,  // By a kernel on the trainer's stream.
  kCloned,  // By such a kernel to device memory, then by a copy engine.
  kHost,    // By the host, at once.
};

struct Placement {
  size_t entry;
  size_t offset;  // In the clones if kCloned, else in the pinned block.
  Route route;
};

// The pinned block holds `front_size` bytes and then a copy of the clones.
struct Plan {
  absl::InlinedVector<Placement, 32> placements;
  size_t front_size = 0;
  size_t clones_size = 0;
  size_t payload = 0;

  size_t clones_offset() const {
    return RoundUp(front_size, Device::kAlignment);
  }
  size_t pinned_offset(const Placement& placement) const {
    return placement.offset +
           (placement.route == Route::kCloned ? clones_offset() : 0);
  }
};

absl::StatusOr<Plan> MakePlan(const NamedValues& values, size_t direct_limit) {
  Plan plan;
  size_t direct_size = 0;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].is_tensor()) continue;
    const Tensor& tensor = values[i].tensor;
    const size_t size = tensor.nbytes();
    if (!CheckedAdd(plan.payload, size)) {
      return absl::InvalidArgumentError(
          absl::StrCat("with ", internal::Quote(values[i].name),
                       " the tensors exceed ", FormatBytes(kMaxBytes)));
    }
    plan.payload += size;
    Route route = Route::kCloned;
    if (size == 0 || tensor.space() == MemorySpace::kPageable) {
      route = Route::kHost;
    } else if (direct_size + size <= direct_limit) {
      route = Route::kDirect;
      direct_size += size;
    }
    size_t& end = route == Route::kCloned ? plan.clones_size : plan.front_size;
    plan.placements.push_back({i, end, route});
    end += RoundUp(size, kAlignment);
  }
  return plan;
}

// Writes the elements from dimension `dim` on densely, and returns their end.
std::byte* Gather(const Tensor& tensor, const std::byte* src, size_t dim,
                  std::byte* dst) {
  const size_t element = SizeOf(tensor.dtype());
  if (dim == tensor.shape().size() || tensor.is_contiguous()) {
    const size_t size = dim == 0 ? tensor.nbytes() : element;
    std::memcpy(dst, src, size);
    return dst + size;
  }
  const size_t stride = tensor.strides()[dim] * element;
  for (int64_t i = 0; i < tensor.shape()[dim]; ++i) {
    dst = Gather(tensor, src + i * stride, dim + 1, dst);
  }
  return dst;
}

absl::StatusOr<Tensor> DenseView(const Tensor& like, const Storage& storage,
                                 size_t offset) {
  return like.is_contiguous()
             ? Tensor::View(storage, like.layout(), offset)
             : Tensor::View(storage, like.dtype(), like.shape(), offset);
}

// Copies every tensor to `pinned` or `clones`. The fence follows the kernels.
absl::StatusOr<Fence> Snapshot(TransferEngine& engine,
                               const NamedValues& values, const Plan& plan,
                               const Storage& pinned, const Storage& clones,
                               Stream& stream) {
  absl::InlinedVector<CopyRegion, 32> regions;
  bool strided = false;
  for (const auto& [entry, offset, route] : plan.placements) {
    const Tensor& tensor = values[entry].tensor;
    const Storage& target = route == Route::kCloned ? clones : pinned;
    if (tensor.numel() == 0) continue;
    if (route == Route::kHost) {
      FERRY_RETURN_IF_ERROR(engine.device().NoteHostAccess(
          "copying a host tensor for readback",
          Access::Write(pinned.data() + offset, tensor.nbytes())));
      Gather(tensor, tensor.data(), 0, pinned.data() + offset);
    } else if (tensor.is_contiguous()) {
      regions.push_back({&target, offset, &tensor.storage(), tensor.offset(),
                         tensor.nbytes()});
    } else {
      FERRY_ASSIGN_OR_RETURN(const Tensor dense,
                             DenseView(tensor, target, offset));
      FERRY_RETURN_IF_ERROR(Annotate(
          engine.Copy(dense, tensor, stream).status(),
          absl::StrCat("reading back ", internal::Quote(values[entry].name))));
      strided = true;
    }
  }
  if (!regions.empty()) return engine.Express(regions, stream);
  return strided ? stream.Record() : Fence();
}

}  // namespace

absl::StatusOr<FutureTensors> FutureTensors::DeviceToHost(
    TransferEngine& engine, NamedValues values, Stream& stream) {
  FERRY_RETURN_IF_ERROR(engine.device().CheckStream(stream));
  const internal::HostScope scope(engine.host_clock(),
                                  internal::HostWork::kReadback);
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("reading tensors back"));
  FERRY_ASSIGN_OR_RETURN(const Plan plan,
                         MakePlan(values, engine.express_limit()));
  FutureTensors future;
  future.device_ = engine.device().shared_from_this();
  future.nbytes_ = plan.payload;
  if (plan.payload > 0) {
    FERRY_ASSIGN_OR_RETURN(
        future.pinned_,
        engine.pinned_pool().Allocate(plan.clones_offset() + plan.clones_size));
  }
  if (plan.clones_size > 0) {
    FERRY_ASSIGN_OR_RETURN(
        future.clones_, engine.allocator().Allocate(plan.clones_size, stream));
  }
  FERRY_ASSIGN_OR_RETURN(
      future.arrived_,
      Snapshot(engine, values, plan, future.pinned_, future.clones_, stream));
  if (plan.clones_size > 0) {
    const CopyRegion download = {&future.pinned_, plan.clones_offset(),
                                 &future.clones_, 0, plan.clones_size};
    FERRY_ASSIGN_OR_RETURN(
        future.arrived_,
        engine.Bulk({download}, future.arrived_, {.name = "readback"}));
  }
  for (const Placement& placement : plan.placements) {
    Tensor& tensor = values.entries_[placement.entry].tensor;
    FERRY_ASSIGN_OR_RETURN(tensor, DenseView(tensor, future.pinned_,
                                             plan.pinned_offset(placement)));
  }
  future.values_ = std::move(values);
  return future;
}

absl::Status FutureTensors::CheckUnread() const {
  if (device_ != nullptr) return device_->health();
  return absl::FailedPreconditionError(
      "FutureTensors::Wait has already delivered these values; keep what it "
      "returned");
}

absl::StatusOr<bool> FutureTensors::IsReady() const {
  FERRY_RETURN_IF_ERROR(CheckUnread());
  return arrived_.IsDone();
}

absl::StatusOr<NamedValues> FutureTensors::Wait(Timeout timeout) {
  FERRY_RETURN_IF_ERROR(CheckUnread());
  if (timeout) {
    FERRY_RETURN_IF_ERROR(arrived_.Synchronize(*timeout));
  } else {
    FERRY_RETURN_IF_ERROR(arrived_.Synchronize());
  }
  if (pinned_) {
    FERRY_RETURN_IF_ERROR(device_->NoteHostAccess(
        "reading a readback", Access::Read(pinned_.data(), pinned_.size())));
  }
  pinned_.Reset();
  clones_.Reset();
  arrived_ = Fence();
  device_.reset();
  return std::move(values_);
}

}  // namespace ferry
