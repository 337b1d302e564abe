#include "ferry/tests/runtime/nvtx_spy.h"

#include <optional>
#include <string>
#include <utility>

#if FERRY_WITH_CUDA && __has_include("nvtx3/nvToolsExt.h")
#define NVTX_NO_IMPL
#include "nvtx3/nvToolsExt.h"

namespace ferry::testing {
namespace {

std::string& Seen() {
  static std::string seen;
  return seen;
}

// The handle is the name itself, which is a literal.
nvtxDomainHandle_t CreateDomain(const char* name) {
  return reinterpret_cast<nvtxDomainHandle_t>(const_cast<char*>(name));
}

int Push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t* attributes) {
  Seen() += std::string(reinterpret_cast<const char*>(domain)) + "/" +
            attributes->message.ascii + "(";
  return 0;
}

int Pop(nvtxDomainHandle_t /*domain*/) {
  Seen() += ")";
  return 0;
}

int Attach(NvtxGetExportTableFunc_t get_export_table) {
  const auto* callbacks = static_cast<const NvtxExportTableCallbacks*>(
      get_export_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned int size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  const auto install = [&](int id, auto* function) {
    *table[id] = reinterpret_cast<NvtxFunctionPointer>(function);
  };
  install(NVTX_CBID_CORE2_DomainCreateA, &CreateDomain);
  install(NVTX_CBID_CORE2_DomainRangePushEx, &Push);
  install(NVTX_CBID_CORE2_DomainRangePop, &Pop);
  return 1;
}

}  // namespace

// NVTX calls this, if it is defined, at its first use.
extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = Attach;
}

std::optional<std::string> TakeNvtxRanges() {
  return std::exchange(Seen(), "");
}

}  // namespace ferry::testing

#else

std::optional<std::string> ferry::testing::TakeNvtxRanges() {
  return std::nullopt;
}

#endif
