#include "ferry/memory/device/sim/wait_sites.h"

#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/device/device.h"

namespace ferry::internal::sim {
namespace {

std::string Variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

}  // namespace

WaitSites::WaitSites()
    : omitted_(Variable("FERRY_SIM_OMIT_WAIT")),
      log_path_(Variable("FERRY_SIM_WAIT_LOG")) {}

bool WaitSites::Omits(const CallSite& site) {
  if (!log_path_.empty()) {
    const MutexLock lock(&mutex_);
    if (logged_.emplace(site.file_name(), site.line()).second) {
      std::FILE* log = std::fopen(log_path_.c_str(), "ae");
      if (log == nullptr ||
          std::fprintf(log, "%s:%u\n", site.file_name(), site.line()) < 0) {
        std::perror(log_path_.c_str());
      }
      if (log != nullptr) (void)std::fclose(log);
    }
  }
  // The compiler sees a header under a longer path than the source tree's.
  return !omitted_.empty() &&
         absl::EndsWith(absl::StrCat("/", site.file_name(), ":", site.line()),
                        absl::StrCat("/", omitted_));
}

}  // namespace ferry::internal::sim
