#include "ferry/memory/codec/host_codec.h"

#include <cstddef>
#include <cstring>
#include <optional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/host_kernels.h"
#include "ferry/memory/codec/job.h"
#include "ferry/memory/codec/kind.h"
#include "ferry/memory/dtype.h"

namespace ferry {

namespace codec = internal::codec;

absl::StatusOr<size_t> EncodeOnHost(DType dtype,
                                    absl::Span<const std::byte> plain,
                                    absl::Span<std::byte> coded) {
  FERRY_ASSIGN_OR_RETURN(const codec::Kind kind,
                         codec::CheckCodable(dtype, plain.size()));
  const size_t most = MaxCodedSize(dtype, plain.size());
  if (coded.size() < most) {
    return absl::InvalidArgumentError(absl::StrCat(
        "compressing ", plain.size(), " bytes may take ", most,
        ", but there is room for ", coded.size(), "; use MaxCodedSize"));
  }
  return codec::RunOnHost(codec::EncodeJob{.kind = kind,
                                           .plain = plain.data(),
                                           .plain_size = plain.size(),
                                           .primary = coded.data(),
                                           .capacity = most});
}

absl::StatusOr<CodedInfo> InspectCoded(absl::Span<const std::byte> coded) {
  codec::Header header;
  if (coded.size() < sizeof(header)) {
    return absl::DataLossError(
        absl::StrCat("compressed data starts with a header of ", sizeof(header),
                     " bytes, but there are only ", coded.size()));
  }
  std::memcpy(&header, coded.data(), sizeof(header));
  if (header.magic != codec::kMagic) {
    return absl::DataLossError(
        "this is not compressed data: it does not start with \"FRYC\"");
  }
  if (header.version != codec::kVersion) {
    return absl::DataLossError(
        absl::StrCat("the compressed data has format version ", header.version,
                     ", but this Ferry reads version ", codec::kVersion));
  }
  const std::optional<DType> dtype = codec::DTypeOf(header.kind);
  if (!dtype || header.reserved != 0 || header.cursor != 0 ||
      header.plain_size > kMaxCodableSize ||
      header.coded_size % codec::kUnit != 0 ||
      header.coded_size < MinCapacity(*dtype, header.plain_size) ||
      header.coded_size > MaxCodedSize(*dtype, header.plain_size)) {
    return absl::DataLossError(absl::StrCat(
        "the header of the compressed data is damaged: kind ",
        static_cast<int>(header.kind), ", plain size ", header.plain_size,
        ", compressed size ", header.coded_size));
  }
  if (header.coded_size > coded.size()) {
    return absl::DataLossError(
        absl::StrCat("the compressed data is cut short: ", coded.size(), " of ",
                     header.coded_size, " bytes"));
  }
  return CodedInfo{*dtype, header.plain_size, header.coded_size};
}

absl::Status DecodeOnHost(absl::Span<const std::byte> coded,
                          absl::Span<std::byte> plain) {
  FERRY_ASSIGN_OR_RETURN(const CodedInfo info, InspectCoded(coded));
  if (plain.size() != info.plain_size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the compressed data holds ", info.plain_size, " bytes, not ",
        plain.size(), "; take the size from InspectCoded"));
  }
  FERRY_ASSIGN_OR_RETURN(const codec::Kind kind,
                         codec::CheckCodable(info.dtype, plain.size()));
  return codec::RunOnHost(codec::DecodeJob{.kind = kind,
                                           .plain = plain.data(),
                                           .plain_size = plain.size(),
                                           .primary = coded.data(),
                                           .capacity = info.coded_size});
}

}  // namespace ferry
