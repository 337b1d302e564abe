// Actors that bring batches in and take metrics out.

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_fields.h"
#include "ferry/loader/token_loader.h"
#include "ferry/loader/token_source.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/readback/delayed_handler.h"
#include "ferry/tests/runtime/stress/actor.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

class StagingActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (staging_ == nullptr) return Start();
    if (held_.size() > dice().Below(4)) return ReadOldest();
    Held next{.stream = &AnyStream()};
    std::vector<HostField> fields;
    for (const FieldSpec& spec : staging_->schema().fields()) {
      const Value& value =
          next.values.emplace_back(AnyValue(AnySize(spec.max_elements)));
      fields.push_back(HostField::Of(spec.name, value));
    }
    std::vector<Destination> into;
    if (dice().OneIn(3)) into.push_back({.field = "f0", .tensor = fixed_});
    if (dice().OneIn(2)) {
      FERRY_TRY_ASSIGN(next.batch,
                       staging_->Upload(fields, *next.stream, into));
    } else {
      FERRY_TRY_ASSIGN(PinnedStaging::Slot slot, staging_->Acquire());
      for (size_t i = 0; i < fields.size(); ++i) {
        FERRY_TRY_ASSIGN(void* data, slot.Resize(fields[i].name, DType::kUInt8,
                                                 fields[i].shape));
        std::memcpy(data, fields[i].data, next.values[i].size());
      }
      if (dice().OneIn(8)) return absl::OkStatus();
      if (dice().OneIn(4)) next.host = slot.host();
      // NOLINTNEXTLINE(bugprone-use-after-move): a failure keeps the slot.
      FERRY_TRY_ASSIGN(next.batch,
                       staging_->Submit(std::move(slot), *next.stream, into));
    }
    // The next batch may overwrite a fixed address.
    if (!into.empty()) return Read(next);
    held_.push_back(std::move(next));
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    while (!held_.empty()) FERRY_RETURN_IF_ERROR(ReadOldest());
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override {
    Give(parts, staging_, fixed_, held_);
  }

 private:
  static constexpr int64_t kMaxField = 8 * kKiB;

  struct Held {
    Stream* stream;
    Batch batch;
    Batch host;
    std::vector<Value> values;
  };

  absl::Status Start() {
    PinnedStaging::Options options{.slots =
                                       1 + static_cast<int>(dice().Below(3))};
    for (size_t i = 0, count = 1 + dice().Below(3); i < count; ++i) {
      options.fields.push_back(
          {absl::StrCat("f", i), DType::kUInt8, AnySize(kMaxField)});
    }
    FERRY_ASSIGN_OR_RETURN(
        fixed_, Produce(AnyValue(kMaxField), AnyStream(), DType::kUInt8));
    FERRY_TRY_ASSIGN(staging_, runtime().NewStaging(options));
    return absl::OkStatus();
  }

  absl::Status Read(const Held& held) {
    Stream& reader = AnyStream();
    if (&reader != held.stream) FERRY_TRY(held.batch.UseOn(reader));
    for (size_t i = 0; i < held.values.size(); ++i) {
      for (Stream* stream : {held.stream, &reader}) {
        FERRY_TRY(reference().Expect("a batch", held.batch[i], held.values[i],
                                     *stream));
      }
      if (held.host.size() == 0) continue;
      FERRY_TRY(reference().ExpectOnHost("a batch's host copy", held.host[i],
                                         held.values[i]));
    }
    return absl::OkStatus();
  }

  absl::Status ReadOldest() {
    FERRY_RETURN_IF_ERROR(Read(held_.front()));
    held_.pop_front();
    return absl::OkStatus();
  }

  std::shared_ptr<PinnedStaging> staging_;
  Tensor fixed_;
  std::deque<Held> held_;
};

// The start of the corpus as a text file, which has one token for each byte.
class TokenFile {
 public:
  static constexpr size_t kTokens = 64 * kKiB;

  TokenFile() {
    const int file = mkstemp(path_.data());
    ABSL_CHECK_EQ(write(file, Reference::Corpus().data(), kTokens),
                  static_cast<ssize_t>(kTokens));
    close(file);
  }
  ~TokenFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

 private:
  std::string path_ = ::testing::TempDir() + "tokens.XXXXXX";
};

class LoaderActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (loader_ == nullptr) return Start();
    // Each batch needs one token beyond its inputs.
    if (dice().OneIn(10) || position_ + tokens_ >= TokenFile::kTokens) {
      position_ = 0;
      tokens_ = start_.batch_size.tokens;
      FERRY_TRY(loader_->Seek(start_));
    } else if (dice().OneIn(6) && position_ + kMaxTokens < TokenFile::kTokens) {
      tokens_ = AnySize(kMaxTokens);
      FERRY_TRY(loader_->SetBatchSize({.tokens = tokens_}));
    }
    Stream& stream = AnyStream();
    FERRY_TRY_ASSIGN(last_, loader_->Next(stream));
    const Value bytes = Reference::Corpus().subspan(position_, tokens_);
    position_ += tokens_;
    const std::vector<int32_t> inputs(bytes.begin(), bytes.end());
    const Value value = reference().Keep(inputs.data(), 4 * inputs.size());
    FERRY_TRY(reference().Expect("tokens", last_.device[0], value, stream));
    return reference().ExpectOnHost("host tokens", last_.host[0], value);
  }

  void Dismantle(Parts& parts) override {
    Give(parts, staging_, loader_, last_);
  }

 private:
  static constexpr size_t kMaxTokens = 512;

  absl::Status Start() {
    static const TokenFile kFile;
    FERRY_ASSIGN_OR_RETURN(
        const auto source,
        TokenSource::Open(kFile.path(), {.format = TokenFormat::kText}));
    const int slots = 1 + static_cast<int>(dice().Below(3));
    FERRY_TRY_ASSIGN(staging_,
                     runtime().NewStaging(
                         {.slots = slots, .fields = TokenFields(kMaxTokens)}));
    tokens_ = AnySize(kMaxTokens);
    const TokenLoader::Options options{
        .batch_size = {.tokens = tokens_},
        .prefetch = static_cast<int>(dice().Below(3))};
    FERRY_TRY_ASSIGN(loader_, TokenLoader::Create(*staging_, source, options));
    start_ = loader_->cursor();
    return absl::OkStatus();
  }

  std::shared_ptr<PinnedStaging> staging_;
  std::unique_ptr<TokenLoader> loader_;
  TokenBatch last_;
  LoaderCursor start_;
  size_t position_ = 0;
  size_t tokens_ = 0;
};

class ReadbackActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    DelayedDeviceHostHandler& handler = runtime().readback();
    while (true) {
      const bool poll = dice().OneIn(4);
      FERRY_TRY_ASSIGN(const auto due,
                       poll ? handler.Poll() : handler.TakeDue());
      if (!due) break;
      FERRY_RETURN_IF_ERROR(Check(*due));
    }
    Stream& stream = AnyStream();
    NamedValues tensors;
    std::vector<Value> values;
    for (size_t i = dice().Below(4); i > 0; --i) {
      values.push_back(AnyValue(AnySize(24 * kKiB)));
      FERRY_ASSIGN_OR_RETURN(Tensor tensor, Produce(values.back(), stream));
      tensors.Add(absl::StrCat(i), std::move(tensor));
    }
    if (dice().OneIn(8)) {
      FERRY_TRY_ASSIGN(unread_,
                       FutureTensors::DeviceToHost(engine(), tensors, stream));
    } else {
      FERRY_TRY(handler.Stage(stream, tensors));
      if (!values.empty()) pending_.push_back(std::move(values));
    }
    for (const NamedValues::Entry& entry : tensors.entries()) {
      FERRY_TRY(stream.Fill(entry.tensor.data(), 0xee, entry.tensor.nbytes()));
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    while (!pending_.empty()) {
      FERRY_TRY_ASSIGN(const auto result, runtime().readback().Wait());
      if (!result) return absl::DataLossError("a step was never read back");
      FERRY_RETURN_IF_ERROR(Check(*result));
    }
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override { Give(parts, unread_, last_); }

 private:
  absl::Status Check(const StepResult& result) {
    if (pending_.empty() || pending_.front().size() != result.values.size()) {
      return absl::DataLossError("steps were read back out of order");
    }
    for (size_t i = 0; i < result.values.size(); ++i) {
      FERRY_TRY(reference().ExpectOnHost("a metric", result.values[i].tensor,
                                         pending_.front()[i]));
    }
    pending_.pop_front();
    last_ = result.values;
    return absl::OkStatus();
  }

  std::deque<std::vector<Value>> pending_;
  std::optional<FutureTensors> unread_;
  NamedValues last_;
};

}  // namespace

std::unique_ptr<Actor> MakeStagingActor(Stage& stage, uint64_t seed) {
  return std::make_unique<StagingActor>(stage, seed);
}

std::unique_ptr<Actor> MakeLoaderActor(Stage& stage, uint64_t seed) {
  return std::make_unique<LoaderActor>(stage, seed);
}

std::unique_ptr<Actor> MakeReadbackActor(Stage& stage, uint64_t seed) {
  return std::make_unique<ReadbackActor>(stage, seed);
}

}  // namespace ferry::testing
