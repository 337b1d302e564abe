#include "ferry/loader/formats/content_guess.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/memory/base/quote.h"

namespace ferry::internal {
namespace {

// Whether each pair of Halves looks like one token: the high halves are all
// small, and many low halves are larger than any of them.
template <typename Half>
bool LooksTwiceAsWide(absl::string_view head) {
  constexpr size_t kPair = 2 * sizeof(Half);
  Half highest = 0;
  for (size_t at = 0; at + kPair <= head.size(); at += kPair) {
    highest = std::max(highest, LoadAt<Half>(head, at + sizeof(Half)));
  }
  size_t larger = 0;
  for (size_t at = 0; at + kPair <= head.size(); at += kPair) {
    larger += LoadAt<Half>(head, at) > highest;
  }
  return highest < 256 && larger >= 16;
}

// The largest vocabularies of text have about 2^18 tokens.
bool IsMostlyMillions(absl::string_view head) {
  size_t large = 0;
  for (size_t at = 0; at + 4 <= head.size(); at += 4) {
    large += LoadAt<uint32_t>(head, at) >= 1 << 20;
  }
  return large > head.size() / 8;
}

}  // namespace

bool LooksLikeText(absl::string_view head) {
  size_t controls = 0;
  size_t not_utf8 = 0;
  for (size_t at = 0; at < head.size();) {
    if (head[at] == 0) return false;
    controls += static_cast<uint8_t>(head[at]) < ' ' &&
                !absl::StrContains("\t\n\v\f\r\x1a\x1b", head[at]);
    const size_t length = CharacterLength(head.substr(at));
    not_utf8 += length == 0;
    at += std::max<size_t>(length, 1);
  }
  return controls <= head.size() / 1000 && not_utf8 <= head.size() / 4;
}

std::string GuessOtherContent(absl::string_view head, TokenFormat format,
                              uint32_t vocab_size) {
  for (const char* magic : {"\x1f\x8b\x08", "\x28\xb5\x2f\xfd", "\xfd\x37zXZ",
                            "BZh91AY&SY", "PK\x03\x04", "PAR1\x15", "ARROW1"}) {
    if (!absl::StartsWith(head, magic)) continue;
    return "it starts like a gzip, zstd, xz, bzip2, zip, .npz, torch.save, "
           "Parquet or Arrow file; decompress it, or write the tokens with "
           "numpy.save";
  }
  if (format == TokenFormat::kAuto) return "";
  if (LooksTwiceAsWide<int32_t>(head)) {
    return "it seems to hold 64-bit numbers, which no raw format reads; write "
           "the tokens with numpy.save(path, numpy.fromfile(file, "
           "numpy.int64))";
  }
  if (LooksLikeText(head) && absl::StrContains(head, ' ')) {
    return "it seems to hold text; name the format text";
  }
  // With a vocabulary size, reading checks every token.
  if (format == TokenFormat::kRaw32 && vocab_size == 0 &&
      IsMostlyMillions(head)) {
    return "it holds numbers in the millions; give vocab_size if they are "
           "tokens, or else name the format raw16";
  }
  if (format == TokenFormat::kRaw16 && LooksTwiceAsWide<uint16_t>(head)) {
    return "every second token is close to zero; name the format raw32";
  }
  return "";
}

}  // namespace ferry::internal
