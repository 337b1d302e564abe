#include "ferry/memory/buffers/buffer_registry.h"

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

template <typename T>
using ByName = std::map<std::string, std::shared_ptr<T>, std::less<>>;

// The ring's own name, and those of its buffers.
std::vector<std::string> NamesOf(const RingMemBuffer::Options& ring) {
  std::vector<std::string> names = {ring.buffer.name};
  for (size_t i = 0; i < ring.num_buffers; ++i) {
    names.push_back(RingMemBuffer::BufferName(ring, i));
  }
  return names;
}

absl::Status NameError(absl::string_view name) {
  if (name.empty()) {
    return absl::InvalidArgumentError(
        "a buffer or ring has no name; give it one to find it by");
  }
  return absl::AlreadyExistsError(
      absl::StrCat("buffer ", internal::Quote(name),
                   " is already allocated; choose another name"));
}

template <typename T>
absl::StatusOr<std::shared_ptr<T>> Find(const ByName<T>& all,
                                        absl::string_view kind,
                                        absl::string_view name) {
  if (const auto found = all.find(name); found != all.end()) {
    return found->second;
  }
  constexpr size_t kMostListed = 16;
  std::string known = all.empty() ? "none has been allocated" : "there are";
  size_t listed = 0;
  for (const auto& [other, unused] : all) {
    if (listed == kMostListed) {
      absl::StrAppend(&known, " and ", all.size() - listed, " more");
      break;
    }
    absl::StrAppend(&known, listed++ == 0 ? " " : ", ", internal::Quote(other));
  }
  return absl::NotFoundError(absl::StrCat("there is no ", kind, " ",
                                          internal::Quote(name), "; ", known));
}

}  // namespace

struct BufferRegistry::State {
  absl::Status CheckFree(absl::Span<const std::string> names) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    for (const std::string& name : names) {
      if (name.empty() || buffers.contains(name) || rings.contains(name)) {
        return NameError(name);
      }
    }
    return absl::OkStatus();
  }

  std::shared_ptr<TransferEngine> engine;
  std::unique_ptr<GlobalMemoryBuffer> workspaces;
  // Not held while allocating, so names are checked before and after.
  mutable absl::Mutex mutex;
  ByName<MemoryBuffer> buffers ABSL_GUARDED_BY(mutex);
  ByName<RingMemBuffer> rings ABSL_GUARDED_BY(mutex);
};

absl::StatusOr<BufferRegistry::Footprint> BufferRegistry::Measure(
    const Options& options) {
  Footprint footprint;
  std::set<std::string> taken;
  const auto count = [&](absl::Span<const std::string> names, MemorySpace space,
                         size_t size) {
    for (const std::string& name : names) {
      if (name.empty() || !taken.insert(name).second) return NameError(name);
    }
    size_t& total = space == MemorySpace::kDevice ? footprint.device_bytes
                                                  : footprint.pinned_bytes;
    const std::optional<size_t> sum = CheckedAdd(total, size);
    if (!sum) {
      return absl::InvalidArgumentError(absl::StrCat(
          "with ", internal::Quote(names[0]), " the buffers exceed ",
          FormatBytes(kMaxBytes), "; lower their numel"));
    }
    total = *sum;
    return absl::OkStatus();
  };
  for (const MemoryBuffer::Options& buffer : options.buffers) {
    FERRY_ASSIGN_OR_RETURN(const size_t size,
                           MemoryBuffer::SizeInBytes(buffer));
    FERRY_RETURN_IF_ERROR(count({buffer.name}, buffer.space, size));
  }
  for (const RingMemBuffer::Options& ring : options.rings) {
    FERRY_ASSIGN_OR_RETURN(const size_t size, RingMemBuffer::SizeInBytes(ring));
    FERRY_RETURN_IF_ERROR(count(NamesOf(ring), ring.buffer.space, size));
  }
  return footprint;
}

absl::StatusOr<std::unique_ptr<BufferRegistry>> BufferRegistry::Create(
    TransferEngine& engine, const Options& options) {
  FERRY_RETURN_IF_ERROR(Measure(options).status());
  auto state = std::make_unique<State>();
  state->engine = engine.shared_from_this();
  FERRY_ASSIGN_OR_RETURN(state->workspaces, GlobalMemoryBuffer::Create(engine));
  std::unique_ptr<BufferRegistry> registry(
      new BufferRegistry(std::move(state)));
  if (options.buffers.empty() && options.rings.empty()) return registry;

  // The trainer's streams are not known yet. Each user waits for this one.
  FERRY_ASSIGN_OR_RETURN(const std::shared_ptr<Stream> stream,
                         engine.device().CreateStream({.name = "buffers"}));
  for (const MemoryBuffer::Options& buffer : options.buffers) {
    FERRY_RETURN_IF_ERROR(registry->Allocate(buffer, *stream).status());
  }
  for (const RingMemBuffer::Options& ring : options.rings) {
    FERRY_RETURN_IF_ERROR(registry->AllocateRing(ring, *stream).status());
  }
  return registry;
}

BufferRegistry::BufferRegistry(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

BufferRegistry::~BufferRegistry() = default;

absl::StatusOr<std::shared_ptr<MemoryBuffer>> BufferRegistry::Allocate(
    const MemoryBuffer::Options& options, Stream& stream) {
  {
    const internal::MutexLock lock(&state_->mutex);
    FERRY_RETURN_IF_ERROR(state_->CheckFree({options.name}));
  }
  FERRY_ASSIGN_OR_RETURN(
      std::shared_ptr<MemoryBuffer> buffer,
      MemoryBuffer::Create(*state_->engine, options, stream));
  const internal::MutexLock lock(&state_->mutex);
  FERRY_RETURN_IF_ERROR(state_->CheckFree({options.name}));
  state_->buffers[options.name] = buffer;
  return buffer;
}

absl::StatusOr<std::shared_ptr<RingMemBuffer>> BufferRegistry::AllocateRing(
    const RingMemBuffer::Options& options, Stream& stream) {
  FERRY_RETURN_IF_ERROR(RingMemBuffer::SizeInBytes(options).status());
  const std::vector<std::string> names = NamesOf(options);
  {
    const internal::MutexLock lock(&state_->mutex);
    FERRY_RETURN_IF_ERROR(state_->CheckFree(names));
  }
  FERRY_ASSIGN_OR_RETURN(
      std::shared_ptr<RingMemBuffer> ring,
      RingMemBuffer::Create(*state_->engine, options, stream));
  const internal::MutexLock lock(&state_->mutex);
  FERRY_RETURN_IF_ERROR(state_->CheckFree(names));
  state_->rings[options.buffer.name] = ring;
  for (const auto& buffer : ring->buffers()) {
    state_->buffers[buffer->options().name] = buffer;
  }
  return ring;
}

absl::StatusOr<std::shared_ptr<MemoryBuffer>> BufferRegistry::Get(
    absl::string_view name) const {
  const internal::MutexLock lock(&state_->mutex);
  return Find(state_->buffers, "buffer", name);
}

absl::StatusOr<std::shared_ptr<RingMemBuffer>> BufferRegistry::GetRing(
    absl::string_view name) const {
  const internal::MutexLock lock(&state_->mutex);
  return Find(state_->rings, "ring", name);
}

absl::Status BufferRegistry::Remove(absl::string_view name) {
  // Freed after the lock is released.
  std::shared_ptr<RingMemBuffer> ring;
  std::shared_ptr<MemoryBuffer> buffer;
  State& state = *state_;
  const internal::MutexLock lock(&state.mutex);
  if (const auto found = state.rings.find(name); found != state.rings.end()) {
    ring = std::move(found->second);
    state.rings.erase(found);
    for (const auto& member : ring->buffers()) {
      state.buffers.erase(member->options().name);
    }
    return absl::OkStatus();
  }
  FERRY_ASSIGN_OR_RETURN(buffer, Find(state.buffers, "buffer", name));
  for (const auto& [ring_name, other] : state.rings) {
    for (const auto& member : other->buffers()) {
      if (member != buffer) continue;
      return absl::FailedPreconditionError(
          absl::StrCat("buffer ", internal::Quote(name), " is part of ring ",
                       internal::Quote(ring_name), "; remove the ring"));
    }
  }
  state.buffers.erase(buffer->options().name);
  return absl::OkStatus();
}

GlobalMemoryBuffer& BufferRegistry::workspaces() const {
  return *state_->workspaces;
}

BufferRegistry::Stats BufferRegistry::stats() const {
  Stats stats = {.workspaces = state_->workspaces->stats()};
  const internal::MutexLock lock(&state_->mutex);
  for (const auto& [name, buffer] : state_->buffers) {
    stats.buffers.push_back(buffer->stats());
    (buffer->options().space == MemorySpace::kDevice ? stats.device_bytes
                                                     : stats.pinned_bytes) +=
        stats.buffers.back().capacity_bytes;
  }
  return stats;
}

}  // namespace ferry
