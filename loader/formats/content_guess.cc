#include "ferry/loader/formats/content_guess.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/token_format.h"
#include "ferry/memory/base/byte_source.h"

namespace ferry::internal {
namespace {

// Fewer bytes than this could look like anything by chance.
constexpr size_t kMinEvidence = 256;

// The largest vocabularies of text have about 2^18 tokens.
constexpr uint32_t kImplausibleToken = 1 << 20;

// A character that the end of the sample cuts off counts as valid.
bool IsUtf8(absl::string_view text) {
  int expected = 0;
  for (const unsigned char byte : text) {
    const int ones = std::countl_one(byte);
    if ((ones == 1) != (expected > 0) || ones > 4) return false;
    expected = ones > 1 ? ones - 1 : std::max(expected - 1, 0);
  }
  return true;
}

struct Words {
  size_t count = 0;
  size_t implausible = 0;  // As tokens.
  size_t distinct_runs = 0;
};

Words CountWords(absl::string_view head) {
  Words words;
  uint32_t previous = 0;
  for (size_t at = 0; at + 4 <= head.size(); at += 4) {
    const auto word = LoadAt<uint32_t>(head, at);
    ++words.count;
    words.implausible += word >= kImplausibleToken;
    words.distinct_runs += word != previous;
    previous = word;
  }
  return words;
}

// Whether every second word is only the sign of a 64-bit number.
bool LooksLike64Bit(absl::string_view head) {
  constexpr size_t kMinTokens = 16;  // The rest may be padding.
  std::array<size_t, 2> used = {};
  for (size_t i = 0; i < head.size() / 4; ++i) {
    const auto word = LoadAt<int32_t>(head, 4 * i);
    used[i % 2] += word != 0 && word != -1;
  }
  return used[1] == 0 && used[0] >= kMinTokens;
}

// Whether the high half of every word is small. A tiny vocabulary is small in
// both halves.
bool LooksLike32Bit(absl::string_view head) {
  constexpr uint16_t kSmall = 256;
  const size_t count = head.size() / 4;
  uint16_t highest = 0;
  for (size_t i = 0; i < count; ++i) {
    highest = std::max(highest, LoadAt<uint16_t>(head, 4 * i + 2));
  }
  size_t low_is_larger = 0;
  for (size_t i = 0; i < count; ++i) {
    low_is_larger += LoadAt<uint16_t>(head, 4 * i) > highest;
  }
  return highest == 0 || (highest < kSmall && low_is_larger > count / 2);
}

}  // namespace

bool IsGitLfsPointer(absl::string_view head) {
  constexpr size_t kLongestPointer = 1024;
  return head.size() < kLongestPointer &&
         absl::StartsWith(head, "version https://git-lfs.github.com/spec/");
}

absl::string_view GuessContainer(absl::string_view head) {
  struct Container {
    absl::string_view magic;
    absl::string_view advice;
  };
  constexpr std::array<Container, 7> kContainers = {{
      {"\x1f\x8b\x08", "compressed with gzip; decompress it"},
      {"\x28\xb5\x2f\xfd", "compressed with zstd; decompress it"},
      {"\xfd\x37zXZ", "compressed with xz; decompress it"},
      {"BZh91AY&SY", "compressed with bzip2; decompress it"},
      {"PK\x03\x04",
       "a zip, .npz or torch.save archive; write the tokens with numpy.save"},
      {"PAR1\x15", "a Parquet table; write the tokens with numpy.save"},
      {{"ARROW1\0\0", 8}, "an Arrow table; write the tokens with numpy.save"},
  }};
  for (const auto& [magic, advice] : kContainers) {
    if (absl::StartsWith(head, magic)) return advice;
  }
  return {};
}

bool LooksLikeText(absl::string_view head) {
  size_t controls = 0;
  size_t high = 0;
  for (const unsigned char byte : head) {
    if (byte == 0) return false;
    controls += byte < ' ' && !absl::StrContains("\t\n\v\f\r\x1a\x1b",
                                                 static_cast<char>(byte));
    high += byte >= 0x80;
  }
  return controls <= head.size() / 1000 &&
         (high <= head.size() / 4 || IsUtf8(head));
}

std::string DoubtAboutRaw(absl::string_view head, TokenFormat format,
                          uint32_t vocab_size) {
  if (const absl::string_view kind = GuessContainer(head); !kind.empty()) {
    return absl::StrCat("it starts as if it were ", kind);
  }
  if (head.size() < kMinEvidence) return "";
  if (LooksLike64Bit(head)) {
    return "it seems to hold 64-bit numbers, which no raw format reads; write "
           "the tokens with numpy.save(path, numpy.fromfile(file, "
           "numpy.int64))";
  }
  const Words words = CountWords(head);
  if (words.distinct_runs < words.count / 2) return "";
  if (LooksLikeText(head) && IsUtf8(head) && absl::StrContains(head, ' ')) {
    return "it seems to hold text; name the format text";
  }
  // With a vocabulary, reading checks every token.
  if (format == TokenFormat::kRaw32 && vocab_size == 0 &&
      words.implausible > words.count / 2) {
    return "it holds numbers in the millions; give vocab_size if they are "
           "tokens, or else name the format raw16";
  }
  if (format == TokenFormat::kRaw16 && LooksLike32Bit(head)) {
    return "it holds next to nothing in every second token; name the format "
           "raw32";
  }
  return "";
}

}  // namespace ferry::internal
