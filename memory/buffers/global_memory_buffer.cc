#include "ferry/memory/buffers/global_memory_buffer.h"

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/buffers/reuse_guard.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {

struct GlobalMemoryBuffer::State {
  struct Workspace {
    std::unique_ptr<internal::ReuseGuard> guard;
    bool captured = false;
  };
  using Key = std::pair<std::string, DType>;

  // Serves the request from the workspace, which `fresh` replaces if it is
  // given and still needed. Returns no storage if the workspace must grow.
  absl::StatusOr<Storage> Use(const Key& key, const Layout& layout,
                              Stream& stream, bool capturing,
                              std::unique_ptr<internal::ReuseGuard>& fresh);

  std::shared_ptr<TransferEngine> engine;
  mutable absl::Mutex mutex;
  std::map<Key, Workspace> workspaces ABSL_GUARDED_BY(mutex);
  bool frozen ABSL_GUARDED_BY(mutex) = false;
  uint64_t allocations ABSL_GUARDED_BY(mutex) = 0;
};

absl::StatusOr<Storage> GlobalMemoryBuffer::State::Use(
    const Key& key, const Layout& layout, Stream& stream, bool capturing,
    std::unique_ptr<internal::ReuseGuard>& fresh) {
  const internal::MutexLock lock(&mutex);
  const auto found = workspaces.find(key);
  const bool exists = found != workspaces.end();
  const size_t size = exists ? found->second.guard->storage().size() : 0;
  if (exists && layout.nbytes() <= size) {
    Workspace& workspace = found->second;
    FERRY_RETURN_IF_ERROR(workspace.guard->NextRound());
    FERRY_RETURN_IF_ERROR(workspace.guard->Join(stream));
    workspace.captured |= capturing;
    workspace.guard->storage().MarkModified();
    return workspace.guard->storage();
  }
  if (capturing || (exists && (frozen || found->second.captured))) {
    return absl::FailedPreconditionError(absl::StrCat(
        "workspace \"", key.first, "\" holds ", size / SizeOf(key.second),
        " elements and cannot grow to ", layout.ToString(),
        capturing ? " under graph capture" : " while its address is frozen",
        "; ask for the largest size before capturing, or destroy the graphs "
        "and unfreeze"));
  }
  if (fresh == nullptr) return Storage();
  FERRY_RETURN_IF_ERROR(fresh->Join(stream));
  ++allocations;
  // The caller frees the old memory, outside the lock.
  std::unique_ptr<internal::ReuseGuard>& guard = workspaces[key].guard;
  guard.swap(fresh);
  return guard->storage();
}

absl::StatusOr<std::unique_ptr<GlobalMemoryBuffer>> GlobalMemoryBuffer::Create(
    TransferEngine& engine) {
  auto state = std::make_unique<State>();
  state->engine = engine.shared_from_this();
  return std::unique_ptr<GlobalMemoryBuffer>(
      new GlobalMemoryBuffer(std::move(state)));
}

GlobalMemoryBuffer::GlobalMemoryBuffer(std::unique_ptr<State> state)
    : state_(std::move(state)) {}

GlobalMemoryBuffer::~GlobalMemoryBuffer() = default;

absl::StatusOr<Tensor> GlobalMemoryBuffer::GetTensor(
    absl::Span<const int64_t> shape, DType dtype, absl::string_view name,
    Stream& stream) {
  FERRY_RETURN_IF_ERROR(state_->engine->device().CheckStream(stream));
  FERRY_ASSIGN_OR_RETURN(Layout layout, Layout::Contiguous(dtype, shape));
  if (layout.numel() == 0) {
    FERRY_ASSIGN_OR_RETURN(Storage none,
                           state_->engine->allocator().Allocate(0, stream));
    return Tensor::View(std::move(none), std::move(layout));
  }
  FERRY_ASSIGN_OR_RETURN(const bool capturing, stream.IsCapturing());
  const State::Key key(name, dtype);
  std::unique_ptr<internal::ReuseGuard> fresh;
  FERRY_ASSIGN_OR_RETURN(Storage storage,
                         state_->Use(key, layout, stream, capturing, fresh));
  if (!storage) {
    absl::StatusOr<Storage> grown =
        state_->engine->allocator().Allocate(layout.nbytes(), stream);
    if (!grown.ok()) {
      return Annotate(grown.status(), absl::StrCat("workspace \"", name, "\""));
    }
    fresh = std::make_unique<internal::ReuseGuard>(*std::move(grown));
    FERRY_ASSIGN_OR_RETURN(storage,
                           state_->Use(key, layout, stream, capturing, fresh));
  }
  return Tensor::View(std::move(storage), std::move(layout));
}

void GlobalMemoryBuffer::Freeze() {
  const internal::MutexLock lock(&state_->mutex);
  state_->frozen = true;
}

void GlobalMemoryBuffer::Unfreeze() {
  const internal::MutexLock lock(&state_->mutex);
  state_->frozen = false;
  for (auto& [key, workspace] : state_->workspaces) workspace.captured = false;
}

GlobalMemoryBuffer::Stats GlobalMemoryBuffer::stats() const {
  const internal::MutexLock lock(&state_->mutex);
  Stats stats = {.workspaces = state_->workspaces.size(),
                 .allocations = state_->allocations};
  for (const auto& [key, workspace] : state_->workspaces) {
    stats.bytes += workspace.guard->storage().size();
  }
  return stats;
}

}  // namespace ferry
