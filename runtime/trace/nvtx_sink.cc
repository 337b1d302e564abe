#include "ferry/runtime/trace/nvtx_sink.h"

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/trace_sink.h"

#if FERRY_WITH_CUDA && __has_include("nvtx3/nvToolsExt.h")
#include "nvtx3/nvToolsExt.h"

namespace ferry::internal {
namespace {

class NvtxSink final : public TraceSink {
 public:
  explicit NvtxSink(std::shared_ptr<TraceSink> next) : next_(std::move(next)) {}

  void AddSpan(const Span& span) override {
    if (next_ != nullptr) next_->AddSpan(span);
  }

  void SetLevel(absl::string_view name, uint64_t value) override {
    if (next_ != nullptr) next_->SetLevel(name, value);
  }

  void BeginRange(const char* name) override {
    nvtxEventAttributes_t attributes = {};
    attributes.version = NVTX_VERSION;
    attributes.size = sizeof(attributes);
    attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
    attributes.message.ascii = name;
    nvtxDomainRangePushEx(domain_, &attributes);
    if (next_ != nullptr) next_->BeginRange(name);
  }

  void EndRange() override {
    if (next_ != nullptr) next_->EndRange();
    nvtxDomainRangePop(domain_);
  }

 private:
  std::shared_ptr<TraceSink> next_;
  // Never destroyed, because all runtimes get the same domain for this name.
  nvtxDomainHandle_t domain_ = nvtxDomainCreateA("Ferry");
};

}  // namespace

absl::StatusOr<std::shared_ptr<TraceSink>> NewNvtxSink(
    std::shared_ptr<TraceSink> next) {
  return std::make_shared<NvtxSink>(std::move(next));
}

}  // namespace ferry::internal

#else

namespace ferry::internal {

absl::StatusOr<std::shared_ptr<TraceSink>> NewNvtxSink(
    std::shared_ptr<TraceSink> /*next*/) {
  return absl::UnimplementedError(
      "this build of Ferry has no NVTX; build it with a CUDA toolkit that has "
      "the nvtx3 headers, or set trace.nvtx to false");
}

}  // namespace ferry::internal

#endif
