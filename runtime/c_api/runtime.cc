#include "ferry/runtime/c_api/runtime.h"

#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_join.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/device_allocator.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/config.h"
#include "ferry/runtime/io/files.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/runtime/runtime.h"

#if FERRY_WITH_CUDA
#include "ferry/memory/device/cuda/lasting_streams.h"
#endif

namespace ferry::c_api {

// Weak, so that the tests' variant of libferry.so can offer `sim` as well.
[[gnu::weak]] absl::StatusOr<std::shared_ptr<Device>> OpenNamedDevice(
    const char* name) {
  return OpenDevice(name);
}

namespace {

class ForeignAllocator final : public DeviceAllocator {
 public:
  explicit ForeignAllocator(const FerryAllocator& allocator)
      : allocator_(allocator) {}
  ~ForeignAllocator() override {
    if (allocator_.release != nullptr) allocator_.release(allocator_.context);
  }

 private:
  absl::StatusOr<Block> AllocateBlock(size_t size, Stream& stream) override {
    FERRY_RETURN_IF_ERROR(stream.device().health());
#if FERRY_WITH_CUDA
    if (stream.device().kind() == DeviceKind::kCuda) {
      internal::MakeLasting(stream);
    }
#endif
    void* data = nullptr;
    FerryOwner owner = {};
    FERRY_RETURN_IF_ERROR(ToStatus(allocator_.allocate(
        allocator_.context, size, stream.native_handle(), &data, &owner)));
    Block block = {data, std::make_unique<ForeignOwner>(owner)};
    if (data == nullptr) {
      return absl::InternalError(
          "the trainer's allocator returned neither memory nor an error");
    }
    return block;
  }

  FerryAllocator allocator_;
};

absl::StatusOr<RuntimeEnvironment> MakeEnvironment(
    const char* device, const FerryAllocator* allocator) {
  RuntimeEnvironment environment;
  if (allocator != nullptr) {
    environment.allocator = std::make_shared<ForeignAllocator>(*allocator);
    if (allocator->allocate == nullptr) {
      return absl::InvalidArgumentError(
          "the FerryAllocator has no `allocate`; pass null for Ferry's own");
    }
  }
  FERRY_ASSIGN_OR_RETURN(environment.device, OpenNamedDevice(device));
  return environment;
}

}  // namespace
}  // namespace ferry::c_api

using ferry::c_api::ToError;
using ferry::c_api::ToHandle;

FerryError* FerryRuntimeCreate(const char* config, size_t config_size,
                               const char* device,
                               const FerryAllocator* allocator,
                               FerryRuntime** out) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::RuntimeEnvironment environment,
                           ferry::c_api::MakeEnvironment(device, allocator));
  return ToHandle(ferry::Runtime::Create(absl::string_view(config, config_size),
                                         environment),
                  out);
}

FerryError* FerryRuntimeCreateFromFile(const char* path, const char* device,
                                       const FerryAllocator* allocator,
                                       FerryRuntime** out) {
  FERRY_C_ASSIGN_OR_RETURN(const ferry::RuntimeEnvironment environment,
                           ferry::c_api::MakeEnvironment(device, allocator));
  return ToHandle(ferry::Runtime::CreateFromFile(path, environment), out);
}

FerryError* FerryConfigToJson(const char* config, size_t config_size,
                              bool is_path, FerryString** out) {
  std::string content(config, config_size);
  const std::string source = is_path ? content : "config";
  if (is_path) {
    FERRY_C_ASSIGN_OR_RETURN(
        content,
        ferry::internal::ReadFile(source, ferry::kMaxConfigBytes, "a config"));
  }
  absl::Status status = ferry::ParseConfig(content, source).status();
  ferry::RuntimeConfig message;
  if (status.ok()) {
    status = ferry::internal::ReadMessage(content, source, message).status();
  }
  if (!status.ok()) return ToError(status);
  *out = new FerryString{ferry::internal::MessageToJson(
      message, ferry::internal::Unset::kOmitted)};
  return nullptr;
}

void FerryRuntimeDestroy(FerryRuntime* runtime) { delete runtime; }

FerryString* FerryRuntimeDeviceName(const FerryRuntime* runtime) {
  return new FerryString{runtime->runtime->device().name()};
}

FerryString* FerryRuntimeStatsJson(const FerryRuntime* runtime) {
  return new FerryString{runtime->runtime->StatsJson()};
}

FerryString* FerryRuntimeSummary(const FerryRuntime* runtime) {
  return new FerryString{runtime->runtime->Summary()};
}

FerryString* FerryRuntimeAdvice(const FerryRuntime* runtime) {
  return new FerryString{absl::StrJoin(runtime->runtime->Advice(), "\n")};
}

void FerryRuntimeResetPeaks(FerryRuntime* runtime) {
  runtime->runtime->ResetPeaks();
}

FerryError* FerryRuntimeWriteTrace(FerryRuntime* runtime, const char* path) {
  return ToError(runtime->runtime->WriteTrace(path));
}

FerryError* FerryRuntimeWriteProfile(FerryRuntime* runtime, const char* path) {
  return ToError(runtime->runtime->WriteProfile(path));
}

FerryError* FerryRuntimeFlush(FerryRuntime* runtime) {
  const ferry::Runtime& self = *runtime->runtime;
  absl::Status status;
  // A forked child's copy of the run would overwrite the parent's files.
  if (self.device().InForkedChild()) return nullptr;
  const ferry::TraceOptions& trace = self.options().trace;
  if (!trace.profile_path.empty()) status.Update(self.WriteProfile());
  if (!trace.path.empty()) status.Update(self.WriteTrace());
  return ToError(status);
}

FerryError* FerryRuntimeTrim(FerryRuntime* runtime) {
  ferry::TransferEngine& engine = runtime->runtime->engine();
  // Neither pool gives up memory whose last use may still be running.
  if (const absl::Status idle = engine.device().SynchronizeAll(); !idle.ok()) {
    return ToError(idle);
  }
  // Reading the statistics collects the measurements of finished steps, which
  // frees the pinned memory that they were written to.
  runtime->runtime->saved_tensors().stats();
  const absl::Status status = engine.pinned_pool().Trim();
  return ToError(status.ok() ? engine.device().TrimMemory() : status);
}

FerryError* FerryStreamCreate(FerryRuntime* runtime, FerryStream** out) {
  return ToHandle(runtime->runtime->device().CreateStream(), out);
}

FerryError* FerryStreamBorrow(FerryRuntime* runtime, void* native_handle,
                              FerryStream** out) {
  return ToHandle(runtime->runtime->device().BorrowStream(native_handle), out);
}

void FerryStreamDestroy(FerryStream* stream) { delete stream; }

void* FerryStreamNativeHandle(const FerryStream* stream) {
  return stream->stream->native_handle();
}

FerryError* FerryStreamWait(FerryStream* stream, FerryStream* other) {
  return ToError(stream->stream->WaitFor(*other->stream));
}

FerryError* FerryStreamSynchronize(FerryStream* stream) {
  return ToError(stream->stream->Synchronize());
}
