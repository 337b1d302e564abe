// Writes token files as the tools of their formats do.

#ifndef FERRY_TESTS_LOADER_TOKEN_FILES_H_
#define FERRY_TESTS_LOADER_TOKEN_FILES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ferry/loader/token_source.h"

namespace ferry::testing {

using Tokens = std::vector<int32_t>;

// `first`, `first` + 1, ...
Tokens CountingTokens(size_t size, int32_t first = 0);

// Little-endian integers of `width` bytes.
std::string Pack(const std::vector<int64_t>& values, size_t width);
std::string RawBytes(const Tokens& tokens, size_t width);

std::string LlmcBytes(const Tokens& tokens, bool llama3 = false);

// A header with this dictionary, padded as NumPy pads it.
std::string NpyHeader(const std::string& dictionary, int version = 1);
std::string NpyBytes(const Tokens& tokens, const std::string& descr = "<u2");

// An index of one document for each sequence.
std::string MegatronIndex(const std::vector<int64_t>& lengths, int dtype_code,
                          size_t width);

// A new, empty folder, removed with the object.
class TempFolder {
 public:
  TempFolder();
  ~TempFolder();

  std::string Path(const std::string& name) const { return path_ + "/" + name; }

  // Returns the file's path.
  std::string Write(const std::string& name, const std::string& bytes) const;

  // One llm.c file for each shard, named `stem` and a number.
  std::shared_ptr<const TokenSource> Source(const std::vector<Tokens>& shards,
                                            const std::string& stem = "shard",
                                            uint32_t vocab_size = 0) const;

 private:
  std::string path_;
};

}  // namespace ferry::testing

#endif  // FERRY_TESTS_LOADER_TOKEN_FILES_H_
