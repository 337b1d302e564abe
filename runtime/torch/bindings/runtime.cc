#include "ferry/runtime/c_api/runtime.h"

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "ferry/runtime/torch/bindings/bridge.h"

namespace ferry::pytorch {
namespace {

RuntimePtr Create(const std::string& config, bool config_is_path,
                  const std::string& device_name) {
  const py::gil_scoped_release release;
  const c10::Device device(device_name);
  const std::shared_ptr<RuntimePtr> holder(
      new RuntimePtr(config_is_path
                         ? TorchRuntime::CreateFromFile(config, device)
                         : TorchRuntime::Create(config, device)),
      GilFreeDeleter<Delete<RuntimePtr>>());
  return {holder, holder->get()};
}

template <auto kGet>
std::string Text(const TorchRuntime& runtime) {
  return Take(kGet(runtime.get()));
}

template <auto kWrite>
void Write(const TorchRuntime& runtime, const std::string& path) {
  Check(kWrite(runtime.get(), CString(path)));
}

}  // namespace

void BindRuntime(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;
  module.def("config_to_json", [](const std::string& config, bool is_path) {
    if (is_path) RequireNoZeroByte(config);
    FerryString* json = nullptr;
    Check(FerryConfigToJson(config.data(), config.size(), is_path, &json));
    return Take(json);
  });
  py::class_<TorchRuntime, std::shared_ptr<TorchRuntime>>(module, "Runtime")
      .def(py::init(&Create))
      .def("stats", Text<FerryRuntimeStatsJson>, without_gil)
      .def("summary", Text<FerryRuntimeSummary>, without_gil)
      .def("advice", Text<FerryRuntimeAdvice>, without_gil)
      .def("write_trace", Write<FerryRuntimeWriteTrace>, without_gil)
      .def("write_profile", Write<FerryRuntimeWriteProfile>, without_gil)
      .def(
          "reset_peaks",
          [](TorchRuntime& runtime) { FerryRuntimeResetPeaks(runtime.get()); },
          without_gil)
      .def(
          "flush",
          [](TorchRuntime& runtime) {
            Check(FerryRuntimeFlush(runtime.get()));
          },
          without_gil)
      .def(
          "trim",
          [](TorchRuntime& runtime) { Check(FerryRuntimeTrim(runtime.get())); },
          without_gil);
}

}  // namespace ferry::pytorch
