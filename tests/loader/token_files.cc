#include "ferry/tests/loader/token_files.h"

#include <ftw.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "ferry/loader/token_source.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {

Tokens CountingTokens(size_t size, int32_t first) {
  Tokens tokens(size);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

std::string Pack(const std::vector<int64_t>& values, size_t width) {
  std::string bytes;
  for (const int64_t& value : values) {
    bytes.append(reinterpret_cast<const char*>(&value), width);
  }
  return bytes;
}

std::string RawBytes(const Tokens& tokens, size_t width) {
  return Pack({tokens.begin(), tokens.end()}, width);
}

std::string LlmcBytes(const Tokens& tokens, bool llama3) {
  std::string bytes = Pack({llama3 ? 20240801 : 20240520, llama3 ? 7 : 1,
                            static_cast<int64_t>(tokens.size())},
                           4);
  bytes.resize(1024);
  return bytes + RawBytes(tokens, llama3 ? 4 : 2);
}

std::string NpyHeader(const std::string& dictionary, int version) {
  const size_t width = version == 1 ? 2 : 4;
  std::string text = dictionary;
  while ((8 + width + text.size() + 1) % 64 != 0) text += ' ';
  text += '\n';
  return "\x93NUMPY" + Pack({version}, 2) +
         Pack({static_cast<int64_t>(text.size())}, width) + text;
}

std::string NpyBytes(const Tokens& tokens, const std::string& descr) {
  return NpyHeader(absl::StrCat("{'descr': '", descr,
                                "', 'fortran_order': False, 'shape': (",
                                tokens.size(), ",), }")) +
         RawBytes(tokens, descr.back() - '0');
}

std::string MegatronIndex(const std::vector<int64_t>& lengths, int dtype_code,
                          size_t width) {
  const auto count = static_cast<int64_t>(lengths.size());
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (const int64_t length : lengths) {
    offsets.push_back(end);
    end += length * static_cast<int64_t>(width);
  }
  return std::string("MMIDIDX\0\0", 9) + Pack({1}, 8) + Pack({dtype_code}, 1) +
         Pack({count, count + 1}, 8) + Pack(lengths, 4) + Pack(offsets, 8) +
         RawBytes(CountingTokens(count + 1), 8);
}

TempFolder::TempFolder() : path_(::testing::TempDir() + "/tokensXXXXXX") {
  EXPECT_NE(mkdtemp(path_.data()), nullptr);
}

TempFolder::~TempFolder() {
  const auto remove = [](const char* path, const struct stat*, int, FTW*) {
    return std::remove(path);
  };
  EXPECT_EQ(nftw(path_.c_str(), remove, 8, FTW_DEPTH | FTW_PHYS), 0);
}

std::string TempFolder::Write(const std::string& name,
                              const std::string& bytes) const {
  std::FILE* file = std::fopen(Path(name).c_str(), "wb");
  EXPECT_EQ(std::fwrite(bytes.data(), 1, bytes.size(), file), bytes.size());
  EXPECT_EQ(std::fclose(file), 0);
  return Path(name);
}

std::shared_ptr<const TokenSource> TempFolder::Source(
    const std::vector<Tokens>& shards, const std::string& stem,
    uint32_t vocab_size) const {
  std::vector<std::string> paths;
  paths.reserve(shards.size());
  for (const Tokens& tokens : shards) {
    paths.push_back(Write(absl::StrCat(stem, paths.size(), ".bin"),
                          LlmcBytes(tokens, /*llama3=*/true)));
  }
  return ValueOrDie(TokenSource::Open(paths, {.vocab_size = vocab_size}));
}

}  // namespace ferry::testing
