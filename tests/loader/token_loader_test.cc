#include "ferry/loader/token_loader.h"

#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "ferry/memory/base/status_macros.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr std::chrono::seconds kLong(30);

class TokenLoaderTest : public DeviceTest, public TempFolder {
 protected:
  TokenLoaderTest() {
    std::vector<FieldSpec> fields = TokenFields(64, 40);
    fields.push_back({"pairs", DType::kInt32, 64});
    staging_ = ValueOrDie(PinnedStaging::Create(*engine_, {4, fields}));
  }

  std::unique_ptr<TokenLoader> Make(TokenLoader::Options options) {
    return ValueOrDie(
        TokenLoader::Create(*staging_, source_, std::move(options)));
  }

  Tokens Read(const Tensor& tensor) {
    return Download<int32_t>(*engine_, stream(), tensor);
  }

  Tokens NextInputs(TokenLoader& loader) {
    return Read(ValueOrDie(loader.Next(stream())).device[0]);
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::unique_ptr<PinnedStaging> staging_;
  std::shared_ptr<const TokenSource> source_ =
      Source({CountingTokens(101), CountingTokens(60, 1000)});
};

TEST_P(TokenLoaderTest, GoesThroughShardsAndEpochsWhileTheHostRunsAhead) {
  for (const int prefetch : {0, 1, 3, 8}) {
    const auto loader =
        Make({.batch_size = {20, 5}, .epochs = 2, .prefetch = prefetch});
    Delay(stream());
    std::vector<TokenBatch> batches;
    batches.reserve(14);
    for (int i = 0; i < 14; ++i) {
      batches.push_back(ValueOrDie(loader->Next(stream())));
    }
    for (int i = 0; i < 2; ++i) {
      FERRY_EXPECT_ERROR(loader->Next(stream()), kOutOfRange, "14 batches");
    }
    for (int i = 0; i < 14; ++i) {
      const TokenBatch& batch = batches[i];
      const int first = i % 7 < 5 ? i % 7 * 20 : 1000 + (i % 7 - 5) * 20;
      EXPECT_EQ(batch.index, i);
      EXPECT_EQ(batch.epoch, i / 7);
      EXPECT_EQ(batch.device[1].layout().ToString(), "int64[4, 5]");
      EXPECT_EQ(Read(batch.device[0]), CountingTokens(20, first));
      EXPECT_EQ(Download<int64_t>(*engine_, stream(), batch.device[1]).back(),
                first + 20);
      const int32_t* host = batch.host[0].data<int32_t>();
      EXPECT_EQ(Tokens(host, host + 20), CountingTokens(20, first));
    }
    EXPECT_EQ(loader->stats().tokens, 280);
  }
}

TEST_P(TokenLoaderTest, ANewBatchSizeAppliesToTheVeryNextBatch) {
  const auto loader = Make({.batch_size = {10}, .prefetch = 3});
  EXPECT_EQ(NextInputs(*loader), CountingTokens(10, 0));
  ASSERT_TRUE(loader->WaitReady(kLong));
  FERRY_ASSERT_OK(loader->SetBatchSize({30}));
  EXPECT_EQ(NextInputs(*loader), CountingTokens(30, 10));
  FERRY_EXPECT_ERROR(loader->SetBatchSize({65}), kInvalidArgument,
                     "field \"inputs\" has 65 elements");
  EXPECT_EQ(NextInputs(*loader), CountingTokens(30, 40));
}

TEST_P(TokenLoaderTest, ResumesFromTheLastBatchConsumedNotTheLastPrefetched) {
  Tokens documents = CountingTokens(400, 1);
  for (size_t i = 0; i < documents.size(); i += 3 + i % 4) documents[i] = 0;
  source_ = Source({documents, Tokens(documents.rbegin(), documents.rend())});
  for (const BatchRule rule :
       {BatchRule::kContiguous, BatchRule::kDocumentAligned}) {
    TokenLoader::Options options = {.batch_size = {12},
                                    .plan = {.rule = rule,
                                             .bos_token = 0,
                                             .rank = 1,
                                             .world_size = 2,
                                             .shuffle_seed = 7},
                                    .prefetch = 3};
    const auto whole = Make(options);
    std::vector<LoaderCursor> cursors;
    std::vector<Tokens> batches;
    for (int i = 0; i < 30; ++i) {
      FERRY_ASSERT_OK(whole->SetBatchSize({i < 4 ? 12U : 30U}));
      ASSERT_TRUE(whole->WaitReady(kLong));
      cursors.push_back(whole->cursor());
      batches.push_back(NextInputs(*whole));
    }
    EXPECT_GT(cursors.back().position.epoch, 0);

    // The cursor brings the batch size and the size of the shuffled blocks.
    options.batch_size = {50};
    options.resume = cursors[5];
    const auto resumed = Make(options);
    for (int i = 5; i < 30; ++i) EXPECT_EQ(NextInputs(*resumed), batches[i]);
    EXPECT_EQ(resumed->cursor(), whole->cursor());
    for (int i = 29; i >= 0; --i) {
      FERRY_ASSERT_OK(resumed->Seek(cursors[i]));
      EXPECT_EQ(NextInputs(*resumed), batches[i]);
    }
  }
}

TEST_P(TokenLoaderTest, RefusesAnotherRunsCursorByName) {
  const auto loader = Make({.batch_size = {10}});
  NextInputs(*loader);
  const LoaderCursor cursor = loader->cursor();
  const auto resume = [&](const BatchPlan& plan) {
    return TokenLoader::Create(
        *staging_, source_,
        {.batch_size = {10}, .plan = plan, .resume = cursor});
  };
  FERRY_EXPECT_ERROR(resume({.world_size = 2}), kFailedPrecondition,
                     "world size 1, but this loader has world size 2");
  FERRY_EXPECT_ERROR(resume({.shuffle_seed = 4}), kFailedPrecondition,
                     "shuffle_seed none");
  source_ = Source({CountingTokens(101), CountingTokens(60, 1000)}, "moved");
  FERRY_EXPECT_OK(resume({}));
  source_ = Source({CountingTokens(101), CountingTokens(60, 1001)}, "other");
  FERRY_EXPECT_ERROR(resume({}), kFailedPrecondition, "other data");
  FERRY_EXPECT_ERROR(resume({}), kFailedPrecondition, "shard0.bin");

  LoaderCursor damaged = cursor;
  damaged.position.shard = 2;
  FERRY_EXPECT_ERROR(loader->Seek(damaged), kDataLoss, "damaged");
  EXPECT_EQ(NextInputs(*loader), CountingTokens(10, 10));
}

TEST_P(TokenLoaderTest, TrainingAndValidationShareEvenOneSlot) {
  staging_ = ValueOrDie(PinnedStaging::Create(*engine_, {1, TokenFields(64)}));
  const auto train = Make({.batch_size = {4}});
  const auto validate = Make({.batch_size = {64}});
  staging_.reset();
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(NextInputs(*train), CountingTokens(4, 4 * i));
    EXPECT_EQ(NextInputs(*validate), CountingTokens(64));
  }
}

TEST_P(TokenLoaderTest, FixedAddressesChangeOnlyAfterTheStepThatReadsThem) {
  for (const int prefetch : {0, 2}) {
    const auto loader = Make({.batch_size = {10}, .prefetch = prefetch});
    const Tensor fixed = Upload(*engine_, stream(), Tokens(10), DType::kInt32);
    FERRY_EXPECT_ERROR(loader->Next(stream(), {{"targets", fixed}}),
                       kInvalidArgument, "destination of field \"targets\"");
    std::vector<Tensor> seen;
    for (int i = 0; i < 8; ++i) {
      FERRY_ASSERT_OK(loader->Next(stream(), {{"inputs", fixed}}));
      Delay(stream(), 500);
      seen.push_back(ValueOrDie(
          engine_->allocator().AllocateTensor(DType::kInt32, {10}, stream())));
      FERRY_ASSERT_OK(engine_->Copy(seen.back(), fixed, stream()));
    }
    for (int i = 0; i < 8; ++i) {
      EXPECT_EQ(Read(seen[i]), CountingTokens(10, 10 * i));
    }
  }
}

TEST_P(TokenLoaderTest, DerivesFieldsAndRetriesABatchWhoseHookFailed) {
  bool failed = false;
  const auto derive = [&](PinnedStaging::Slot& slot, uint64_t index) {
    if (index == 1 && !std::exchange(failed, true)) {
      return absl::OutOfRangeError("no such n-gram");
    }
    const int32_t* inputs = slot.host()[0].data<int32_t>();
    FERRY_ASSIGN_OR_RETURN(const auto pairs,
                           slot.Resize<int32_t>("pairs", {2}));
    for (int i = 0; i < 2; ++i) pairs[i] = inputs[i] + inputs[i + 1];
    return absl::OkStatus();
  };
  const auto loader = Make({.batch_size = {3}, .derive = derive});
  EXPECT_EQ(Read(ValueOrDie(loader->Next(stream())).device[3]), (Tokens{1, 3}));
  FERRY_EXPECT_ERROR(loader->Next(stream()), kInvalidArgument,
                     "batch 1: no such n-gram");
  EXPECT_EQ(Read(ValueOrDie(loader->Next(stream())).device[3]), (Tokens{7, 9}));
}

TEST_P(TokenLoaderTest, MayBeDestroyedOnItsOwnThread) {
  std::promise<std::unique_ptr<TokenLoader>> handed_over;
  const auto freed = std::make_shared<std::promise<void>>();
  // The hook alone holds this. It reports when the thread has ended, in a way
  // that TSan can follow, which set_value_at_thread_exit is not.
  std::shared_ptr<void> witness(nullptr, [freed](void*) {
    thread_local const std::shared_ptr<void> at_exit(
        nullptr, [freed](void*) { freed->set_value(); });
  });
  const std::future<void> ended = freed->get_future();
  int calls = 0;
  std::future<std::unique_ptr<TokenLoader>> loader = handed_over.get_future();
  TokenLoader::Options options = {.batch_size = {10}};
  options.derive = [&, witness = std::move(witness)](PinnedStaging::Slot&,
                                                     uint64_t) {
    loader.get().reset();
    ++calls;
    return absl::OkStatus();
  };
  // The thread must be the last to hold the hook.
  std::unique_ptr<TokenLoader> made = Make(std::exchange(options, {}));
  handed_over.set_value(std::move(made));
  ASSERT_EQ(ended.wait_for(kLong), std::future_status::ready);
  EXPECT_EQ(calls, 1);
}

TEST_P(TokenLoaderTest, TheThreadsErrorsComeAfterTheGoodBatches) {
  source_ = Source({CountingTokens(100)}, "small", /*vocab_size=*/25);
  const auto loader = Make({.batch_size = {10}, .prefetch = 4});
  EXPECT_EQ(NextInputs(*loader), CountingTokens(10, 0));
  EXPECT_EQ(NextInputs(*loader), CountingTokens(10, 10));
  FERRY_EXPECT_ERROR(loader->Next(stream()), kInvalidArgument,
                     "small0.bin: token 25 is 25");
  ASSERT_EQ(truncate(Path("small0.bin").c_str(), 1030), 0);
  FERRY_EXPECT_ERROR(loader->Next(stream()), kDataLoss, "has shrunk");
  EXPECT_EQ(loader->cursor().position.batches, 2);
}

TEST_P(TokenLoaderTest, CountsTheTimeThatASlowReaderCosts) {
  const auto slow = [](PinnedStaging::Slot&, uint64_t) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    return absl::OkStatus();
  };
  const auto loader = Make({.batch_size = {10}, .prefetch = 1, .derive = slow});
  for (int i = 0; i < 100 && loader->stats().starvations == 0; ++i) {
    FERRY_ASSERT_OK(loader->Next(stream()));
  }
  EXPECT_GT(loader->stats().starved_ns, 0);
  EXPECT_EQ(staging_->stats().starved_ns, loader->stats().starved_ns);

  ASSERT_TRUE(loader->WaitReady(kLong));
  const int64_t before = loader->stats().starved_ns;
  FERRY_ASSERT_OK(loader->Next(stream()));
  EXPECT_EQ(loader->stats().starved_ns, before);
}

TEST_P(TokenLoaderTest, ReportsThatItsThreadCannotStart) {
  // No system has room for a stack of this size.
  pthread_attr_t usual;
  pthread_attr_t huge;
  ASSERT_EQ(pthread_getattr_default_np(&usual), 0);
  ASSERT_EQ(pthread_attr_init(&huge), 0);
  ASSERT_EQ(pthread_attr_setstacksize(&huge, size_t{1} << 60), 0);
  Make({.batch_size = {10}});  // A driver starts its own threads now.
  ASSERT_EQ(pthread_setattr_default_np(&huge), 0);
  const auto loader =
      TokenLoader::Create(*staging_, source_, {.batch_size = {10}});
  ASSERT_EQ(pthread_setattr_default_np(&usual), 0);
  pthread_attr_destroy(&huge);
  pthread_attr_destroy(&usual);
  FERRY_EXPECT_ERROR(loader.status(), kResourceExhausted, "loader.prefetch");
}

TEST_P(TokenLoaderTest, RefusesBadOptions) {
  const auto create = [&](const BatchSize& size, const BatchPlan& plan) {
    return TokenLoader::Create(*staging_, source_, {size, plan});
  };
  FERRY_EXPECT_ERROR(create({0}, {}), kInvalidArgument, "batch size is 0");
  FERRY_EXPECT_ERROR(create({10, 4}, {}), kInvalidArgument, "multiple");
  FERRY_EXPECT_ERROR(create({8, 0, 4}, {}), kInvalidArgument, "bos_token");
  FERRY_EXPECT_ERROR(create({8, 0, 41}, {.bos_token = 0}), kInvalidArgument,
                     "\"cum_seqlens\" has 41");
  FERRY_EXPECT_ERROR(create({8}, {.rank = 1}), kInvalidArgument, "rank is 1");
  FERRY_EXPECT_ERROR(create({8}, {.rule = BatchRule::kDocumentAligned}),
                     kInvalidArgument, "bos_token");
  FERRY_EXPECT_ERROR(create({8}, {.shuffle_block = 8}), kInvalidArgument,
                     "shuffle_seed");
  staging_ = ValueOrDie(
      PinnedStaging::Create(*engine_, {1, {{"inputs", DType::kInt32, 8}}}));
  FERRY_EXPECT_ERROR(create({8}, {}), kInvalidArgument, "\"targets\"");
}

FERRY_INSTANTIATE_DEVICE_TESTS(TokenLoaderTest);

}  // namespace
}  // namespace ferry::testing
