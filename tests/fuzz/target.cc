#include "ferry/tests/fuzz/target.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/runtime/io/message_io.h"

namespace ferry::fuzz {

Verdict Refused(const absl::Status& error) {
  constexpr size_t kLongest = 4096;
  const absl::string_view message = error.message();
  if (!message.empty() && message.size() <= kLongest &&
      std::ranges::none_of(message, absl::ascii_iscntrl) &&
      internal::RepairUtf8(message) == message) {
    return false;
  }
  return absl::InternalError(absl::StrCat(
      "a message of ", message.size(),
      " bytes is unfit to show: ", absl::CHexEscape(message.substr(0, 300))));
}

}  // namespace ferry::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const ferry::fuzz::Verdict verdict =
      ferry::fuzz::Try({reinterpret_cast<const char*>(data), size});
  if (!verdict.ok()) {
    // tools/scripts/fuzz closes stderr, where protobuf logs every bad string.
    std::puts(verdict.status().ToString().c_str());
    std::fflush(stdout);
    std::abort();
  }
  return 0;
}
