#include "ferry/memory/device/open.h"

#include <algorithm>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/host/host_device.h"

#if FERRY_WITH_CUDA
#include "ferry/memory/device/cuda/cuda_device.h"
#endif

namespace ferry {
namespace {

absl::StatusOr<std::shared_ptr<Device>> OpenCuda(int ordinal) {
#if FERRY_WITH_CUDA
  return CreateCudaDevice(ordinal);
#else
  return absl::NotFoundError(
      "this program was built without CUDA; build it without --config=nocuda");
#endif
}

}  // namespace

absl::StatusOr<std::shared_ptr<Device>> OpenDevice(absl::string_view name,
                                                   std::string* why_host) {
  if (why_host != nullptr) why_host->clear();
  const std::string lower =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(name));
  if (lower == "host") return CreateHostDevice();
  if (lower == "cuda") return OpenCuda(0);
  if (lower == "auto") {
    absl::StatusOr<std::shared_ptr<Device>> gpu = OpenCuda(0);
    if (!absl::IsNotFound(gpu.status())) return gpu;
    if (why_host != nullptr) *why_host = gpu.status().message();
    return CreateHostDevice();
  }
  absl::string_view number = lower;
  int ordinal = 0;
  if (absl::ConsumePrefix(&number, "cuda:") &&
      std::ranges::all_of(number, absl::ascii_isdigit) &&
      absl::SimpleAtoi(number, &ordinal)) {
    return OpenCuda(ordinal);
  }
  return absl::InvalidArgumentError(
      absl::StrCat(internal::Quote(name),
                   " is not a device; use auto, cuda, cuda:N or host"));
}

}  // namespace ferry
