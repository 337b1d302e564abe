#include "ferry/runtime/c_api/loader.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <thread>
#include <utility>

#include "absl/status/status.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/slots.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using c_api::ToStatus;

constexpr int64_t kOne = 1;

// On the `host` back end device memory can be read directly.
int32_t First(const FerryBatch* batch, size_t field) {
  return *FerryBatchTensor(batch, field)->tensor.data<int32_t>();
}

FerryError* WriteExtra(FerrySlot* slot, int32_t value) {
  void* data = nullptr;
  FerryError* error =
      FerrySlotResize(slot, "extra", FERRY_INT32, &kOne, 1, &data);
  if (error == nullptr) *static_cast<int32_t*>(data) = value;
  return error;
}

class CApiLoaderTest : public ::testing::Test, public TempFolder {
 protected:
  CApiLoaderTest() {
    const FerryFieldSpec fields[] = {{"inputs", FERRY_INT32, 16},
                                     {"targets", FERRY_INT32, 16},
                                     {"extra", FERRY_INT32, 1}};
    const char* pattern = path_.c_str();
    FERRY_EXPECT_OK(
        ToStatus(FerryRuntimeCreate("", 0, "host", nullptr, &runtime_)));
    FERRY_EXPECT_OK(ToStatus(FerryStreamCreate(runtime_, &stream_)));
    FERRY_EXPECT_OK(
        ToStatus(FerryStagingCreate(runtime_, fields, 3, 1, &staging_)));
    FERRY_EXPECT_OK(
        ToStatus(FerryTokenSourceOpen(&pattern, 1, "auto", 0, &source_)));
  }

  ~CApiLoaderTest() override {
    FerryRuntimeDestroy(runtime_);
    FerryStagingDestroy(staging_);
    FerryTokenSourceDestroy(source_);
    FerryStreamDestroy(stream_);
  }

  // The first element of a field of the next batch.
  absl::StatusOr<int32_t> Next(FerryLoader* loader, size_t field) {
    FerryTokenBatch batch = {};
    FERRY_RETURN_IF_ERROR(
        ToStatus(FerryLoaderNext(loader, stream_, nullptr, 0, &batch)));
    const int32_t first = First(batch.device, field);
    EXPECT_EQ(First(batch.host, field), first);
    FerryBatchDestroy(batch.device);
    FerryBatchDestroy(batch.host);
    return first;
  }

  std::string path_ = Write("t.bin", LlmcBytes(CountingTokens(31, 100)));
  FerryRuntime* runtime_ = nullptr;
  FerryStream* stream_ = nullptr;
  FerryStaging* staging_ = nullptr;
  FerryTokenSource* source_ = nullptr;
};

TEST_F(CApiLoaderTest, DescribesAndReadsASource) {
  EXPECT_EQ(FerryTokenSourceTokens(source_), 31);
  ASSERT_EQ(FerryTokenSourceShardCount(source_), 1);
  EXPECT_STREQ(FerryTokenSourceShard(source_, 0).format, "llmc");
  int32_t token = 0;
  FERRY_ASSERT_OK(ToStatus(FerryTokenSourceRead(source_, 30, 1, &token)));
  EXPECT_EQ(token, 130);
}

TEST_F(CApiLoaderTest, ASlotIsFilledInPlaceAndSubmittedOnce) {
  FerrySlot* slot = nullptr;
  FerryBatch* batch = nullptr;
  FERRY_ASSERT_OK(
      ToStatus(FerryStagingAcquire(staging_, FERRY_NO_TIMEOUT, &slot)));
  FERRY_EXPECT_ERROR(ToStatus(FerryStagingAcquire(staging_, 0, &slot)),
                     kDeadlineExceeded, "lent");
  FERRY_EXPECT_OK(ToStatus(WriteExtra(slot, 7)));
  const auto submit = [&] {
    return ToStatus(
        FerryStagingSubmit(staging_, slot, stream_, nullptr, 0, &batch));
  };
  FERRY_ASSERT_OK(submit());
  FERRY_EXPECT_ERROR(submit(), kInvalidArgument, "already been submitted");
  EXPECT_EQ(First(batch, 2), 7);
  FerrySlotDestroy(slot);
  FerryBatchDestroy(batch);
}

TEST_F(CApiLoaderTest, TheRuntimeCountsALoaderWhoseStagingWasDropped) {
  FerryLoaderOptions options = FerryLoaderDefaults(runtime_);
  options.batch_size.tokens = 4;
  options.prefetch = 0;
  FerryLoader* loader = nullptr;
  FERRY_ASSERT_OK(
      ToStatus(FerryLoaderCreate(staging_, source_, &options, &loader)));
  FerryStagingDestroy(std::exchange(staging_, nullptr));
  for (int i = 0; i < 7; ++i) FERRY_EXPECT_OK(Next(loader, 0));
  FerryString* stats = FerryRuntimeStatsJson(runtime_);
  EXPECT_NE(stats->text.find("\"batches\": 7"), std::string::npos)
      << stats->text;
  FerryStringDestroy(stats);
  FerryLoaderDestroy(loader);
}

TEST_F(CApiLoaderTest, WithNoTimeoutItWaitsForTheBatch) {
  FerrySlot* only_slot = nullptr;
  FERRY_ASSERT_OK(
      ToStatus(FerryStagingAcquire(staging_, FERRY_NO_TIMEOUT, &only_slot)));
  FerryLoaderOptions options = FerryLoaderDefaults(runtime_);
  options.batch_size.tokens = 4;
  FerryLoader* loader = nullptr;
  FERRY_ASSERT_OK(
      ToStatus(FerryLoaderCreate(staging_, source_, &options, &loader)));
  EXPECT_FALSE(FerryLoaderWaitReady(loader, 0));
  std::thread lender(FerrySlotDestroy, only_slot);
  EXPECT_TRUE(FerryLoaderWaitReady(loader, FERRY_NO_TIMEOUT));
  lender.join();
  FerryLoaderDestroy(loader);
}

TEST_F(CApiLoaderTest, DerivesResizesResumesAndEnds) {
  int releases = 0;
  FerryLoaderOptions options = FerryLoaderDefaults(runtime_);
  options.epochs = 1;
  options.derive_owner = {&releases, [](void* n) { ++*static_cast<int*>(n); }};
  options.derive = [](void*, FerrySlot* slot, uint64_t) {
    FerryBatch* host = FerrySlotHost(slot);
    const int32_t negated = -First(host, 0);
    FerryBatchDestroy(host);
    return WriteExtra(slot, negated);
  };
  FerryLoader* loader = nullptr;
  const auto create = [&] {
    return ToStatus(FerryLoaderCreate(staging_, source_, &options, &loader));
  };
  FERRY_EXPECT_ERROR(create(), kInvalidArgument, "batch size is 0");
  EXPECT_EQ(releases, 1);

  options.batch_size.tokens = 4;
  FERRY_ASSERT_OK(create());
  EXPECT_EQ(ValueOrDie(Next(loader, 2)), -100);
  const FerryBatchSize larger = {13};
  FERRY_EXPECT_OK(ToStatus(FerryLoaderSetBatchSize(loader, &larger)));
  FerryString* cursor = FerryLoaderCursor(loader);
  FerryLoaderDestroy(loader);
  EXPECT_EQ(releases, 2);

  options.cursor = FerryStringData(cursor);
  options.cursor_size = FerryStringSize(cursor);
  FERRY_ASSERT_OK(create());
  EXPECT_EQ(FerryLoaderBatchSize(loader).tokens, 13);
  EXPECT_EQ(ValueOrDie(Next(loader, 0)), 104);
  EXPECT_EQ(ValueOrDie(Next(loader, 1)), 118);
  FERRY_EXPECT_ERROR(Next(loader, 0), kOutOfRange, "ended");
  FERRY_EXPECT_OK(
      ToStatus(FerryLoaderSeek(loader, options.cursor, options.cursor_size)));
  EXPECT_EQ(ValueOrDie(Next(loader, 0)), 104);
  EXPECT_EQ(FerryLoaderGetStats(loader).tokens, 39);
  FerryStringDestroy(cursor);
  FerryLoaderDestroy(loader);
}

}  // namespace
}  // namespace ferry::testing
