#include "ferry/runtime/torch/recording/listener.h"

#include <ATen/record_function.h>
#include <c10/util/SmallVector.h>
#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/recording/operators.h"
#include "ferry/runtime/torch/recording/pass.h"
#include "ferry/runtime/torch/recording/recorded_call.h"

namespace ferry::pytorch {
namespace {

using Passes = c10::SmallVector<std::shared_ptr<Pass>, 4>;

// What this thread is in the middle of. The parts of a pure operation write
// only to its own results.
enum class Inside : uint8_t { kNothing, kPure, kOpaque };
thread_local Inside inside = Inside::kNothing;

// Marks the call that set `inside`.
struct Outermost final : at::ObserverContext {
  std::unique_ptr<RecordedCall> recorded;
  std::optional<at::DisableRecordFunctionGuard> quiet;
};

std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& call);
void OnEnd(const at::RecordFunction& call, at::ObserverContext* context);

std::atomic<Unlocker> host_unlocker = nullptr;

template <typename Work>
void Unlocked(Work work) {
  const Unlocker unlocker = host_unlocker;
  if (unlocker == nullptr) return work();
  unlocker([](void* bound) { (*static_cast<Work*>(bound))(); }, &work);
}

class Listener {
 public:
  // Never destroyed, because other threads may run operators during exit.
  static Listener& Get() {
    static auto* const listener = new Listener;
    return *listener;
  }

  void Add(const std::shared_ptr<Pass>& pass) {
    {
      const std::lock_guard lock(mutex_);
      passes_.push_back(pass);
    }

    Update();
  }

  void Update() {
    if (forked_) return;
    Passes held;  // Destroying a pass calls this again.
    const std::lock_guard lock(mutex_);
    std::erase_if(passes_, [](const auto& pass) { return pass.expired(); });
    bool records = false;
    bool samples = false;
    bool watches = false;
    bool awaits_graphs = false;
    for (const std::weak_ptr<Pass>& known : passes_) {
      const std::shared_ptr<Pass>& pass = held.emplace_back(known.lock());
      if (pass == nullptr) continue;
      records |= pass->records();
      samples |= pass->samples();
      watches |= pass->watches();
      awaits_graphs |= pass->awaits_graphs();
    }
    samples_ = samples;
    needs_operators_ = records || samples || watches;
    const bool wanted = needs_operators_ || awaits_graphs;
    if (std::exchange(enabled_, wanted) == wanted) return;
    (wanted ? at::reenableCallback : at::disableCallback)(handle_);
  }

  Passes Living() {
    Passes living;
    const std::lock_guard lock(mutex_);
    for (const std::weak_ptr<Pass>& known : passes_) {
      if (auto pass = known.lock()) living.push_back(std::move(pass));
    }
    return living;
  }

  void Sample() {
    if (!samples()) return;
    Unlocked([&] {
      const TorchRuntime* last = nullptr;
      for (const std::shared_ptr<Pass>& pass : Living()) {
        if (!pass->samples()) continue;
        if (std::exchange(last, &pass->runtime()) == &pass->runtime()) continue;
        FerryTapeSample(pass->tape());
      }
    });
  }

  bool samples() const { return samples_.load(std::memory_order_relaxed); }
  bool needs_operators() const {
    return needs_operators_.load(std::memory_order_relaxed);
  }
  bool forked() const { return forked_.load(std::memory_order_relaxed); }

 private:
  Listener()
      : handle_(
            at::addGlobalCallback(at::RecordFunctionCallback(OnStart, OnEnd)
                                      .needsInputs(true)
                                      .needsOutputs(true)
                                      .scopes({at::RecordScope::FUNCTION}))) {
    at::disableCallback(handle_);
    // In a child, such as a DataLoader's worker, the locks may never be free.
    pthread_atfork(nullptr, nullptr, [] { Get().forked_ = true; });
  }

  const at::CallbackHandle handle_;
  std::mutex mutex_;
  std::vector<std::weak_ptr<Pass>> passes_;
  bool enabled_ = false;
  std::atomic<bool> samples_ = false;
  std::atomic<bool> needs_operators_ = false;
  std::atomic<bool> forked_ = false;
};

// Tells every pass but `informed` of the writes that a call is about to make.
void AnnounceWrites(const Operator& op, Arguments arguments,
                    const Pass* informed) {
  for (const std::shared_ptr<Pass>& pass : Listener::Get().Living()) {
    try {
      ForEachWritten(op, arguments, [&](const at::TensorBase& tensor) {
        if (pass.get() != informed) pass->BeforeOverwrite(tensor, false);
        if (op.spares_weights) return;
        if (!pass->weights().empty()) pass->weights().BeforeWrite(tensor);
      });
    } catch (const std::exception&) {
      pass->Fail(std::current_exception(), /*lasts=*/true);
    }
  }
}

std::unique_ptr<at::ObserverContext> OnStart(const at::RecordFunction& call) {
  Listener& listener = Listener::Get();
  if (listener.forked()) return nullptr;
  listener.Sample();
  if (inside == Inside::kPure) return nullptr;
  const int task = torch::autograd::get_current_graph_task_id();

  // The engine marks each node that it runs.
  if (std::string_view(call.name()).starts_with("autograd::")) return nullptr;

  Operator other;
  const Operator& op = Classify(call, other);
  if (op.kind == Operator::Kind::kView) return nullptr;
  const Arguments arguments = call.inputs();
  if (op.Delegates(DeviceOf(arguments))) return nullptr;
  const bool writes = !op.written.empty() || op.UpdatesStatistics(arguments) ||
                      op.may_write_any;
  Pass* pass = Pass::Current();
  const bool is_graph =
      pass != nullptr && !op.handle.has_value() && pass->BeforeFunction();
  if (is_graph) Unlocked([&] { pass->BeforeGraph(); });
  if (is_graph && inside == Inside::kNothing && !listener.needs_operators() &&
      !at::hasThreadLocalCallbacks()) {
    auto graph = std::make_unique<Outermost>();
    graph->quiet.emplace();
    return graph;
  }
  // Below autograd, this is part of an operator that began before recording
  // did.
  if (inside != Inside::kNothing || task != -1 || pass == nullptr ||
      !pass->records() ||
      c10::impl::tls_is_dispatch_key_excluded(
          c10::DispatchKey::AutogradFunctionality)) {
    if (!writes) return nullptr;
    Unlocked([&] { AnnounceWrites(op, arguments, nullptr); });
    return nullptr;
  }

  auto outermost = std::make_unique<Outermost>();
  Unlocked([&] {
    try {
      outermost->recorded = RecordedCall::Begin(*pass, op, arguments);
    } catch (const std::exception&) {
      pass->Fail(std::current_exception(), /*lasts=*/false);
    }
    const bool informed =
        outermost->recorded != nullptr && outermost->recorded->overwrites();
    if (writes) AnnounceWrites(op, arguments, informed ? pass : nullptr);
  });
  inside = op.kind == Operator::Kind::kPure ? Inside::kPure : Inside::kOpaque;
  // Reporting its parts would cost more than it does, unless a profiler is on.
  if (inside == Inside::kPure && op.has_parts && !listener.samples() &&
      !at::hasThreadLocalCallbacks()) {
    outermost->quiet.emplace();
  }
  return outermost;
}

void OnEnd(const at::RecordFunction& call, at::ObserverContext* context) {
  Listener& listener = Listener::Get();
  if (listener.forked()) return;
  listener.Sample();
  if (context == nullptr) return;
  inside = Inside::kNothing;
  auto& [recorded, quiet] = *static_cast<Outermost*>(context);
  quiet.reset();
  if (recorded == nullptr) return;
  Unlocked([&] {
    recorded->End(call.outputs());
    recorded = nullptr;
  });
}

}  // namespace

void Listen(const std::shared_ptr<Pass>& pass) { Listener::Get().Add(pass); }

void UpdateListener() { Listener::Get().Update(); }

void SetUnlocker(Unlocker unlocker) { host_unlocker = unlocker; }

}  // namespace ferry::pytorch
