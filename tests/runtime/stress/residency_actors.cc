// Actors that use offloaded optimizer state and compressed weights.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/residency/optimizer_state.h"
#include "ferry/memory/residency/residency.h"
#include "ferry/tests/runtime/stress/actor.h"

namespace ferry::testing {
namespace {

// Each update checks a group's value, and gives it another.
class OptimizerActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (state_ == nullptr) {
      FERRY_TRY_ASSIGN(state_,
                       OptimizerState::Create(
                           engine(), {192 * kKiB, dice().Below(128 * kKiB)}));
    }
    if (values_.size() < 2 || (values_.size() < 6 && dice().OneIn(3))) {
      const size_t size = dice().OneIn(2) ? 16 * kKiB : AnySize(4 * kKiB);
      FERRY_TRY(state_->Add(size, DType::kBFloat16).status());
      values_.push_back(
          reference().Keep(std::vector<uint8_t>(size).data(), size));
    }
    std::vector<size_t> due;
    for (size_t group = 0; group < values_.size(); ++group) {
      if (!dice().OneIn(3)) due.push_back(group);
    }
    Stream& stream = AnyStream();
    const auto check = [&](size_t group, const Tensor& bytes) {
      return reference().Expect("state", bytes, values_[group], stream);
    };
    const auto change = [&](size_t group, const Tensor& bytes) -> absl::Status {
      FERRY_RETURN_IF_ERROR(check(group, bytes));
      const Value value = AnyValue(bytes.nbytes());
      FERRY_RETURN_IF_ERROR(reference().Write(bytes, value, stream));
      values_[group] = value;
      return absl::OkStatus();
    };
    if (const size_t action = dice().Below(6); action == 0) {
      FERRY_TRY(state_->Prefetch(due, stream));
    } else if (action == 1) {
      const size_t group = dice().Below(values_.size());
      FERRY_TRY_ASSIGN(const Tensor home, state_->Host(group));
      return reference().ExpectOnHost("state's home", home, values_[group]);
    } else if (action == 2) {
      FERRY_TRY(state_->Read(due, stream, check));
    } else {
      FERRY_TRY(state_->Update(due, stream, change));
    }
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override { Give(parts, state_); }

 private:
  std::unique_ptr<OptimizerState> state_;
  std::vector<Value> values_;  // By group.
};

// Streams weights that are large enough to compress, and sometimes changes one.
class CodedWeightActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    if (streamer_ == nullptr) return Start();
    const size_t group = dice().Below(kGroups);
    const std::string name = std::to_string(group);
    if (dice().OneIn(2)) FERRY_TRY(streamer_->Compress(name));
    Stream& stream = AnyStream();
    FERRY_TRY(streamer_->Acquire(group, Pass::kForward, stream));
    FERRY_ASSIGN_OR_RETURN(const Tensor weight, streamer_->Get(name));
    FERRY_TRY(reference().Expect("weight", weight, values_[group], stream));
    if (dice().OneIn(3)) {
      values_[group] = AnyValue(kSize);
      FERRY_TRY(reference().Write(weight, values_[group], stream));
      FERRY_RETURN_IF_ERROR(streamer_->MarkChanged(name));
    }
    FERRY_TRY(streamer_->Release(group, stream));
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override { Give(parts, streamer_, tree_); }

 private:
  static constexpr size_t kGroups = 3;
  static constexpr size_t kSize = 128 * kKiB;

  absl::Status Start() {
    Stream& stream = AnyStream();
    tree_ = runtime().residency().NewTree();
    values_.clear();
    std::vector<WeightGroup> groups;
    for (size_t group = 0; group < kGroups; ++group) {
      FERRY_ASSIGN_OR_RETURN(const Tensor weight,
                             Produce(values_.emplace_back(AnyValue(kSize)),
                                     stream, DType::kBFloat16));
      groups.push_back({{std::to_string(group)}});
      FERRY_TRY(tree_->Add(groups.back().paths.front(), weight));
    }
    FERRY_TRY_ASSIGN(
        streamer_, WeightStreamer::Create(*tree_, groups, {2 * kSize}, stream));
    return absl::OkStatus();
  }

  std::unique_ptr<WeightTree> tree_;
  std::unique_ptr<WeightStreamer> streamer_;
  std::vector<Value> values_;
};

}  // namespace

std::unique_ptr<Actor> MakeOptimizerActor(Stage& stage, uint64_t seed) {
  return std::make_unique<OptimizerActor>(stage, seed);
}

std::unique_ptr<Actor> MakeCodedWeightActor(Stage& stage, uint64_t seed) {
  return std::make_unique<CodedWeightActor>(stage, seed);
}

}  // namespace ferry::testing
