#include <cstddef>
#include <cstdint>
#include <memory>
#include <random>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "ferry/autograd_hooks/arena/activation_arena.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tests/support/capture.h"
#include "ferry/tests/support/device_test.h"
#include "ferry/tests/support/status_matchers.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

constexpr size_t kLayerSize = 96 * kKiB;
constexpr DType kType = DType::kBFloat16;

// Layer i copies slice i of a fixed input into its slot, as two ranges.
// Backward copies the slot to the output, and then scribbles on it.
class ArenaTrainer {
 public:
  ArenaTrainer(Stream& stream, const ActivationArena::Options& options)
      : stream_(stream),
        options_(options),
        io_(MakeEngine(stream.device())),
        input_(Allocate(options.layers)),
        output_(Allocate(options.layers)),
        block_(Allocate(options.slots)),
        engine(MakeEngine(stream.device())),
        arena(ValueOrDie(ActivationArena::Create(*engine, stream, options))) {
    Load(Pattern::kGaussian);
  }

  std::byte* SlotOf(int layer) const {
    return block_.data() + (layer + shift) % options_.slots * kLayerSize;
  }

  void Load(Pattern pattern) {
    expected_ = MakeData(kType, pattern, input_.size(), ++loads_);
    FERRY_EXPECT_OK(io_->CopyFromHost(Tensor::Bytes(input_), expected_.data(),
                                      expected_.size(), stream_));
  }

  void ExpectOutput() {
    EXPECT_TRUE(Download<std::byte>(*io_, stream_, Tensor::Bytes(output_)) ==
                expected_);
  }

  void Forward(int layers) const {
    for (int i = 0; i < layers; ++i) {
      FERRY_EXPECT_OK(arena->BeginLayer(i));
      FERRY_EXPECT_OK(stream_.Copy(
          {SlotOf(i), input_.data() + i * kLayerSize, kLayerSize}));
      FERRY_EXPECT_OK(arena->Written(i, SlotOf(i), split, kType));
      FERRY_EXPECT_OK(
          arena->Written(i, SlotOf(i) + split, kLayerSize - split, kType));
    }
  }

  void Backward(int from, int to = 0) const {
    for (int i = from - 1; i >= to; --i) {
      FERRY_EXPECT_OK(arena->Need(i));
      // As in llm.c, a layer's input is in the slot of the one before it.
      if (i > 0 && options_.slots > 1 && looks_back) {
        FERRY_EXPECT_OK(arena->Need(i - 1));
      }
      FERRY_EXPECT_OK(stream_.Copy(
          {output_.data() + i * kLayerSize, SlotOf(i), kLayerSize}));
      FERRY_EXPECT_OK(stream_.Fill(SlotOf(i), 7, kLayerSize));
      FERRY_EXPECT_OK(arena->Done(i));
    }
  }

  void Step() const {
    Forward(options_.layers);
    Backward(options_.layers);
  }

 private:
  Storage Allocate(int layers) {
    return ValueOrDie(io_->allocator().Allocate(layers * kLayerSize, stream_));
  }

  Stream& stream_;
  const ActivationArena::Options options_;
  const std::shared_ptr<TransferEngine> io_;
  const Storage input_;
  const Storage output_;
  const Storage block_;
  Bytes expected_;
  uint64_t loads_ = 0;

 public:
  std::shared_ptr<TransferEngine> engine;
  std::unique_ptr<ActivationArena> arena;
  size_t split = kLayerSize / 3;
  int shift = 0;
  bool looks_back = false;
};

class ArenaTest : public DeviceTest {};

TEST_P(ArenaTest, RandomProgramsGetBackWhatTheyWrote) {
  for (uint32_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](int bound) {
      return static_cast<int>(random() % bound);
    };
    const int layers = 1 + below(7);
    ArenaTrainer trainer(
        stream(), {layers, 1 + below(4),
                   below(2) == 0 ? Compression::kOff : Compression::kLossless});
    std::vector<Replay> graphs;
    const auto capture = [&](auto body) {
      return ValueOrDie(CaptureGraph(stream(), body));
    };
    for (int round = 0; round < 6; ++round) {
      trainer.Load(below(3) == 0 ? Pattern::kNoise : Pattern::kSparse);
      trainer.split = 2 * static_cast<size_t>(below(kLayerSize / 2));
      trainer.shift = below(4);
      trainer.looks_back = below(2) == 0;
      const int action = below(device().kind() == DeviceKind::kHost ? 2 : 5);
      if (action == 1) {
        // A pass that is given up, in forward or in backward.
        const int reached = 1 + below(layers);
        trainer.Forward(reached);
        trainer.Backward(reached, below(reached + 1));
        trainer.shift = below(4);
      }
      if (action <= 1 || (action == 4 && graphs.empty())) {
        trainer.Step();
      } else if (action == 2) {
        FERRY_ASSERT_OK(
            graphs.emplace_back(capture([&] { trainer.Step(); }))());
      } else if (action == 3) {
        const Replay forward = capture([&] { trainer.Forward(layers); });
        const Replay backward = capture([&] { trainer.Backward(layers); });
        FERRY_ASSERT_OK(graphs.emplace_back([=] {
          return forward().ok() ? backward() : absl::AbortedError("forward");
        })());
      } else {
        FERRY_ASSERT_OK(graphs[below(static_cast<int>(graphs.size()))]());
      }
      trainer.ExpectOutput();
    }
  }
}

TEST_P(ArenaTest, AnyForwardPassServesAnyBackwardPass) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "no capture";
  for (const int warm_up : {0, 3}) {
    ArenaTrainer trainer(
        stream(),
        {.layers = 6, .slots = 2, .compression = Compression::kLossless});
    for (int i = 0; i < warm_up; ++i) trainer.Step();
    const auto forward = [&] { trainer.Forward(6); };
    forward();
    const Replay backward =
        ValueOrDie(CaptureGraph(stream(), [&] { trainer.Backward(6); }));
    for (const Pattern pattern :
         {Pattern::kSparse, Pattern::kSparse, Pattern::kNoise}) {
      trainer.Load(pattern);
      forward();
      FERRY_ASSERT_OK(backward());
      trainer.ExpectOutput();
      const size_t split = std::exchange(trainer.split, kLayerSize / 2);
      trainer.Step();
      trainer.split = split;
      trainer.Load(pattern);
      FERRY_ASSERT_OK(ValueOrDie(CaptureGraph(stream(), forward))());
      FERRY_ASSERT_OK(backward());
      trainer.ExpectOutput();
    }
  }
}

TEST_P(ArenaTest, AfterAPassThatStopsEarlyEndStepFreesTheSlots) {
  ArenaTrainer trainer(stream(), {.layers = 8, .slots = 3});
  trainer.Forward(8);
  trainer.Backward(8, 4);
  FERRY_ASSERT_OK(trainer.arena->EndStep());
  for (int i = 0; i < 3; ++i) {
    FERRY_EXPECT_OK(stream().Fill(trainer.SlotOf(i), 9, kLayerSize));
  }
  FERRY_EXPECT_ERROR(trainer.arena->Need(3), kFailedPrecondition,
                     "holds nothing");
  if (device().kind() == DeviceKind::kHost) return;
  FERRY_ASSERT_OK(
      ValueOrDie(CaptureGraph(stream(), [&] { trainer.Step(); }))());
  trainer.ExpectOutput();
}

TEST_P(ArenaTest, TheLastLayersStayAndCompressionLearnsItsSizes) {
  for (const Compression compression :
       {Compression::kOff, Compression::kLossless}) {
    ArenaTrainer trainer(stream(),
                         {.layers = 8, .slots = 3, .compression = compression});
    trainer.Load(Pattern::kSparse);
    trainer.Step();
    trainer.ExpectOutput();
    const uint64_t first = trainer.engine->stats().download.bulk_bytes;
    const uint64_t allocations = device().stats().driver_allocations;
    trainer.Step();
    trainer.ExpectOutput();
    const uint64_t second = trainer.engine->stats().download.bulk_bytes - first;
    if (compression == Compression::kOff) {
      EXPECT_EQ(first, 5 * kLayerSize);
      EXPECT_EQ(second, first);
      EXPECT_EQ(device().stats().driver_allocations, allocations);
    } else {
      EXPECT_LT(first, 4 * kLayerSize);
      EXPECT_LT(second, kLayerSize);
    }
  }
}

TEST_P(ArenaTest, CopiesRunBesideCompute) {
  if (sim() == nullptr) GTEST_SKIP() << "needs a virtual clock";
  constexpr int kLayers = 8;
  constexpr int64_t kNanos = 1'000'000;
  const ArenaTrainer trainer(stream(), {.layers = kLayers, .slots = 2});
  const auto step = [&] {
    for (int i = 0; i < kLayers; ++i) {
      FERRY_EXPECT_OK(trainer.arena->BeginLayer(i));
      sim()->SpendStreamTime(stream(), kNanos);
      FERRY_EXPECT_OK(
          trainer.arena->Written(i, trainer.SlotOf(i), kLayerSize, kType));
    }
    for (int i = kLayers - 1; i >= 0; --i) {
      FERRY_EXPECT_OK(trainer.arena->Need(i));
      sim()->SpendStreamTime(stream(), kNanos);
      FERRY_EXPECT_OK(trainer.arena->Done(i));
    }
  };
  const int64_t start = sim()->StreamTime(stream());
  step();
  FERRY_ASSERT_OK(ValueOrDie(CaptureGraph(stream(), step))());
  EXPECT_EQ(sim()->StreamTime(stream()) - start, kNanos * 4 * kLayers);
}

TEST_P(ArenaTest, ItsPinnedMemoryOutlastsAReplayInFlight) {
  if (device().kind() == DeviceKind::kHost) GTEST_SKIP() << "no capture";
  ArenaTrainer trainer(stream(), {.layers = 4, .slots = 1});
  const Replay replay =
      ValueOrDie(CaptureGraph(stream(), [&] { trainer.Step(); }));
  Delay(stream());
  FERRY_ASSERT_OK(replay());
  trainer.arena = nullptr;
  FERRY_ASSERT_OK(trainer.engine->pinned_pool().Trim());
  trainer.ExpectOutput();
}

TEST_P(ArenaTest, MistakesAreNamed) {
  const ArenaTrainer trainer(stream(), {.layers = 4, .slots = 2});
  ActivationArena& arena = *trainer.arena;
  FERRY_EXPECT_ERROR(ActivationArena::Create(*trainer.engine, stream(), {}),
                     kInvalidArgument, "layers");
  FERRY_EXPECT_ERROR(arena.BeginLayer(4), kOutOfRange, "no layer 4");
  FERRY_EXPECT_ERROR(arena.Need(0), kFailedPrecondition, "holds nothing");
  trainer.Forward(3);
  FERRY_EXPECT_ERROR(arena.Written(0, trainer.SlotOf(0), 2, kType),
                     kFailedPrecondition, "taken its slot");
  FERRY_EXPECT_ERROR(arena.Written(2, trainer.SlotOf(2), 2, kType),
                     kInvalidArgument, "once");
  FERRY_ASSERT_OK(arena.BeginLayer(3));
  FERRY_EXPECT_ERROR(arena.Written(3, trainer.SlotOf(2), 2, kType),
                     kInvalidArgument, "slot i % 2");
  FERRY_EXPECT_ERROR(arena.Written(3, trainer.SlotOf(3), 3, kType),
                     kInvalidArgument, "elements");
  if (device().kind() != DeviceKind::kHost) {
    std::vector<uint16_t> on_host(8);
    FERRY_EXPECT_ERROR(arena.Written(3, on_host.data(), 16, kType),
                       kInvalidArgument, "device memory");
  }
  FERRY_EXPECT_ERROR(arena.Need(0), kFailedPrecondition, "slot of layer 2");
  trainer.Step();
}

FERRY_INSTANTIATE_DEVICE_TESTS(ArenaTest);

}  // namespace
}  // namespace ferry::testing
