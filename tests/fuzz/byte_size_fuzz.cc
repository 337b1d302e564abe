#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/tests/fuzz/target.h"

namespace ferry::fuzz {

std::vector<std::string> ValidInputs() {
  return {"0",     "4096", "8GiB",      "1.5 gb",  " 8g ",
          ".25Ti", "1PiB", "Unlimited", "12 bytes"};
}

Verdict Try(absl::string_view input) {
  const absl::StatusOr<size_t> size = ParseByteSize(input);
  if (!size.ok()) return Refused(size.status());
  FERRY_PROMISE(*size <= kMaxBytes || *size == kUnlimited);
  FERRY_PROMISE(ParseByteSize(FormatBytesExactly(*size)) == size);
  FERRY_PROMISE(ParseByteSize(FormatBytes(*size)).ok());
  return true;
}

}  // namespace ferry::fuzz
