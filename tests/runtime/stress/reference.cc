#include "ferry/tests/runtime/stress/reference.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"

namespace ferry::testing {
namespace {

constexpr size_t kCorpusBytes = 4 * kMiB;
constexpr size_t kSnapshotBytes = 256 * kMiB;
constexpr uint8_t kPoison = 0xff;

std::vector<uint8_t> MakeCorpus() {
  std::vector<uint8_t> corpus = SeededBytes(kCorpusBytes, 1);
  uint8_t* bytes = corpus.data();
  for (size_t i = 1; i < kCorpusBytes; i += 2) {
    const size_t stretch = i / (32 * kKiB) % 16;
    if (stretch == 5) {
      bytes[i - 1] = bytes[i] = 0;
    } else if (stretch < 13) {
      bytes[i] = (bytes[i] & 0x81) | 0x3e;  // A sign and four exponents.
    }
  }
  return corpus;
}

class PoisoningAllocator final : public DeviceAllocator {
 private:
  struct Owner final : StorageOwner {
    ~Owner() override {
      // A captured fill would never run, and would outlive its memory.
      if (stream->IsCapturing().value_or(true)) return;
      stream->device().Fail(stream->Fill(block.data, kPoison, size));
    }
    Block block;
    size_t size = 0;
    std::shared_ptr<Stream> stream;
  };

  absl::StatusOr<Block> AllocateBlock(size_t size, Stream& stream) override {
    FERRY_ASSIGN_OR_RETURN(Block block,
                           DeviceAllocator::AllocateBlock(size, stream));
    void* data = block.data;
    FERRY_RETURN_IF_ERROR(stream.Fill(data, kPoison, size));
    auto owner = std::make_unique<Owner>();
    owner->block = std::move(block);
    owner->size = size;
    owner->stream = stream.shared_from_this();
    return Block{.data = data, .owner = std::move(owner)};
  }
};

}  // namespace

Value Reference::Corpus() {
  static const auto* const kCorpus = new std::vector<uint8_t>(MakeCorpus());
  return *kCorpus;
}

Reference::Reference(std::shared_ptr<Device> device)
    : device_(std::move(device)), source_(Corpus().data()) {
  if (device_->kind() == DeviceKind::kCuda) {
    source_ = pinned_ = static_cast<uint8_t*>(
        ValueOrDie(device_->AllocatePinned(kCorpusBytes + kSnapshotBytes)));
    std::ranges::copy(Corpus(), pinned_);
  } else {
    device_->Fail(device_->Pin(const_cast<uint8_t*>(source_), kCorpusBytes));
  }
}

Reference::~Reference() {
  device_->Fail(device_->SynchronizeAll());
  device_->Fail(
      pinned_ != nullptr
          ? device_->FreePinned(pinned_)
          : device_->Unpin(const_cast<uint8_t*>(source_), kCorpusBytes));
}

Value Reference::Keep(const void* data, size_t size) {
  const auto* bytes = static_cast<const uint8_t*>(data);
  const std::scoped_lock lock(mutex_);
  return kept_.emplace_back(bytes, bytes + size);
}

absl::Status Reference::Write(const Tensor& tensor, Value value,
                              Stream& stream) {
  const uint8_t* from = source_ + (value.data() - Corpus().data());
  return stream.CopyByKernel({{tensor.data(), from, value.size()}});
}

absl::Status Reference::Expect(const char* what, const Tensor& tensor,
                               Value value, Stream& stream) {
  if (tensor.span_bytes() != value.size()) {
    return absl::DataLossError(absl::StrCat(what, " has ", tensor.span_bytes(),
                                            " bytes, not ", value.size()));
  }
  const void* data = tensor.data();
  if (pinned_ == nullptr) {
    return stream.LaunchHostKernel(what, {Access::Read(data, value.size())},
                                   [=, this] { Compare(what, data, value); });
  }
  const std::scoped_lock lock(mutex_);
  if (value.size() > kSnapshotBytes - used_) {
    return absl::OutOfRangeError("the program reads more than can be kept");
  }
  const size_t offset = kCorpusBytes + used_;
  FERRY_RETURN_IF_ERROR(
      stream.CopyByKernel({{pinned_ + offset, data, value.size()}}));
  snapshots_.push_back({.what = what, .offset = offset, .value = value});
  used_ += RoundUp(value.size(), 16);
  return absl::OkStatus();
}

absl::Status Reference::ExpectOnHost(const char* what, const Tensor& tensor,
                                     Value value) {
  if (tensor.span_bytes() != value.size()) {
    return absl::DataLossError(absl::StrCat(what, " has the wrong size"));
  }
  FERRY_RETURN_IF_ERROR(
      device_->NoteHostAccess(what, Access::Read(tensor.data(), value.size())));
  Compare(what, tensor.data(), value);
  return absl::OkStatus();
}

void Reference::Compare(const char* what, const void* data, Value value) {
  const bool same =
      value.empty() || std::memcmp(data, value.data(), value.size()) == 0;
  const std::scoped_lock lock(mutex_);
  ++compared_;
  if (same) return;
  const auto* wrong = std::mismatch(value.begin(), value.end(),
                                    static_cast<const uint8_t*>(data))
                          .first;
  first_difference_.Update(absl::DataLossError(
      absl::StrCat(what, " of ", value.size(), " bytes differs from byte ",
                   wrong - value.begin())));
}

absl::StatusOr<size_t> Reference::Verify() {
  const absl::Status idle = device_->SynchronizeAll();
  for (const Snapshot& snapshot : std::exchange(snapshots_, {})) {
    if (!idle.ok()) break;
    Compare(snapshot.what, pinned_ + snapshot.offset, snapshot.value);
  }
  kept_.clear();
  used_ = 0;
  FERRY_RETURN_IF_ERROR(std::exchange(first_difference_, absl::OkStatus()));
  FERRY_RETURN_IF_ERROR(idle);
  return std::exchange(compared_, 0);
}

std::shared_ptr<DeviceAllocator> MakePoisoningAllocator() {
  return std::make_shared<PoisoningAllocator>();
}

}  // namespace ferry::testing
