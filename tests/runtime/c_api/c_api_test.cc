#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ferry/runtime/c_api/base.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/readback.h"
#include "ferry/runtime/c_api/runtime.h"
#include "ferry/runtime/c_api/saved_tensors.h"
#include "ferry/runtime/c_api/staging.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/runtime.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/status_matchers.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ferry::c_api {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

using Values = std::vector<int32_t>;
using OwnedTensor = std::unique_ptr<FerryTensor>;

constexpr int64_t kShape[] = {4};
constexpr FerryLayout kLayout = {FERRY_INT32, 1, kShape, nullptr};

// "OK", or the code and the message.
std::string Outcome(FerryError* error) { return ToStatus(error).ToString(); }

#define EXPECT_DONE(call) EXPECT_EQ(Outcome(call), "OK")

std::string Take(FerryString* string) {
  std::string text(FerryStringData(string), FerryStringSize(string));
  FerryStringDestroy(string);
  return text;
}

FerryOwner CountingOwner(int& releases) {
  return {&releases, [](void* count) { ++*static_cast<int*>(count); }};
}

TEST(CApiBaseTest, AnotherVersionIsRefused) {
  EXPECT_DONE(FerryCheckAbi(FERRY_ABI_MAJOR, 0));
  EXPECT_THAT(Outcome(FerryCheckAbi(FERRY_ABI_MAJOR, FERRY_ABI_MINOR + 1)),
              HasSubstr("compile it against"));
  EXPECT_NE(Outcome(FerryCheckAbi(FERRY_ABI_MAJOR + 1, 0)), "OK");
}

TEST(CApiBaseTest, AnErrorKeepsItsCodeAndMessage) {
  FerryError* error = FerryErrorCreate(FERRY_NOT_FOUND, "no file");
  EXPECT_EQ(FerryErrorCode(error), FERRY_NOT_FOUND);
  EXPECT_STREQ(FerryErrorMessage(error), "no file");
  FerryErrorDestroy(error);
  EXPECT_EQ(FerryErrorCode(FerryErrorCreate(FERRY_OK, "")), FERRY_OK);
}

// Has room for 100 bytes at a time.
struct SmallAllocator {
  FerryAllocator Interface() {
    return {this,
            [](void*, size_t size, void*, void** data, FerryOwner* owner) {
              if (size > 100) {
                return FerryErrorCreate(FERRY_RESOURCE_EXHAUSTED, "too large");
              }
              *data = std::malloc(size);
              *owner = {*data, std::free};
              return static_cast<FerryError*>(nullptr);
            },
            [](void* self) { ++static_cast<SmallAllocator*>(self)->releases; }};
  }

  int releases = 0;
};

TEST(CApiRuntimeTest, DeviceMemoryComesFromTheTrainersAllocator) {
  SmallAllocator small;
  const FerryAllocator allocator = small.Interface();
  FerryRuntime* runtime = nullptr;
  FerryStream* stream = nullptr;
  FerryTensor* tensor = nullptr;
  EXPECT_DONE(FerryRuntimeCreate("", 0, "host", &allocator, &runtime));
  EXPECT_EQ(Take(FerryRuntimeDeviceName(runtime)), "host");
  EXPECT_DONE(FerryStreamBorrow(runtime, nullptr, &stream));

  const int64_t many[] = {1000};
  const FerryLayout large = {FERRY_INT32, 1, many, nullptr};
  EXPECT_EQ(Outcome(FerryTensorAllocate(runtime, FERRY_DEVICE, &large, stream,
                                        &tensor)),
            "RESOURCE_EXHAUSTED: too large");
  EXPECT_DONE(
      FerryTensorAllocate(runtime, FERRY_DEVICE, &kLayout, stream, &tensor));
  FerryRuntimeDestroy(runtime);
  FerryStreamDestroy(stream);

  FerryTensorInfo info;
  FerryTensorDescribe(tensor, &info);
  EXPECT_EQ(FerryTensorOwner(tensor)->context, info.base);
  FerryTensorDestroy(tensor);
  EXPECT_EQ(small.releases, 1);
}

TEST(CApiRuntimeTest, AFailedCreationNamesItsCauseAndReleasesTheAllocator) {
  SmallAllocator small;
  const FerryAllocator allocator = small.Interface();
  FerryRuntime* runtime = nullptr;
  EXPECT_THAT(
      Outcome(FerryRuntimeCreate("loadr {}", 8, "host", &allocator, &runtime)),
      HasSubstr("loader"));
  EXPECT_THAT(Outcome(FerryRuntimeCreate("", 0, "tpu", &allocator, &runtime)),
              HasSubstr("tpu"));
  EXPECT_THAT(Outcome(FerryRuntimeCreateFromFile("missing.txtpb", "host",
                                                 &allocator, &runtime)),
              HasSubstr("missing.txtpb"));
  EXPECT_EQ(runtime, nullptr);
  EXPECT_EQ(small.releases, 3);
}

class CApiTest : public testing::SimTest {
 protected:
  OwnedTensor Allocate(FerrySpace space) {
    FerryTensor* tensor = nullptr;
    EXPECT_DONE(
        FerryTensorAllocate(&runtime_, space, &kLayout, &main_, &tensor));
    return OwnedTensor(tensor);
  }

  OwnedTensor Upload(const Values& values) {
    OwnedTensor tensor = Allocate(FERRY_DEVICE);
    EXPECT_DONE(FerryTensorCopyFromHost(&runtime_, tensor.get(), values.data(),
                                        16, &main_));
    return tensor;
  }

  Values Download(const FerryTensor* tensor, FerryStream& stream) {
    Values values(tensor->tensor.numel());
    EXPECT_DONE(FerryTensorCopyToHost(&runtime_, values.data(),
                                      4 * values.size(), tensor, &stream));
    return values;
  }

  // Reads a tensor on `other_` as a trainer's kernel would, unknown to Ferry.
  void ReadByKernel(const FerryTensor& tensor, Values& values) {
    void* data = tensor.tensor.data();
    values.resize(4);
    FERRY_EXPECT_OK(other_.stream->LaunchHostKernel(
        "read", {Access::Read(data, 16)},
        [data, &values] { std::memcpy(values.data(), data, 16); }));
  }

  FerryRuntime runtime_ = {*Runtime::Create("", {.device = shared_device()})};
  FerryStream main_ = {stream().shared_from_this()};
  FerryStream other_ = {NewStream()};
};

TEST_F(CApiTest, AnotherStreamWaitsReadsAndKeepsTheMemory) {
  Delay(stream());
  Delay(*other_.stream);
  Values seen;
  OwnedTensor tensor = Upload({1, 2, 3, 4});
  EXPECT_DONE(FerryStreamWait(&other_, &main_));
  FerryTensorRecordStream(tensor.get(), &other_);
  ReadByKernel(*tensor, seen);
  tensor.reset();
  tensor = Upload({5, 6, 7, 8});
  EXPECT_DONE(FerryStreamSynchronize(&other_));
  EXPECT_THAT(seen, ElementsAre(1, 2, 3, 4));
}

TEST_F(CApiTest, TrimReturnsMemoryThatQueuedWorkStillHeld) {
  constexpr int64_t kLarge[] = {int64_t{1} << 20};
  const FerryLayout layout = {FERRY_INT32, 1, kLarge, nullptr};
  FerryTensor* source = nullptr;
  FerryTensor* copy = nullptr;
  EXPECT_DONE(
      FerryTensorAllocate(&runtime_, FERRY_PINNED, &layout, &main_, &source));
  EXPECT_DONE(
      FerryTensorAllocate(&runtime_, FERRY_DEVICE, &layout, &main_, &copy));
  std::memset(source->tensor.data(), 1, source->tensor.nbytes());
  Delay(stream());
  EXPECT_DONE(FerryTensorCopy(&runtime_, copy, source, &main_));
  FerryTensorDestroy(source);
  FerryTensorDestroy(copy);

  EXPECT_DONE(FerryRuntimeTrim(&runtime_));
  EXPECT_EQ(device().stats().reserved_bytes, 0);
  EXPECT_EQ(runtime_.runtime->engine().pinned_pool().stats().reserved_bytes, 0);
}

TEST_F(CApiTest, ViewsAndCopiesKeepTheirLayout) {
  const OwnedTensor tensor = Upload({1, 2, 3, 4});
  const OwnedTensor pinned = Allocate(FERRY_PINNED);
  EXPECT_DONE(FerryTensorCopy(&runtime_, pinned.get(), tensor.get(), &main_));
  const int64_t two[] = {2};
  const FerryLayout gapped = {FERRY_INT32, 1, two, two};
  FerryTensor* view = nullptr;
  EXPECT_NE(Outcome(FerryTensorView(pinned.get(), &gapped, 8, &view)), "OK");
  EXPECT_DONE(FerryTensorView(pinned.get(), &gapped, 4, &view));
  EXPECT_THAT(Download(OwnedTensor(view).get(), main_), ElementsAre(2, 4));
}

TEST_F(CApiTest, ARefusedWrapReleasesItsOwner) {
  int releases = 0;
  const FerryOwner owner = CountingOwner(releases);
  int32_t memory[4];
  const auto wrap = [&](size_t size, FerrySpace space) {
    const FerryTensorInfo info = {memory, size, space, 0, kLayout};
    FerryTensor* tensor = nullptr;
    FerryError* error =
        FerryTensorWrap(&runtime_, &info, nullptr, &owner, &tensor);
    FerryTensorDestroy(tensor);
    return Outcome(error);
  };
  EXPECT_EQ(wrap(16, FERRY_PAGEABLE), "OK");
  EXPECT_THAT(wrap(12, FERRY_PAGEABLE), HasSubstr("spans 16 bytes"));
  EXPECT_THAT(wrap(16, FERRY_PINNED), HasSubstr("pageable"));
  EXPECT_THAT(wrap(16, FERRY_DEVICE), HasSubstr("stream"));
  EXPECT_EQ(releases, 4);
}

TEST_F(CApiTest, ABatchReachesAFixedAddressAndAnotherStream) {
  const FerryFieldSpec spec = {"x", FERRY_INT32, 4};
  FerryStaging* staging = nullptr;
  EXPECT_DONE(FerryStagingCreate(&runtime_, &spec, 1, 2, &staging));
  EXPECT_STREQ(FerryStagingField(staging, 0).name, "x");

  const Values values = {4, 3, 2, 1};
  const FerryHostField field = {"x", FERRY_INT32, values.data(), 1, kShape};
  const OwnedTensor fixed = Allocate(FERRY_DEVICE);
  const FerryDestination into = {"x", fixed.get()};
  FerryBatch* batch = nullptr;
  Delay(stream());
  EXPECT_DONE(FerryStagingUpload(staging, &field, 1, &main_, &into, 1, &batch));
  FerryStagingDestroy(staging);
  EXPECT_DONE(FerryBatchUseOn(batch, &other_));
  EXPECT_EQ(FerryBatchTensor(batch, FerryBatchFieldCount(batch)), nullptr);
  EXPECT_EQ(Download(fixed.get(), other_), values);
  FerryBatchDestroy(batch);
}

TEST_F(CApiTest, APayloadComesWithItsResultOrIsDroppedWithTheHandler) {
  FerryReadback* readback = nullptr;
  EXPECT_DONE(FerryReadbackCreate(&runtime_, 2, &readback));
  const OwnedTensor tensor = Upload({1, 2, 3, 4});
  const FerryTensor* tensors[] = {tensor.get()};
  int releases = 0;
  const FerryValues values = {tensors, 1, CountingOwner(releases)};
  FerryResult* result = nullptr;
  for (const int64_t tag : {10, 11}) {
    EXPECT_DONE(FerryReadbackTakeDue(readback, &result));
    EXPECT_EQ(result, nullptr);
    EXPECT_DONE(FerryReadbackStage(readback, &values, &main_, &tag));
  }
  EXPECT_DONE(FerryReadbackTakeDue(readback, &result));
  FerryReadbackDestroy(readback);
  EXPECT_EQ(releases, 1);
  EXPECT_EQ(FerryResultTag(result), 10);
  EXPECT_EQ(FerryResultTensorCount(result), 1);
  EXPECT_EQ(FerryResultPayload(result), &releases);
  EXPECT_EQ(FerryResultTensor(result, 0)->tensor.data<int32_t>()[3], 4);
  FerryResultDestroy(result);
  EXPECT_EQ(releases, 2);
}

class CApiSavedTest : public CApiTest {
 protected:
  CApiSavedTest() {
    EXPECT_DONE(FerrySavedTensorsCreate(&runtime_, nullptr, &policy_));
  }
  ~CApiSavedTest() override {
    for (FerrySaved* saved : saves_) FerrySavedDestroy(saved);
    FerrySavedTensorsDestroy(policy_);
  }

  FerrySaved* Pack(const OwnedTensor& tensor) {
    EXPECT_DONE(FerrySavedTensorsPack(policy_, {tensor.get(), 0}, &main_,
                                      &saves_.emplace_back()));
    return saves_.back();
  }

  Values Unpack(const FerrySaved* saved) {
    FerryTensor* tensor = nullptr;
    EXPECT_DONE(FerrySavedUnpack(saved, &main_, &tensor));
    return Download(OwnedTensor(tensor).get(), main_);
  }

  FerrySavedTensors* policy_ = nullptr;
  std::vector<FerrySaved*> saves_;
};

TEST_F(CApiSavedTest, ScopesAndResidenceDecideWhatMoves) {
  FerryScope* scope = nullptr;
  EXPECT_DONE(FerryScopeCreate(policy_, "all", FERRY_PLACE_OFFLOAD, &scope));
  const OwnedTensor weight = Upload({9, 9, 9, 9});
  FerrySavedTensorsSetResident(policy_, weight.get(), true);
  const FerrySaved* resident = Pack(weight);
  const FerrySaved* moved = Pack(Upload({1, 2, 3, 4}));
  FerryScopeDestroy(scope);
  Pack(Upload({5, 6, 7, 8}));
  EXPECT_DONE(FerrySavedTensorsSettle(policy_, &main_));
  EXPECT_EQ(FerrySavedTensorsCounts(policy_).resident_hits, 1);
  EXPECT_EQ(FerrySavedTensorsCounts(policy_).cpu_copies, 1);
  EXPECT_THAT(Unpack(moved), ElementsAre(1, 2, 3, 4));

  FerryTensorMarkModified(weight.get());
  FerryTensor* tensor = nullptr;
  EXPECT_THAT(Outcome(FerrySavedUnpack(resident, &main_, &tensor)),
              HasSubstr("modified"));
}

TEST_F(CApiSavedTest, LentMemoryIsTakenBackUnlessItHasMoved) {
  const OwnedTensor tensor = Upload({1, 2, 3, 4});
  FerryTensorInfo info;
  FerryTensorDescribe(tensor.get(), &info);
  int releases = 0;
  FerryOwner owner = CountingOwner(releases);
  const auto lend = [&](uint64_t identity, FerrySaved** out) {
    return Outcome(
        FerrySavedTensorsLend(policy_, &info, &owner, identity, &main_, out));
  };
  void* taken = nullptr;
  const auto take_back = [&](const FerrySaved* saved) {
    FerryTensor* out = nullptr;
    EXPECT_DONE(FerrySavedTakeBack(
        saved, &main_, false,
        [](void* context, void* to) { *static_cast<void**>(to) = context; },
        static_cast<void*>(&taken), &out));
    return OwnedTensor(out);
  };
  FerrySaved* saved = nullptr;
  EXPECT_THAT(lend(1, &saved), HasSubstr("held_elsewhere"));
  owner.held_elsewhere = [](void*) { return false; };
  info.offset = 4;
  EXPECT_THAT(lend(1, &saved), HasSubstr("OUT_OF_RANGE"));
  EXPECT_EQ(releases, 2);

  info.offset = 0;
  ASSERT_EQ(lend(1, &saved), "OK");
  EXPECT_EQ(take_back(saved), nullptr);
  EXPECT_EQ(taken, &releases);
  EXPECT_THAT(Unpack(saved), ElementsAre(1, 2, 3, 4));
  FerrySavedDestroy(saved);
  EXPECT_EQ(releases, 3);

  FerryScope* scope = nullptr;
  EXPECT_DONE(FerryScopeCreate(policy_, "all", FERRY_PLACE_OFFLOAD, &scope));
  ASSERT_EQ(lend(2, &saves_.emplace_back()), "OK");
  FerryScopeDestroy(scope);
  EXPECT_DONE(FerrySavedTensorsSettle(policy_, &main_));
  EXPECT_EQ(releases, 4);
  EXPECT_THAT(Download(take_back(saves_.back()).get(), main_),
              ElementsAre(1, 2, 3, 4));
}

TEST_F(CApiSavedTest, ARecipeIsRunAgainAndItsErrorComesThrough) {
  struct Copier {
    FerryRuntime* runtime;
    int calls = 0;
  } copier = {&runtime_};
  const FerryRecomputeFunction copy =
      [](void* context, const FerryTensor* const* inputs, size_t,
         FerryStream* stream, FerryOutputs* outputs) {
        auto& self = *static_cast<Copier*>(context);
        if (++self.calls == 1) return FerryErrorCreate(FERRY_ABORTED, "busy");
        FerryTensor* output = nullptr;
        EXPECT_DONE(FerryTensorAllocate(self.runtime, FERRY_DEVICE, &kLayout,
                                        stream, &output));
        FerryOutputsAdd(outputs, nullptr);
        FerryOutputsAdd(outputs, output);
        return FerryTensorCopy(self.runtime, OwnedTensor(output).get(),
                               inputs[0], stream);
      };
  const FerrySaved* saved = nullptr;
  {
    const OwnedTensor input = Upload({1, 2, 3, 4});
    const OwnedTensor output = Upload({1, 2, 3, 4});
    const FerrySavable inputs[] = {{input.get(), 0}};
    FerryRecipe* recipe = nullptr;
    EXPECT_DONE(FerryRecipeCreate(policy_, inputs, 1, copy, {&copier}, &main_,
                                  &recipe));
    EXPECT_DONE(FerryRecipeProduces(recipe, 1, {output.get(), 0}));
    saved = Pack(output);
    FerryRecipeDestroy(recipe);
  }
  FerryTensor* tensor = nullptr;
  EXPECT_THAT(Outcome(FerrySavedUnpack(saved, &main_, &tensor)),
              HasSubstr("busy"));
  EXPECT_THAT(Unpack(saved), ElementsAre(1, 2, 3, 4));
  EXPECT_EQ(copier.calls, 2);
}

}  // namespace
}  // namespace ferry::c_api
