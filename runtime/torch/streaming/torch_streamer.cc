#include "ferry/runtime/torch/streaming/torch_streamer.h"

#include <ATen/SequenceNumber.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/residency.h"
#include "ferry/runtime/torch/streamed_storages.h"
#include "ferry/runtime/torch/streaming/backward_hooks.h"
#include "ferry/runtime/torch/streaming/operator_fallback.h"

namespace ferry::pytorch {
namespace {

using Scope = TorchStreamer::Scope;

bool Contains(const std::vector<size_t>& values, size_t value) {
  return std::ranges::find(values, value) != values.end();
}

auto Matches(const Scope& wanted) {
  return [&wanted](const Scope& scope) {
    return scope.kind == wanted.kind && scope.block == wanted.block &&
           scope.owner == wanted.owner;
  };
}

// Removes `scope`, and the calls inside it, which cannot be running any more.
void End(std::vector<Scope>& scopes, const Scope& scope) {
  const auto ends = [&](const Scope& inner) {
    return inner.kind == Scope::Kind::kCall || Matches(scope)(inner);
  };
  scopes.erase(std::remove_if(std::ranges::find_if(scopes, Matches(scope)),
                              scopes.end(), ends),
               scopes.end());
}

}  // namespace

TorchStreamer::TorchStreamer(std::shared_ptr<TorchRuntime> runtime,
                             FerryWeightTree* tree, std::vector<Spec> specs,
                             std::vector<std::vector<size_t>> blocks,
                             const std::string& budget)
    : runtime_(std::move(runtime)),
      blocks_(std::move(blocks)),
      process_(getpid()),
      thread_(std::this_thread::get_id()) {
  InstallOperatorFallback();
  std::vector<std::string> paths(specs.size());
  for (size_t i = 0; i < paths.size(); ++i) paths[i] = std::to_string(i);
  std::vector<std::vector<const char*>> members(blocks_.size());
  std::vector<FerryWeightGroup> groups;
  for (size_t b = 0; b < blocks_.size(); ++b) {
    for (const size_t i : blocks_[b]) members[b].push_back(paths.at(i).c_str());
    groups.push_back({members[b].data(), members[b].size()});
  }
  FerryWeightStreamer* streamer = nullptr;
  Check(FerryWeightStreamerCreate(runtime_->get(), tree, groups.data(),
                                  groups.size(),
                                  budget.empty() ? nullptr : CString(budget),
                                  runtime_->CurrentStream(), &streamer));
  streamer_.reset(streamer);

  for (size_t i = 0; i < specs.size(); ++i) {
    FerryTensor* host = nullptr;
    FerryTensor* device = nullptr;
    Check(FerryWeightStreamerLocate(streamer, paths[i].c_str(), "", &host,
                                    &device));
    FerryTensorInfo slot;
    FerryTensorDescribe(TensorHandle(device).get(), &slot);
    Spec& spec = specs[i];
    weights_.push_back(
        {.name = std::move(spec.name),
         .path = paths[i],
         .home = TensorHandle(host),
         .faces = StreamedWeight(
             spec.tensor, std::move(spec.wrappers),
             runtime_->Lend(host, spec.tensor.scalar_type()),
             static_cast<char*>(slot.base) + slot.offset, runtime_->device())});
  }
  for (size_t b = 0; b < blocks_.size(); ++b) {
    for (const size_t i : blocks_[b]) weights_[i].blocks.push_back(b);
  }
}

TorchStreamer::~TorchStreamer() {
  if (process_ != getpid()) return;
  try {
    Close();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, and every later call says so.
  }
}

void TorchStreamer::Start() {
  const std::scoped_lock lock(mutex_);
  for (size_t i = 0; i < weights_.size(); ++i) {
    StreamedWeight& faces = weights_[i].faces;
    const c10::StorageImpl* device = faces.device_face().unsafeGetStorageImpl();
    RegisterStreamed(faces.host_face().unsafeGetStorageImpl(), weak_from_this(),
                     i, device);
    RegisterStreamed(device, weak_from_this(), i, device);
    faces.Start();
  }
  open_ = true;
}

void TorchStreamer::Close() {
  const std::scoped_lock lock(mutex_);
  std::exception_ptr failure;
  try {
    scopes_.clear();
    backward_.reset();
    if (open_) Settle();
    Check(FerryWeightStreamerClose(streamer_.get()));
  } catch (const Error&) {
    failure = std::current_exception();
  }
  // Even after a failure no tensor may go on showing a slot.
  for (Weight& weight : weights_) {
    if (!open_) break;
    StreamedWeight& faces = weight.faces;
    faces.PointAtSlot(false);
    faces.Turn(faces.tensor(), /*to_device=*/false);
    faces.Stop();
    UnregisterStreamed(faces.host_face().unsafeGetStorageImpl());
    UnregisterStreamed(faces.device_face().unsafeGetStorageImpl());
    if (faces.HasDeviceViews()) runtime_->RecordCopy(faces.home());
  }
  open_ = false;
  weights_.clear();
  if (failure) std::rethrow_exception(failure);
}

void TorchStreamer::Reload() {
  const std::scoped_lock lock(mutex_);
  RequireOpen();
  if (std::ranges::count(scopes_, Scope::Kind::kResident, &Scope::kind) > 0) {
    throw Error(FERRY_FAILED_PRECONDITION,
                "a block is resident; reload after its scope has ended");
  }
  scopes_.clear();
  if (!InGraphTask()) backward_.reset();
  Settle();
  Release();
  Check(FerryWeightStreamerEvict(streamer_.get()));
}

void TorchStreamer::Compress(size_t index) {
  const std::scoped_lock lock(mutex_);
  RequireOpen();
  if (scopes_.empty()) Release();
  if (IsHeld(index) || IsExported(index)) return;
  NoticeRawWrite(index);
  Check(FerryWeightStreamerCompress(streamer_.get(),
                                    weights_.at(index).path.c_str()));
}

void TorchStreamer::Enter(Scope scope) {
  const std::scoped_lock lock(mutex_);
  RequireOpen();
  if (InGraphTask()) {
    StartBackward();
  } else {
    RequireOwnPass(std::this_thread::get_id(),
                   !scopes_.empty() || !backward_.expired());
    backward_.reset();
    thread_ = std::this_thread::get_id();
  }
  if (scope.block) RequireUnconverted(*scope.block);
  // See Note [Scopes are hints].
  End(scopes_, scope);
  scope.first_node = at::sequence_number::peek();
  scopes_.push_back(scope);
  try {
    if (scope.block) {
      for (const size_t index : blocks_[*scope.block]) Show(index);
    }
    Settle();
    RequireUnshared();
  } catch (const std::exception&) {
    scopes_.pop_back();
    all_shown_ = true;  // So that every weight is looked at.
    Settle();
    throw;
  }
}

std::optional<Scope> TorchStreamer::Leave(const Scope& scope) {
  const std::scoped_lock lock(mutex_);
  // A thread that Enter has refused must not end the other thread's scope.
  if (!InGraphTask() && thread_ != std::this_thread::get_id()) {
    return std::nullopt;
  }
  const auto found = std::ranges::find_if(scopes_, Matches(scope));
  if (found == scopes_.end()) return std::nullopt;
  const Scope ended = *found;
  if (ended.raw_writes && ended.block && held_ == ended.block) {
    for (const size_t index : blocks_[*ended.block]) MarkChanged(index);
  }
  End(scopes_, scope);
  Settle();
  return ended;
}

void TorchStreamer::BeforeNode(std::optional<size_t> block,
                               std::thread::id maker) {
  const std::scoped_lock lock(mutex_);
  if (!block && !open_) return;
  RequireOpen();
  RequireOwnPass(maker, !scopes_.empty());
  StartBackward();
  if (!block) return;
  node_ = CurrentNode();
  node_block_ = *block;
  Hold(*block);
}

bool TorchStreamer::UseOnDevice(std::span<const Use> uses, bool may_fetch) {
  const std::scoped_lock lock(mutex_);
  if (!open_) return false;
  // Whatever may queue a transfer comes before the first home is declared.
  for (const Use& use : uses) {
    RefetchIfStale(use.weight);
    NoticeRawWrite(use.weight);
  }
  if (may_fetch) FetchFor(uses);
  const auto is_held = [this](const Use& use) { return IsHeld(use.weight); };
  if (held_ && std::ranges::any_of(uses, is_held)) Hold(*held_);
  for (const Use& use : uses) {
    if (!is_held(use)) {
      UseHome(use.weight, use.write, runtime_->CurrentStream());
    } else if (use.write) {
      MarkChanged(use.weight);
    }
  }
  return std::ranges::any_of(
      uses, [this](const Use& use) { return IsExported(use.weight); });
}

void TorchStreamer::UseOnHost(std::span<const Use> uses, bool by_stream) {
  const std::scoped_lock lock(mutex_);
  if (!open_) return;
  for (const Use& use : uses) {
    Unshare(use.weight);
    if (IsHeld(use.weight) && (use.write || held_changed_)) Release();
    UseHome(use.weight, use.write, nullptr);
  }
  for (const Use& use : uses) {
    if (by_stream) UseHome(use.weight, false, runtime_->CurrentStream());
  }
}

void TorchStreamer::FinishUse(std::span<const Use> uses) {
  const std::scoped_lock lock(mutex_);
  if (!open_) return;
  for (const Use& use : uses) {
    const bool exported = IsExported(use.weight);
    if (exported) AwaitCurrentStream();
    if (!use.write) continue;
    StreamedWeight& faces = weights_[use.weight].faces;
    faces.TakeVersionChange();
    // NumPy and torch.save read a CPU tensor without asking.
    const Use read = {use.weight};
    if (exported || !faces.ShowsDeviceFace()) UseOnHost({&read, 1}, false);
  }
  const std::optional<size_t> wanted = WantedBlock();
  if (wanted && !held_ &&
      (InBackward() || thread_ == std::this_thread::get_id())) {
    Hold(*wanted);
  }
}

void TorchStreamer::Turn(const at::TensorBase& view, size_t weight,
                         bool to_device) {
  const std::scoped_lock lock(mutex_);
  if (!open_) return;
  // A write by the host can be told apart only while the host face shows.
  if (to_device) {
    RequireNoLostHooks(weight);
    Unshare(weight);
    NoticeRawWrite(weight);
  }
  weights_[weight].faces.Turn(view, to_device);
}

bool TorchStreamer::InBackward() const {
  return RunsNodeOn(runtime_->device());
}

std::thread::id TorchStreamer::forward_thread() const {
  const std::scoped_lock lock(mutex_);
  return thread_;
}

bool TorchStreamer::AnyShown() const {
  const std::scoped_lock lock(mutex_);
  return all_shown_ || !shown_.empty();
}

bool TorchStreamer::closed() const {
  const std::scoped_lock lock(mutex_);
  return !open_;
}

// Every weight shows the device until backward ends, because autograd and
// checkpointing look at a weight's device outside its block's nodes too.
void TorchStreamer::StartBackward() {
  if (!backward_.expired()) return;
  const auto token = std::make_shared<bool>();
  AfterBackward([self = shared_from_this(), token] {
    const std::scoped_lock lock(self->mutex_);
    self->backward_.reset();
    if (self->open_) self->Settle();
  });
  backward_ = token;
  Settle();
}

bool TorchStreamer::ShowsAll() const {
  return !backward_.expired() ||
         std::ranges::any_of(scopes_, [](const Scope& s) { return !s.block; });
}

std::optional<size_t> TorchStreamer::WantedBlock() const {
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (scope->block) return scope->block;
  }
  // A node goes on after a checkpoint has recomputed other blocks for it.
  if (node_ != nullptr && node_ == CurrentNode()) return node_block_;
  return std::nullopt;
}

void TorchStreamer::Settle() {
  const std::optional<size_t> wanted = WantedBlock();
  // In backward, a block that has just been recomputed is needed next.
  if (wanted ? held_ != wanted : backward_.expired()) Release();
  if (ShowsAll()) {
    for (size_t i = 0; i < weights_.size() && !all_shown_; ++i) Show(i);
    all_shown_ = true;
  } else {
    std::vector<size_t> shown;
    for (const Scope& scope : scopes_) {
      const std::vector<size_t>& some = blocks_[scope.block.value_or(0)];
      shown.insert(shown.end(), some.begin(), some.end());
    }
    std::ranges::sort(shown);
    if (std::exchange(all_shown_, false)) {
      shown_.resize(weights_.size());
      std::iota(shown_.begin(), shown_.end(), size_t{0});
    }
    bool hidden = false;
    for (const size_t index : std::exchange(shown_, shown)) {
      if (std::ranges::binary_search(shown, index)) continue;
      Hide(index);
      hidden = true;
    }
    // Anybody may read a CPU tensor, without asking.
    if (hidden && std::exchange(writes_in_flight_, false)) {
      Check(FerryWeightStreamerFlush(streamer_.get()));
    }
  }
  if (wanted) Hold(*wanted);
}

void TorchStreamer::Show(size_t index) {
  RequireNoLostHooks(index);
  Unshare(index);
  RefetchIfStale(index);
  NoticeRawWrite(index);
  BringHome(index);
  RequireUntied(index);
  weights_[index].faces.Show();
}

void TorchStreamer::Hide(size_t index) {
  Unshare(index);
  NoticeRawWrite(index);
  weights_[index].faces.Hide();
  BringHome(index);
}

void TorchStreamer::BringHome(size_t index) {
  StreamedWeight& faces = weights_[index].faces;
  if (!faces.CanComeHome()) return;
  const Use write = {index, true};
  UseOnHost({&write, 1}, false);
  runtime_->AwaitCopies(faces.tensor());
  faces.ComeHome();
}

bool TorchStreamer::IsHeld(size_t index) const {
  return held_ && Contains(weights_[index].blocks, *held_);
}

void TorchStreamer::Hold(size_t block) {
  FerryStream* stream = runtime_->CurrentStream();
  bool exported = false;
  if (held_ == block) {
    if (std::ranges::find(holders_, stream) != holders_.end()) return;
  } else {
    Release();
    for (const size_t index : blocks_[block]) NoticeRawWrite(index);
    exported = DistrustExported(block);
  }
  Check(FerryWeightStreamerAcquire(streamer_.get(), block, InGraphTask(),
                                   stream));
  holders_.push_back(stream);
  if (std::exchange(held_, block)) return;
  for (const size_t index : blocks_[block]) {
    weights_[index].faces.PointAtSlot(true);
  }
  if (exported) AwaitCurrentStream();
}

void TorchStreamer::Release() {
  if (!held_) return;
  const size_t block = *held_;
  if (!InGraphTask()) {
    RequireOwnPass(std::this_thread::get_id(),
                   !scopes_.empty() || !backward_.expired());
  }
  const bool raw_writes = std::ranges::any_of(scopes_, [&](const Scope& scope) {
    return scope.raw_writes && scope.block == block;
  });
  for (const size_t index : blocks_[block]) {
    StreamedWeight& faces = weights_[index].faces;
    if (!faces.ShowsDeviceFace()) continue;
    if (faces.TakeVersionChange() || raw_writes) MarkChanged(index);
  }
  for (; !holders_.empty(); holders_.pop_back()) {
    Check(FerryWeightStreamerRelease(streamer_.get(), block, holders_.back()));
  }
  for (const size_t index : blocks_[block]) {
    weights_[index].faces.PointAtSlot(false);
  }
  held_.reset();
  if (!std::exchange(held_changed_, false)) return;
  for (const size_t index : blocks_[block]) {
    if (IsExported(index)) UseHome(index, /*write=*/false, nullptr);
  }
}

// A kernel that reads a weight many times, such as a matrix product, is far
// faster from a slot than across PCIe. This serves code that calls a block's
// parts by itself, and nodes that the block's outputs do not lead to.
void TorchStreamer::FetchFor(std::span<const Use> uses) {
  if (IsHeld(uses.front().weight)) return;
  if (!InBackward() && thread_ != std::this_thread::get_id()) return;
  // A running block keeps its slot, and an optimizer touches each weight once.
  if (WantedBlock() || !scopes_.empty()) return;
  const size_t block = weights_[uses.front().weight].blocks.front();
  const auto reads_block = [&](const Use& use) {
    return !use.write && Contains(weights_[use.weight].blocks, block);
  };
  if (std::ranges::all_of(uses, reads_block)) Hold(block);
}

void TorchStreamer::NoticeRawWrite(size_t index) {
  StreamedWeight& faces = weights_[index].faces;
  if (!faces.TakeVersionChange() || faces.IsForeign()) return;
  if (!faces.ShowsDeviceFace()) {
    const Use write = {index, true};
    UseOnHost({&write, 1}, false);
  } else if (IsHeld(index)) {
    MarkChanged(index);
  } else {
    UseHome(index, true, runtime_->CurrentStream());
  }
}

void TorchStreamer::MarkChanged(size_t index) {
  // A write-back would undo what NumPy has written.
  if (IsSlotStale(index)) return;
  Check(FerryWeightStreamerMarkChanged(streamer_.get(),
                                       weights_[index].path.c_str()));
  held_changed_ = writes_in_flight_ = true;
}

void TorchStreamer::UseHome(size_t index, bool write, FerryStream* stream) {
  Check(FerryWeightStreamerUseHome(
      streamer_.get(), weights_[index].path.c_str(), write, stream));
  writes_in_flight_ |= write && stream != nullptr;
}

}  // namespace ferry::pytorch
