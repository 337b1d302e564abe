#include "ferry/memory/buffers/memory_buffer.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/reuse_guard.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

namespace internal {

// What a view needs to know of its buffer, which it may outlive.
struct BufferEpoch {
  std::string label;
  std::atomic<uint64_t> resets{0};
};

}  // namespace internal

namespace {

constexpr size_t kMaxAlignment = 4096;
// What any DeviceAllocator promises.
constexpr size_t kBaseAlignment = 16;

std::string Label(const MemoryBuffer::Options& options) {
  return absl::StrCat("buffer ", internal::Quote(options.name));
}

}  // namespace

BufferView::BufferView(Tensor tensor,
                       std::shared_ptr<const internal::BufferEpoch> epoch)
    : tensor_(std::move(tensor)),
      epoch_(std::move(epoch)),
      resets_(epoch_->resets.load()) {}

bool BufferView::stale() const { return epoch_->resets.load() != resets_; }

absl::StatusOr<Tensor> BufferView::tensor() const {
  if (!stale()) return tensor_;
  return absl::FailedPreconditionError(absl::StrCat(
      "the view ", tensor_.layout().ToString(), " of ", epoch_->label,
      " is stale: the buffer has been reset since; copy what must outlive a "
      "reset"));
}

struct MemoryBuffer::State {
  // A part that has been handed out, and how to take it back.
  struct Claim {
    BufferView view;
    FenceSet host_after;
    size_t old_used;
    size_t new_used;
    size_t old_high_water;
  };

  State(TransferEngine& engine, Options options, Tensor data)
      : engine(engine.shared_from_this()),
        options(std::move(options)),
        data(std::move(data)),
        guard(this->data.storage()) {
    epoch->label = Label(this->options);
  }

  absl::StatusOr<Claim> Take(absl::Span<const int64_t> shape, Stream& stream);
  void GiveBack(const Claim& claim);
  absl::Status CopyIn(const Claim& claim, const Tensor& source,
                      Stream& stream) const;

  const std::shared_ptr<TransferEngine> engine;
  const Options options;
  const Tensor data;
  const std::shared_ptr<internal::BufferEpoch> epoch =
      std::make_shared<internal::BufferEpoch>();

  mutable absl::Mutex mutex;
  internal::ReuseGuard guard ABSL_GUARDED_BY(mutex);
  // Both are in bytes.
  size_t used ABSL_GUARDED_BY(mutex) = 0;
  size_t high_water ABSL_GUARDED_BY(mutex) = 0;
  uint64_t allocations ABSL_GUARDED_BY(mutex) = 0;
  uint64_t samples ABSL_GUARDED_BY(mutex) = 0;
  double sampled_bytes ABSL_GUARDED_BY(mutex) = 0;
};

absl::StatusOr<MemoryBuffer::State::Claim> MemoryBuffer::State::Take(
    absl::Span<const int64_t> shape, Stream& stream) {
  FERRY_RETURN_IF_ERROR(engine->device().CheckStream(stream));
  absl::StatusOr<Layout> layout = Layout::Contiguous(options.dtype, shape);
  if (!layout.ok()) return Annotate(layout.status(), epoch->label);
  const size_t size = layout->nbytes();

  const internal::MutexLock lock(&mutex);
  // An empty view takes no padding.
  const size_t start = options.alignment == 0 || size == 0
                           ? used
                           : RoundUp(used, options.alignment);
  if (start + size > data.nbytes()) {
    const size_t element = SizeOf(options.dtype);
    return absl::ResourceExhaustedError(absl::StrCat(
        epoch->label, " has ",
        (data.nbytes() - std::min(start, data.nbytes())) / element, " of its ",
        options.numel, " elements left, but ", layout->ToString(), " needs ",
        layout->numel(), "; reset it sooner, or raise its numel to ",
        (start + size) / element));
  }
  FERRY_ASSIGN_OR_RETURN(
      Tensor view,
      Tensor::View(data.storage(), *std::move(layout), data.offset() + start));
  FERRY_RETURN_IF_ERROR(guard.Join(stream));
  Claim claim = {.view = BufferView(std::move(view), epoch),
                 .host_after = options.space == MemorySpace::kPinned
                                   ? guard.earlier()
                                   : FenceSet(),
                 .old_used = used,
                 .new_used = start + size,
                 .old_high_water = high_water};
  used = claim.new_used;
  high_water = std::max(high_water, used);
  ++allocations;
  return claim;
}

void MemoryBuffer::State::GiveBack(const Claim& claim) {
  const internal::MutexLock lock(&mutex);
  --allocations;
  // If another thread has taken a part since, this one stays a gap.
  if (claim.view.stale() || used != claim.new_used) return;
  used = claim.old_used;
  high_water = claim.old_high_water;
}

absl::Status MemoryBuffer::State::CopyIn(const Claim& claim,
                                         const Tensor& source,
                                         Stream& stream) const {
  if (source.numel() == 0) return absl::OkStatus();
  const Tensor& target = claim.view.tensor_;
  if (source.space() != MemorySpace::kPageable) {
    return engine->Copy(target, source, stream).status();
  }
  if (!source.is_contiguous()) {
    return absl::InvalidArgumentError(absl::StrCat(
        source.layout().ToString(),
        " is in pageable memory and not contiguous; pin it or make it dense"));
  }
  return engine->CopyFromHost(target, source.data(), source.nbytes(), stream);
}

absl::StatusOr<size_t> MemoryBuffer::SizeInBytes(const Options& options) {
  const auto invalid = [&](const std::string& problem) {
    return absl::InvalidArgumentError(
        absl::StrCat(Label(options), ": ", problem));
  };
  if (options.numel == 0) {
    return invalid("numel is 0; set it to the number of elements to hold");
  }
  if (options.space == MemorySpace::kPageable) {
    return invalid("its space is pageable; choose device or pinned memory");
  }
  if (options.alignment != 0 && (!std::has_single_bit(options.alignment) ||
                                 options.alignment > kMaxAlignment)) {
    return invalid(absl::StrCat("alignment is ", options.alignment,
                                "; give 0, or a power of two up to ",
                                kMaxAlignment));
  }
  const std::optional<size_t> size =
      CheckedMul(options.numel, SizeOf(options.dtype));
  if (!size) {
    return invalid(absl::StrCat(options.numel, " elements of ",
                                DTypeName(options.dtype), " exceed ",
                                FormatBytes(kMaxBytes), "; lower numel"));
  }
  return *size;
}

absl::StatusOr<std::unique_ptr<MemoryBuffer>> MemoryBuffer::Create(
    TransferEngine& engine, const Options& options, Stream& stream) {
  FERRY_RETURN_IF_ERROR(engine.device().CheckStream(stream));
  FERRY_ASSIGN_OR_RETURN(const size_t size, SizeInBytes(options));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("creating a memory buffer"));
  const size_t slack =
      options.alignment > kBaseAlignment ? options.alignment : 0;
  absl::StatusOr<Storage> storage =
      options.space == MemorySpace::kDevice
          ? engine.allocator().Allocate(size + slack, stream)
          : engine.pinned_pool().Allocate(size + slack);
  if (!storage.ok()) return Annotate(storage.status(), Label(options));
  const auto address = reinterpret_cast<uintptr_t>(storage->data());
  const size_t offset = slack == 0 ? 0 : (slack - address % slack) % slack;
  FERRY_ASSIGN_OR_RETURN(
      Tensor data, Tensor::View(*std::move(storage), options.dtype,
                                {static_cast<int64_t>(options.numel)}, offset));
  return std::unique_ptr<MemoryBuffer>(new MemoryBuffer(
      std::make_unique<State>(engine, options, std::move(data))));
}

MemoryBuffer::MemoryBuffer(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

MemoryBuffer::~MemoryBuffer() = default;

absl::StatusOr<BufferView> MemoryBuffer::Allocate(
    absl::Span<const int64_t> shape, Stream& stream) {
  FERRY_ASSIGN_OR_RETURN(State::Claim claim, state_->Take(shape, stream));
  absl::Status status = claim.host_after.Synchronize();
  if (!status.ok()) {
    state_->GiveBack(claim);
    return status;
  }
  return std::move(claim.view);
}

absl::StatusOr<BufferView> MemoryBuffer::Add(const Tensor& source,
                                             Stream& stream) {
  State& state = *state_;
  if (source.dtype() != state.options.dtype) {
    return absl::InvalidArgumentError(absl::StrCat(
        state.epoch->label, " holds ", DTypeName(state.options.dtype),
        ", but the tensor is ", source.layout().ToString(),
        "; convert it, or use a buffer of its dtype"));
  }
  FERRY_ASSIGN_OR_RETURN(State::Claim claim,
                         state.Take(source.shape(), stream));
  const absl::Status status = state.CopyIn(claim, source, stream);
  if (!status.ok()) {
    state.GiveBack(claim);
    return Annotate(status, state.epoch->label);
  }
  return std::move(claim.view);
}

absl::StatusOr<BufferView> MemoryBuffer::GetData() {
  State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  const auto numel =
      static_cast<int64_t>(state.used / SizeOf(state.options.dtype));
  FERRY_ASSIGN_OR_RETURN(Tensor view,
                         Tensor::View(state.data.storage(), state.options.dtype,
                                      {numel}, state.data.offset()));
  if (state.options.track_usage) {
    ++state.samples;
    state.sampled_bytes += static_cast<double>(state.used);
  }
  return BufferView(std::move(view), state.epoch);
}

absl::Status MemoryBuffer::RecordStream(Stream& reader, CallSite site) {
  if (reader.device().OmitsWaitAt(site)) return absl::OkStatus();
  const internal::MutexLock lock(&state_->mutex);
  return state_->guard.Join(reader);
}

absl::Status MemoryBuffer::Reset() {
  State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  FERRY_RETURN_IF_ERROR(state.guard.NextRound());
  state.used = 0;
  ++state.epoch->resets;
  state.data.storage().MarkModified();
  return absl::OkStatus();
}

absl::StatusOr<double> MemoryBuffer::AverageUsage() const {
  if (const std::optional<double> usage = stats().average_usage) return *usage;
  return absl::FailedPreconditionError(absl::StrCat(
      state_->epoch->label,
      state_->options.track_usage
          ? " has no usage to report yet; each call that gets its data takes "
            "a sample"
          : " does not track its usage; create it with track_usage"));
}

const Tensor& MemoryBuffer::data() const { return state_->data; }

const MemoryBuffer::Options& MemoryBuffer::options() const {
  return state_->options;
}

size_t MemoryBuffer::numel_in_use() const {
  const internal::MutexLock lock(&state_->mutex);
  return state_->used / SizeOf(state_->options.dtype);
}

MemoryBuffer::Stats MemoryBuffer::stats() const {
  const State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  Stats stats = {.name = state.options.name,
                 .capacity_bytes = state.data.nbytes(),
                 .in_use_bytes = state.used,
                 .high_water_bytes = state.high_water,
                 .allocations = state.allocations,
                 .resets = state.epoch->resets.load()};
  if (state.samples > 0) {
    stats.average_usage = state.sampled_bytes /
                          static_cast<double>(state.samples) /
                          static_cast<double>(stats.capacity_bytes);
  }
  return stats;
}

}  // namespace ferry
