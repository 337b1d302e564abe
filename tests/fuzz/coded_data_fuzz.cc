#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/host_codec.h"
#include "ferry/memory/dtype.h"
#include "ferry/tests/fuzz/target.h"
#include "ferry/tests/memory/codec/samples.h"

namespace ferry::fuzz {
namespace {

using testing::Bytes;

absl::Status CheckRoundTrip(DType dtype, const Bytes& plain) {
  Bytes back(plain.size());
  FERRY_RETURN_IF_ERROR(
      DecodeOnHost(testing::Coded(dtype, plain), absl::MakeSpan(back)));
  FERRY_PROMISE(back == plain);
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> ValidInputs() {
  std::vector<std::string> inputs;
  for (const testing::Sample& sample : testing::Samples()) {
    for (const size_t words : {300, 2048}) {
      const Bytes coded = testing::Coded(
          sample.dtype,
          testing::MakeData(sample.dtype, sample.pattern,
                            words * std::max<size_t>(SizeOf(sample.dtype), 2)));
      inputs.emplace_back(reinterpret_cast<const char*>(coded.data()),
                          coded.size());
    }
  }
  return inputs;
}

Verdict Try(absl::string_view input) {
  const absl::Span<const std::byte> coded(
      reinterpret_cast<const std::byte*>(input.data()), input.size());
  const absl::StatusOr<CodedInfo> info = InspectCoded(coded);
  if (!info.ok()) return Refused(info.status());
  FERRY_PROMISE(info->coded_size <= input.size());
  FERRY_PROMISE(info->plain_size < 512 * input.size());
  Bytes plain(info->plain_size);
  const absl::Status status = DecodeOnHost(coded, absl::MakeSpan(plain));
  if (!status.ok()) return Refused(status);
  // What damaged data decodes to makes unusual input for the encoder.
  FERRY_RETURN_IF_ERROR(CheckRoundTrip(info->dtype, plain));
  return true;
}

}  // namespace ferry::fuzz
