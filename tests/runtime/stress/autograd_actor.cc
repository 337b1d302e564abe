// An actor that saves activations in forward and reads them in backward. Its
// steps mostly repeat, so that the policy plans, and sometimes do not.

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/saved_tensors.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/tests/runtime/stress/actor.h"

namespace ferry::testing {
namespace {

struct Layer {
  size_t size;
  DType dtype;
  Placement placement;
  bool saves_view;
  bool has_recipe;
  bool held_by_trainer;
};

struct Save {
  SavedTensor handle;
  Layout layout;
  Value value;
};

struct Graph {
  Stream* stream = nullptr;
  size_t layers_done = 0;
  std::vector<Save> saves;
  std::vector<Tensor> held;
};

// The function of every recipe: the second half of its input.
absl::StatusOr<Tensor> SecondHalf(TransferEngine& engine, const Tensor& input,
                                  Stream& stream) {
  const auto numel = static_cast<int64_t>(input.numel() / 2);
  FERRY_ASSIGN_OR_RETURN(Tensor output, engine.allocator().AllocateTensor(
                                            input.dtype(), {numel}, stream));
  FERRY_RETURN_IF_ERROR(stream.CopyByKernel(
      {{output.data(), input.data() + output.nbytes(), output.nbytes()}}));
  return output;
}

class AutogradActor final : public Actor {
 public:
  using Actor::Actor;

  absl::Status Step() override {
    for (size_t i = 1 + dice().Below(4); i > 0; --i) {
      if (absl::Status status = Advance(); !status.ok()) {
        forward_.reset();
        backward_.clear();
        return status;
      }
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    forward_.reset();
    while (!backward_.empty()) FERRY_RETURN_IF_ERROR(Backward());
    return absl::OkStatus();
  }

  void Dismantle(Parts& parts) override {
    Give(parts, forward_, last_unpacked_);
    for (Graph& graph : backward_) {
      for (Save& save : graph.saves) Give(parts, save);
      Give(parts, graph);
    }
  }

 private:
  SavedTensors& policy() const { return runtime().saved_tensors(); }

  absl::Status Advance() {
    if (forward_) return Forward();
    if (backward_.empty() || (backward_.size() < 2 && dice().OneIn(40))) {
      if (model_.empty() || dice().OneIn(8)) ChangeModel();
      if (home_ == nullptr || dice().OneIn(8)) home_ = &AnyStream();
      forward_ = Graph{.stream = home_};
      return absl::OkStatus();
    }
    if (!dice().OneIn(60)) return Backward();
    backward_.pop_front();  // A graph that nobody differentiates.
    return absl::OkStatus();
  }

  void ChangeModel() {
    constexpr std::array kDTypes = {DType::kBFloat16, DType::kBFloat16,
                                    DType::kFloat32, DType::kBytes};
    model_.resize(2 + dice().Below(5));
    for (Layer& layer : model_) {
      layer = {.size = RoundUp(AnySize(48 * kKiB), 16) +
                       (stage().large && !dice().OneIn(3) ? kMiB : 0),
               .dtype = kDTypes[dice().Below(kDTypes.size())],
               .placement = dice().OneIn(5)
                                ? static_cast<Placement>(dice().Below(4))
                                : Placement::kAuto,
               .saves_view = dice().OneIn(4),
               .has_recipe = dice().OneIn(4),
               .held_by_trainer = dice().OneIn(6)};
      if (layer.placement == Placement::kKeep && !stage().keeps) {
        layer.placement = Placement::kAuto;
      }
    }
  }

  absl::Status Pack(const Tensor& tensor, Value value) {
    FERRY_TRY_ASSIGN(SavedTensor handle,
                     policy().Pack(tensor, *forward_->stream));
    forward_->saves.push_back({std::move(handle), tensor.layout(), value});
    return absl::OkStatus();
  }

  absl::Status Forward() {
    Stream& stream = *forward_->stream;
    if (forward_->layers_done == model_.size()) {
      if (dice().OneIn(2)) FERRY_TRY(policy().Settle(stream));
      backward_.push_back(*std::exchange(forward_, std::nullopt));
      return absl::OkStatus();
    }
    const Layer& layer = model_[forward_->layers_done++];
    const SavedTensors::Scope scope(policy(), "layer", layer.placement);
    const Value value = AnyValue(layer.size);
    FERRY_ASSIGN_OR_RETURN(const Tensor x, Produce(value, stream, layer.dtype));
    FERRY_RETURN_IF_ERROR(Pack(x, value));
    if (layer.held_by_trainer) forward_->held.push_back(x);
    const Value half = value.subspan(layer.size / 2);
    if (layer.saves_view) {
      // The second half, transposed.
      const auto rows = static_cast<int64_t>(x.numel() / 4);
      FERRY_ASSIGN_OR_RETURN(Layout layout,
                             Layout::Strided(x.dtype(), {2, rows}, {1, 2}));
      FERRY_ASSIGN_OR_RETURN(
          const Tensor view,
          Tensor::View(x.storage(), std::move(layout), half.size()));
      FERRY_RETURN_IF_ERROR(Pack(view, half));
    }
    if (!layer.has_recipe) return absl::OkStatus();
    const RecomputeFunction function =
        [owner = engine().shared_from_this()](
            absl::Span<const Tensor> inputs,
            Stream& on) -> absl::StatusOr<std::vector<Tensor>> {
      FERRY_ASSIGN_OR_RETURN(Tensor y, SecondHalf(*owner, inputs[0], on));
      return std::vector{std::move(y)};
    };
    FERRY_TRY_ASSIGN(const Recipe recipe,
                     policy().Declare({x}, function, stream));
    FERRY_TRY_ASSIGN(const Tensor y, SecondHalf(engine(), x, stream));
    FERRY_TRY(recipe.Produces(0, y));
    return Pack(y, half);
  }

  absl::Status Backward() {
    Graph& graph = backward_.front();
    if (graph.saves.empty()) {
      backward_.pop_front();
      return absl::OkStatus();
    }
    if (dice().OneIn(30)) {
      std::swap(graph.saves.back(),
                graph.saves[dice().Below(graph.saves.size())]);
    }
    const Save& save = graph.saves.back();
    Stream& stream = dice().OneIn(6) ? AnyStream() : *graph.stream;
    FERRY_TRY_ASSIGN(const Tensor tensor,
                     SavedTensors::Unpack(save.handle, stream));
    if (tensor.layout() != save.layout) {
      return absl::DataLossError("an activation came back in another layout");
    }
    const Value value = save.value;
    // The tensor outlives its save, unless it is to be unpacked again.
    if (!dice().OneIn(20)) graph.saves.pop_back();
    FERRY_TRY(reference().Expect("an activation", tensor, value, stream));
    last_unpacked_ = dice().OneIn(8) ? tensor : Tensor();
    return absl::OkStatus();
  }

  std::vector<Layer> model_;
  Stream* home_ = nullptr;
  std::optional<Graph> forward_;
  std::deque<Graph> backward_;
  Tensor last_unpacked_;
};

}  // namespace

std::unique_ptr<Actor> MakeAutogradActor(Stage& stage, uint64_t seed) {
  return std::make_unique<AutogradActor>(stage, seed);
}

}  // namespace ferry::testing
