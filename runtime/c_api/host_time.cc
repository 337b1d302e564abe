#include "ferry/runtime/c_api/host_time.h"

#include <memory>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/host_clock.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/runtime.h"

using ferry::internal::HostWork;

static_assert(FERRY_HOST_RECOMPUTE == static_cast<int>(HostWork::kRecompute) &&
              FERRY_HOST_BACKGROUND == static_cast<int>(HostWork::kBackground));

struct FerryHostScope {
  std::shared_ptr<ferry::TransferEngine> engine;  // Owns the clock.
  ferry::internal::HostScope scope;
};

FerryError* FerryHostScopeBegin(FerryRuntime* runtime, FerryHostWork work,
                                FerryHostScope** out) {
  if (static_cast<unsigned>(work) > FERRY_HOST_BACKGROUND) {
    return ferry::c_api::ToError(absl::InvalidArgumentError(
        absl::StrCat(static_cast<int>(work), " is not a FerryHostWork")));
  }
  ferry::TransferEngine& engine = runtime->runtime->engine();
  *out = new FerryHostScope{engine.shared_from_this(),
                            {engine.host_clock(), static_cast<HostWork>(work)}};
  return nullptr;
}

void FerryHostScopeEnd(FerryHostScope* scope) { delete scope; }
