#include "ferry/memory/residency/optimizer_state.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <map>
#include <memory>
#include <random>
#include <tuple>
#include <vector>

#include "absl/status/status.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using Contents = std::vector<uint8_t>;

Contents Read(const Tensor& home) {
  FERRY_EXPECT_OK(home.storage().device()->NoteHostAccess(
      "test", Access::Read(home.data(), home.nbytes())));
  Contents bytes(home.nbytes());
  std::memcpy(bytes.data(), home.data(), bytes.size());
  return bytes;
}

class OptimizerStateTest : public DeviceTest {
 protected:
  std::unique_ptr<OptimizerState> Make(size_t expected, size_t budget) const {
    return ValueOrDie(OptimizerState::Create(*engine_, {expected, budget}));
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
};

// Each update sets some bytes of a group, so any that is lost or stale shows.
// With odd seeds most groups are compressed, and their compressed sizes jump.
TEST_P(OptimizerStateTest, RandomProgramsKeepEveryWrite) {
  const std::shared_ptr<Stream> other = NewStream();
  // Half of it is zeros, and half does not shrink at all.
  Contents noise(kMiB);
  std::generate_n(noise.begin(), noise.size() / 2, std::mt19937());
  const Tensor source = Upload(*engine_, stream(), noise);
  FERRY_ASSERT_OK(stream().Synchronize());
  for (uint32_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const size_t unit = seed % 2 == 0 ? 4 * kKiB : 48 * kKiB;
    const size_t budget = random() % ((3 + seed % 2 * 3) * unit);
    const auto state = Make(kMiB, budget);
    std::map<size_t, Contents> expected;
    std::map<size_t, Tensor> held;
    std::vector<std::tuple<Tensor, Stream*, Contents>> seen;
    for (uint8_t round = 1; round <= 30; ++round) {
      if (expected.empty() || random() % 3 == 0) {
        const size_t size =
            1 + random() % (random() % 8 == 0 ? budget + 1 : unit);
        expected[ValueOrDie(state->Add(size, DType::kBFloat16))].resize(size);
      }
      std::vector<size_t> due;
      for (const auto& [group, contents] : expected) {
        if (random() % 4 != 0) due.push_back(group);
      }
      Stream& on = random() % 4 == 0 ? *other : stream();
      if (random() % 2 == 0) Delay(on, 200);
      if (random() % 3 == 0) {
        FERRY_ASSERT_OK(state->Prefetch(due, stream()));
      }
      if (random() % 3 == 0) {
        FERRY_ASSERT_OK(
            state->Read(due, on, [&](size_t group, const Tensor& bytes) {
              const Tensor copy = Tensor::Bytes(ValueOrDie(
                  engine_->allocator().Allocate(bytes.nbytes(), on)));
              seen.push_back({copy, &on, expected[group]});
              return on.Copy({copy.data(), bytes.data(), bytes.nbytes()});
            }));
        std::ranges::reverse(due);
        due.resize(due.size() / 2);
      }
      size_t calls = 0;
      const size_t failing = random() % 40;
      const absl::Status status =
          state->Update(due, on, [&](size_t group, const Tensor& bytes) {
            const size_t at = random() % bytes.nbytes();
            const size_t size = 1 + random() % (bytes.nbytes() - at);
            const size_t from = random() % (noise.size() - size);
            std::copy_n(noise.begin() + from, size,
                        expected[group].begin() + at);
            FERRY_EXPECT_OK(
                on.Copy({bytes.data() + at, source.data() + from, size}));
            return calls++ == failing ? absl::AbortedError("planned")
                                      : absl::OkStatus();
          });
      EXPECT_EQ(status.ok(), failing >= due.size());
      EXPECT_EQ(calls, std::min(due.size(), failing + 1));

      const size_t group =
          std::next(expected.begin(), random() % expected.size())->first;
      if (const size_t action = random() % 12; action == 0) {
        FERRY_ASSERT_OK(state->Remove(group));
        expected.erase(group);
        held.erase(group);
      } else if (action <= 2) {
        held[group] = ValueOrDie(state->Host(group));
      } else if (action == 3) {
        FERRY_ASSERT_OK(state->Clear(group));
        std::ranges::fill(expected[group], 0);
      } else if (action == 4) {
        FERRY_ASSERT_OK(state->Prefetch({group}, on));
      }
      for (const auto& [number, home] : held) {
        ASSERT_EQ(Read(home), expected[number]);
        *home.data() = std::byte{expected[number][0] = random() % 256};
      }
      if (random() % 2 == 0) held.clear();
    }
    for (const auto& [group, contents] : expected) {
      EXPECT_EQ(Read(ValueOrDie(state->Host(group))), contents);
    }
    for (const auto& [copy, on, contents] : seen) {
      EXPECT_EQ(Download<uint8_t>(*engine_, *on, copy), contents);
    }
  }
}

TEST_P(OptimizerStateTest, ComputeWaitsOnlyForWhatDoesNotFitTheWindow) {
  constexpr size_t kSize = kMiB;
  const auto state = Make(20 * kSize, 8 * kSize);
  std::vector<size_t> groups(20);
  for (size_t& group : groups) group = ValueOrDie(state->Add(kSize));
  const auto update = [&] {
    FERRY_EXPECT_OK(state->Update(groups, stream(), [](size_t, const Tensor&) {
      return absl::OkStatus();
    }));
  };
  update();
  EXPECT_EQ(engine_->stats().upload.bulk_bytes, 0);
  for (int step = 1; step <= 3; ++step) {
    update();
    EXPECT_EQ(engine_->stats().upload.bulk_bytes, kSize * 12 * step);
  }
  EXPECT_EQ(engine_->allocator().stats().peak_bytes, 8 * kSize);
  if (sim() == nullptr) return;
  EXPECT_EQ(sim()->counters().host_waits, 0);
  sim()->SpendStreamTime(stream(), 1'000'000'000);
  const int64_t start = sim()->StreamTime(stream());
  update();
  const double copy_nanos =
      1e9 * kSize / SimOptions().link_bytes_per_second + SimOptions().launch_ns;
  EXPECT_NEAR((sim()->StreamTime(stream()) - start) / copy_nanos, 13, 0.1);
}

TEST_P(OptimizerStateTest, PrefetchStopsAtAFullWindowAndReadWritesNothingBack) {
  const auto state = Make(6 * kMiB, 2 * kMiB);
  std::vector<size_t> groups(6);
  for (size_t& group : groups) group = ValueOrDie(state->Add(kMiB));
  const auto nothing = [](size_t, const Tensor&) { return absl::OkStatus(); };
  FERRY_ASSERT_OK(state->Update(groups, stream(), nothing));
  FERRY_ASSERT_OK(state->Prefetch(groups, stream()));
  EXPECT_EQ(engine_->stats().upload.bulk_bytes, 2 * kMiB);
  FERRY_ASSERT_OK(state->Read(groups, stream(), nothing));
  EXPECT_EQ(engine_->stats().upload.bulk_bytes, 6 * kMiB);
  EXPECT_EQ(engine_->stats().download.bulk_bytes, 6 * kMiB);
}

TEST_P(OptimizerStateTest, GroupsAreCompressedWhileTheyShrinkAndNobodyLooks) {
  constexpr size_t kSize = 64 * kKiB;
  const auto state = Make(16 * kSize, 4 * kSize);
  std::vector<size_t> groups(16);
  for (size_t& group : groups) {
    group = ValueOrDie(state->Add(kSize, DType::kBFloat16));
  }
  Contents values(kSize);
  std::ranges::generate(values, std::mt19937());
  const Tensor noise = Upload(*engine_, stream(), values);
  for (size_t i = 1; i < kSize; i += 2) values[i] = 0x3f;
  const Tensor near_one = Upload(*engine_, stream(), values);
  // The share of the state that the last of three updates writes back.
  const auto traffic = [&](const Tensor& source) {
    uint64_t before = 0;
    for (int step = 0; step < 3; ++step) {
      before = engine_->stats().download.bulk_bytes;
      FERRY_EXPECT_OK(
          state->Update(groups, stream(), [&](size_t, const Tensor& bytes) {
            return stream().Copy({bytes.data(), source.data(), kSize});
          }));
      FERRY_EXPECT_OK(stream().Synchronize());
    }
    return (engine_->stats().download.bulk_bytes - before) / (16.0 * kSize);
  };
  EXPECT_LT(traffic(near_one), 0.65);
  EXPECT_EQ(state->InWindow().size(), 4);
  for (const size_t group : groups) {
    EXPECT_EQ(Read(ValueOrDie(state->Host(group))), values);
  }
  EXPECT_TRUE(state->InWindow().empty());
  EXPECT_EQ(traffic(near_one), 1);
  traffic(near_one);
  EXPECT_LT(traffic(near_one), 0.65);
  EXPECT_EQ(traffic(noise), 1);
  EXPECT_EQ(state->device_bytes(), 4 * kSize);
}

TEST_P(OptimizerStateTest, ZerosDoNotQueueBehindOtherUploads) {
  const auto state = Make(kMiB, kMiB);
  const size_t group = ValueOrDie(state->Add(kMiB));
  FERRY_ASSERT_OK(state->Update({group}, stream(), [](size_t, const Tensor&) {
    return absl::OkStatus();
  }));
  EXPECT_EQ(engine_->stats().upload.transfers, 0);
}

TEST_P(OptimizerStateTest, MistakesAreNamedAndChangeNothing) {
  TransferEngine::Options small;
  small.pinned_pool.limit = kMiB;
  FERRY_EXPECT_ERROR(
      OptimizerState::Create(*MakeEngine(device(), small), {2 * kMiB}),
      kResourceExhausted, "needs 2.00 MiB of pinned memory");
  FERRY_EXPECT_ERROR(
      OptimizerState::Create(*MakeEngine(device(), small), {kMiB}),
      kResourceExhausted, "to spare");
  const auto state = Make(kMiB, kKiB);
  const size_t group = ValueOrDie(state->Add(8));
  int calls = 0;
  const auto count = [&](size_t, const Tensor&) {
    ++calls;
    return absl::OkStatus();
  };
  FERRY_EXPECT_ERROR(state->Add(0), kInvalidArgument, "empty");
  FERRY_EXPECT_ERROR(state->Update({group, group}, stream(), count),
                     kInvalidArgument, "twice");
  FERRY_EXPECT_ERROR(state->Update({group, 7}, stream(), count), kNotFound,
                     "no group 7");
  if (device().kind() != DeviceKind::kHost) {
    FERRY_EXPECT_OK(CaptureGraph(stream(), [&] {
      FERRY_EXPECT_ERROR(state->Update({group}, stream(), count),
                         kFailedPrecondition, "captured");
    }));
  }
  EXPECT_EQ(calls, 0);
  FERRY_EXPECT_OK(state->Update({group}, stream(), count));
  EXPECT_EQ(calls, 1);
}

FERRY_INSTANTIATE_DEVICE_TESTS(OptimizerStateTest);

}  // namespace
}  // namespace ferry::testing
