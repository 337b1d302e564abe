// Actors that use the engine, the buffers and streamed weights.

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/buffers/buffer_registry.h"
#include "ferry/memory/residency/residency.h"
#include "ferry/tests/runtime/stress/actor.h"

namespace ferry::testing {
namespace {

// Passes a value along a chain of tensors, each dropped while it is being read.
class TransferActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (dice().OneIn(16)) FERRY_TRY(engine().pinned_pool().Trim());
    Stream& stream = AnyStream();
    const Value value = AnyValue(AnySize(48 * kKiB));
    const auto size = static_cast<int64_t>(value.size());
    FERRY_TRY_ASSIGN(last_, engine().allocator().AllocateTensor(
                                DType::kBytes, {size}, stream));
    FERRY_TRY(engine().CopyFromHost(last_, value.data(), size, stream));
    for (size_t hops = dice().Below(4); hops > 0; --hops) {
      const bool pinned = dice().OneIn(2);
      // A stride of 2 leaves gaps, which the last hop closes.
      const int64_t stride = hops > 1 && dice().OneIn(3) ? 2 : 1;
      FERRY_TRY_ASSIGN(
          Storage storage,
          pinned ? engine().pinned_pool().Allocate(size * stride)
                 : engine().allocator().Allocate(size * stride, stream));
      FERRY_ASSIGN_OR_RETURN(Layout layout,
                             Layout::Strided(DType::kBytes, {size}, {stride}));
      FERRY_ASSIGN_OR_RETURN(
          Tensor next, Tensor::View(std::move(storage), std::move(layout)));
      FERRY_TRY(engine().Copy(next, last_, stream).status());
      last_ = std::move(next);
    }
    if (dice().OneIn(6)) {
      FERRY_ASSIGN_OR_RETURN(const Storage host,
                             Storage::AllocatePageable(size));
      FERRY_TRY(engine().CopyToHost(host.data(), size, last_, stream));
      return reference().ExpectOnHost("a download", Tensor::Bytes(host), value);
    }
    Stream& reader = AnyStream();
    FERRY_TRY(reader.WaitFor(stream));
    last_.storage().RecordStream(reader);
    FERRY_TRY(reference().Expect("a copy", last_, value, reader));
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override { Give(parts, last_); }

 private:
  Tensor last_;
};

class BufferActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (ring_ == nullptr) return Start();
    Stream& stream = AnyStream();
    const Value value = AnyValue(AnySize(kCapacity / 4));
    const auto size = static_cast<int64_t>(value.size());
    if (dice().OneIn(4)) {
      FERRY_TRY_ASSIGN(const Tensor scratch,
                       runtime().buffers().workspaces().GetTensor(
                           {size}, DType::kBytes, "scratch", stream));
      FERRY_TRY(reference().Write(scratch, value, stream));
      FERRY_TRY(reference().Expect("a workspace", scratch, value, stream));
      return absl::OkStatus();
    }
    if (views_.size() > dice().Below(3)) FERRY_RETURN_IF_ERROR(Finish());
    if (buffer_ == nullptr) {
      FERRY_TRY_ASSIGN(buffer_, ring_->GetNextBuffer());
    }
    if (dice().OneIn(2)) {
      FERRY_ASSIGN_OR_RETURN(const Tensor source, Produce(value, stream));
      FERRY_TRY_ASSIGN(const BufferView view, buffer_->Add(source, stream));
      views_.push_back({view, value, &stream});
      return absl::OkStatus();
    }
    FERRY_TRY_ASSIGN(const BufferView view, buffer_->Allocate({size}, stream));
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor, view.tensor());
    if (tensor.space() == MemorySpace::kPinned) {
      FERRY_TRY(stream.device().NoteHostAccess(
          "filling a view", Access::Write(tensor.data(), value.size())));
      std::memcpy(tensor.data(), value.data(), value.size());
    } else {
      FERRY_TRY(reference().Write(tensor, value, stream));
    }
    views_.push_back({view, value, &stream});
    return absl::OkStatus();
  }

  // Reads every view, on any stream, and resets the buffer under the readers.
  absl::Status Finish() override {
    if (buffer_ == nullptr) return absl::OkStatus();
    for (const Written& written : views_) {
      Stream& reader = AnyStream();
      FERRY_TRY(buffer_->RecordStream(reader));
      FERRY_TRY(reader.WaitFor(*written.stream));
      FERRY_ASSIGN_OR_RETURN(const Tensor tensor, written.view.tensor());
      FERRY_TRY(reference().Expect("a view", tensor, written.value, reader));
    }
    FERRY_TRY(buffer_->Reset());
    views_.clear();
    buffer_.reset();
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override { Give(parts, ring_, buffer_, views_); }

 private:
  static constexpr size_t kCapacity = 32 * kKiB;

  struct Written {
    BufferView view;
    Value value;
    Stream* stream;
  };

  absl::Status Start() {
    const RingMemBuffer::Options options{
        .buffer = {.name = "ring",
                   .numel = kCapacity,
                   .dtype = DType::kBytes,
                   .space = dice().OneIn(3) ? MemorySpace::kPinned
                                            : MemorySpace::kDevice,
                   .alignment = 64 * dice().Below(3)},
        .num_buffers = 1 + dice().Below(2)};
    Stream& stream = AnyStream();
    FERRY_TRY_ASSIGN(ring_, runtime().buffers().AllocateRing(options, stream));
    return absl::OkStatus();
  }

  std::shared_ptr<RingMemBuffer> ring_;
  std::shared_ptr<MemoryBuffer> buffer_;
  std::vector<Written> views_;
};

// Streams a model's weights back and forth, changes some, and now and then
// closes the streamer and moves the whole tree. Weight 0 is in several groups.
class WeightActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (values_.size() < kWeights) return AddWeight();
    if (streamer_ == nullptr) return dice().OneIn(3) ? Move() : Open();
    if (dice().OneIn(25)) return Finish();
    if (dice().OneIn(20)) FERRY_TRY(streamer_->Evict());
    if (dice().OneIn(12)) turn_ = dice().Below(2 * groups_.size());
    const size_t turn = turn_++ % (2 * groups_.size());
    const bool forward = turn < groups_.size();
    return Use(forward ? turn : (2 * groups_.size()) - 1 - turn,
               forward ? Pass::kForward : Pass::kBackward);
  }

  absl::Status Finish() override {
    if (streamer_ == nullptr) return absl::OkStatus();
    FERRY_TRY(streamer_->Close());
    streamer_.reset();
    for (size_t i = 0; i < kWeights; ++i) {
      FERRY_TRY_ASSIGN(const Tensor weight, tree_->Get(Name(i)));
      FERRY_TRY(reference().ExpectOnHost("a host weight", weight, values_[i]));
    }
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override { Give(parts, tree_, streamer_); }

 private:
  static constexpr size_t kWeights = 6;
  static constexpr size_t kMaxWeight = 16 * kKiB;

  static std::string Name(size_t weight) { return absl::StrCat("w.", weight); }

  absl::Status AddWeight() {
    if (tree_ == nullptr) tree_ = runtime().residency().NewTree();
    const Value value = AnyValue(AnySize(kMaxWeight));
    Tensor tensor;
    if (dice().OneIn(2)) {
      FERRY_ASSIGN_OR_RETURN(tensor, Produce(value, AnyStream()));
    } else {
      FERRY_ASSIGN_OR_RETURN(const Storage storage,
                             Storage::AllocatePageable(value.size()));
      std::memcpy(storage.data(), value.data(), value.size());
      tensor = Tensor::Bytes(storage);
    }
    FERRY_TRY(tree_->Add(Name(values_.size()), tensor));
    values_.push_back(value);
    return absl::OkStatus();
  }

  absl::Status Move() {
    const auto space = static_cast<MemorySpace>(dice().Below(3));
    Stream& stream = AnyStream();
    const MoveOptions options{.blocking = dice().OneIn(3)};
    FERRY_TRY(tree_->Move("w", space, stream, options));
    if (space == MemorySpace::kPageable) return absl::OkStatus();
    Stream& reader = AnyStream();
    FERRY_TRY(tree_->RecordStream("w", reader));
    for (size_t i = 0; i < kWeights; ++i) {
      FERRY_TRY_ASSIGN(const Tensor weight, tree_->Get(Name(i)));
      // A weight that was on the device already has not moved.
      if (Stream* owner = weight.storage().stream()) {
        FERRY_TRY(reader.WaitFor(*owner));
      }
      FERRY_TRY(
          reference().Expect("a moved weight", weight, values_[i], reader));
    }
    return absl::OkStatus();
  }

  absl::Status Open() {
    groups_.clear();
    std::vector<WeightGroup> groups;
    for (size_t i = 1; i < kWeights; ++i) {
      groups_.push_back({i});
      groups.push_back({{Name(i)}});
      if (i == 1 || dice().OneIn(4)) {
        groups_.back().push_back(0);
        groups.back().paths.push_back(Name(0));
      }
    }
    Stream& stream = AnyStream();
    const WeightStreamer::Options options{
        .device_budget = ((2 + dice().Below(3)) * kMaxWeight) + (4 * kKiB)};
    FERRY_TRY_ASSIGN(streamer_,
                     WeightStreamer::Create(*tree_, groups, options, stream));
    return absl::OkStatus();
  }

  absl::Status Use(size_t group, Pass pass) {
    if (home_ == nullptr || dice().OneIn(3)) home_ = &AnyStream();
    FERRY_TRY(streamer_->Acquire(group, pass, *home_));
    for (const size_t i : groups_[group]) {
      FERRY_TRY_ASSIGN(const Tensor weight, streamer_->Get(Name(i)));
      FERRY_TRY(reference().Expect("a weight", weight, values_[i], *home_));
      if (!dice().OneIn(5)) continue;
      values_[i] = AnyValue(values_[i].size());
      FERRY_TRY(streamer_->MarkChanged(Name(i)));
      FERRY_TRY(reference().Write(weight, values_[i], *home_));
    }
    FERRY_TRY(streamer_->Release(group, *home_));
    return absl::OkStatus();
  }

  std::unique_ptr<WeightTree> tree_;
  std::unique_ptr<WeightStreamer> streamer_;
  std::vector<Value> values_;
  std::vector<std::vector<size_t>> groups_;
  Stream* home_ = nullptr;
  size_t turn_ = 0;
};

}  // namespace

std::unique_ptr<Actor> MakeTransferActor(Stage& stage, uint64_t seed) {
  return std::make_unique<TransferActor>(stage, seed);
}

std::unique_ptr<Actor> MakeBufferActor(Stage& stage, uint64_t seed) {
  return std::make_unique<BufferActor>(stage, seed);
}

std::unique_ptr<Actor> MakeWeightActor(Stage& stage, uint64_t seed) {
  return std::make_unique<WeightActor>(stage, seed);
}

}  // namespace ferry::testing
