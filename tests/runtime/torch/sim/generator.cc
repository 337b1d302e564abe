#include "ferry/tests/runtime/torch/sim/generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <utility>

#include "ferry/tests/runtime/torch/sim/device.h"

namespace ferry::torch_sim {
namespace {

struct GeneratorImpl final : c10::GeneratorImpl {
  explicit GeneratorImpl(at::Generator cpu)
      : c10::GeneratorImpl(TorchDevice(),
                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        engine(std::move(cpu)) {}

  void set_current_seed(uint64_t seed) override {
    engine.set_current_seed(seed);
  }
  uint64_t current_seed() const override { return engine.current_seed(); }
  uint64_t seed() override { return engine.seed(); }
  void set_offset(uint64_t offset) override { engine.set_offset(offset); }
  uint64_t get_offset() const override { return engine.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    engine.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return engine.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    return new GeneratorImpl(engine.clone());
  }

  at::Generator engine;
};

}  // namespace

at::Generator NewGenerator() {
  return at::make_generator<GeneratorImpl>(at::detail::createCPUGenerator());
}

const at::Generator& DefaultGenerator() {
  static const auto* const generator = new at::Generator(NewGenerator());
  return *generator;
}

at::Generator EngineOf(const at::Generator& generator) {
  TORCH_CHECK(generator.device() == TorchDevice(),
              "Expected a 'sim' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<GeneratorImpl>()->engine;
}

}  // namespace ferry::torch_sim
