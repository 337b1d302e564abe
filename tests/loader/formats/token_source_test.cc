#include "ferry/loader/token_source.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/match.h"
#include "ferry/loader/formats/shard_reader.h"
#include "ferry/loader/formats/token_header.h"
#include "ferry/memory/base/byte_source.h"
#include "ferry/tests/loader/token_files.h"
#include "ferry/tests/support/status_matchers.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using enum TokenFormat;

// Ids as a tokenizer gives them: all over a vocabulary of 50,257.
Tokens Realistic(size_t size) {
  Tokens tokens(size);
  for (size_t i = 0; i < size; ++i) {
    tokens[i] = static_cast<int32_t>((i * 7919 + 11) % (i % 3 ? 50257 : 300));
  }
  return tokens;
}

Tokens ReadAll(const std::string& pattern, TokenFormat format = kAuto) {
  const auto source = ValueOrDie(TokenSource::Open(pattern, {format}));
  Tokens tokens(source->tokens());
  FERRY_EXPECT_OK(source->Read(0, absl::MakeSpan(tokens)));
  return tokens;
}

class TokenSourceTest : public ::testing::Test, public TempFolder {
 protected:
  // Opening `pattern`, or reading it, fails and names `file` and `cause`.
  static void ExpectRefusal(const std::string& pattern, const std::string& file,
                            const std::string& cause,
                            const TokenSource::Options& options = {}) {
    const auto source = TokenSource::Open(pattern, options);
    absl::Status status = source.status();
    if (source.ok()) {
      Tokens tokens((*source)->tokens());
      status = (*source)->Read(0, absl::MakeSpan(tokens));
    }
    EXPECT_TRUE(absl::StartsWith(status.message(), file + ": ") &&
                absl::StrContains(status.message(), cause))
        << status << " should name " << file << " and " << cause;
  }

  void ExpectBad(const std::string& bytes, const std::string& cause,
                 const TokenSource::Options& options = {}) {
    const std::string path = Write("bad", bytes);
    ExpectRefusal(path, path, cause, options);
  }

  // Expects `bytes` to be read as they are named, and returns the warning.
  std::string ReadAsNamed(const std::string& bytes,
                          const TokenSource::Options& options) {
    ::testing::internal::CaptureStderr();
    const auto source = TokenSource::Open(Write("named", bytes), options);
    std::string warning = ::testing::internal::GetCapturedStderr();
    FERRY_EXPECT_OK(source.status());
    if (!source.ok()) return warning;
    Tokens tokens((*source)->tokens());
    FERRY_EXPECT_OK((*source)->Read(0, absl::MakeSpan(tokens)));
    EXPECT_EQ(RawBytes(tokens, options.format == kRaw16 ? 2 : 4), bytes);
    return warning;
  }

  void ExpectDoubt(const std::string& bytes,
                   const TokenSource::Options& options,
                   const std::string& doubt) {
    const std::string warning = ReadAsNamed(bytes, options);
    EXPECT_TRUE(absl::StrContains(warning, doubt)) << warning;
  }
};

TEST_F(TokenSourceTest, ReadsEveryFormat) {
  const Tokens tokens = Realistic(70000);
  EXPECT_EQ(ReadAll(Write("a", LlmcBytes(tokens))), tokens);
  EXPECT_EQ(ReadAll(Write("b", LlmcBytes({128255, 0}, true))),
            (Tokens{128255, 0}));
  EXPECT_EQ(ReadAll(Write("c", RawBytes(tokens, 2)), kRaw16), tokens);
  EXPECT_EQ(ReadAll(Write("d", RawBytes(tokens, 4)), kRaw32), tokens);
  EXPECT_EQ(ReadAll(Write("e", "h\xc3\xa9\r\n")),
            (Tokens{'h', 0xc3, 0xa9, '\r', '\n'}));
  EXPECT_EQ(ReadAll(Write("f", "caf\xe9 au lait")).size(), 12);
  EXPECT_EQ(ReadAll(Write("g", std::string("\0\xff", 2)), kText),
            (Tokens{0, 255}));
}

TEST_F(TokenSourceTest, ReadsNumPyArraysOfEveryIntegerTypeAndHeaderStyle) {
  const Tokens tokens = {0, 1, 127, 5};
  for (const char* descr :
       {"|u1", "|i1", "<u2", "<i2", "<u4", "<i4", "<u8", "<i8"}) {
    EXPECT_EQ(ReadAll(Write("a", NpyBytes(tokens, descr))), tokens) << descr;
  }
  for (const int version : {1, 2, 3}) {
    const std::string header = NpyHeader(
        R"({"shape":(2L,),"fortran_order":True,"descr":">u2"})", version);
    EXPECT_EQ(ReadAll(Write("b", header + "\x01\x02\x03\x04")),
              (Tokens{0x0102, 0x0304}));
  }
}

TEST_F(TokenSourceTest, FindsAMegatronPairByAnyOfItsNames) {
  const Tokens tokens = {9, 8, 70000, 6, 5};
  Write("set.v1.bin", RawBytes(tokens, 4));
  for (const char* modes : {"", "\1\1\1"}) {
    Write("set.v1.idx", MegatronIndex({2, 0, 3}, 4, 4) + modes);
    for (const char* name :
         {"set.v1", "set.v1.idx", "set.v1.bin", "set*", "*.idx", "set.v?"}) {
      EXPECT_EQ(ReadAll(Path(name)), tokens) << name;
      EXPECT_EQ(ReadAll(Path(name), kMegatron), tokens) << name;
    }
  }
  const auto source = ValueOrDie(TokenSource::Open(
      std::vector{Path("set.v1.bin"), Path("set.v1.idx")}, {}));
  ASSERT_EQ(source->shards().size(), 1);
  EXPECT_EQ(source->shards()[0].documents, 3);
  EXPECT_EQ(ReadAll(Path("set.v1.bin"), kRaw32), tokens);
  ExpectRefusal(Path("set.v1.bin"), Path("set.v1.bin"), "says int32", {kRaw16});
}

TEST_F(TokenSourceTest, NamesTheBadHalfOfAMegatronPair) {
  const std::string good = MegatronIndex({2, 3}, 8, 2);
  const std::string data = Write("m.bin", RawBytes(CountingTokens(5), 2));
  const auto bad_index = [&](const std::string& bytes, const char* cause) {
    ExpectRefusal(Path("m"), Write("m.idx", bytes), cause);
  };
  ExpectRefusal(Path("m"), Path("m.idx"), "needs both");
  bad_index("", "empty");
  bad_index("TNTIDX", "not a Megatron index");
  bad_index(good.substr(0, 20), "truncated");
  bad_index(good.substr(0, good.size() - 1), "truncated");
  bad_index(std::string(good).replace(9, 1, "\2"), "version is 2");
  bad_index(MegatronIndex({2, 3}, 7, 4), "a float");
  bad_index(MegatronIndex({2, 3}, 8, 4), "sequence 1 has 3 tokens at byte 8");
  bad_index(MegatronIndex({-1, 6}, 8, 2), "has -1 tokens");
  // 12 times this count wraps round to 24.
  bad_index(std::string(good).replace(18, 8, Pack({(1LL << 62) + 2}, 8)),
            "truncated");
  Write("m.idx", MegatronIndex({2, 4}, 8, 2));
  ExpectRefusal(Path("m"), data, "truncated: its index counts 6");
  ASSERT_EQ(unlink(data.c_str()), 0);
  ExpectRefusal(Path("m"), data, "cannot be opened");
}

TEST_F(TokenSourceTest, ReadsAMegatronIndexOfManyChunks) {
  Write("m.idx", MegatronIndex(std::vector<int64_t>(40000, 2), 1, 1));
  Write("m.bin", std::string(80000, 'x'));
  EXPECT_EQ(ReadAll(Path("m")), Tokens(80000, 'x'));
}

TEST_F(TokenSourceTest, TakesShardsInByteOrderAndReadsAcrossThem) {
  Write("s_b.bin", LlmcBytes({4, 5}));
  Write("s_B.bin", LlmcBytes({1, 2, 3}));
  Write("s_c.npy", NpyBytes({6}));
  const auto source = ValueOrDie(TokenSource::Open(Path("s_*")));
  Tokens tokens(4);
  FERRY_ASSERT_OK(source->Read(2, absl::MakeSpan(tokens)));
  EXPECT_EQ(tokens, (Tokens{3, 4, 5, 6}));
  FERRY_EXPECT_ERROR(source->Read(3, absl::MakeSpan(tokens)), kOutOfRange,
                     "there are 6");
  EXPECT_EQ(ReadAll(Write("a [1] *.bin", LlmcBytes({7}))), Tokens{7});
  ExpectRefusal(Path("s_*"), Write("s_readme", "Hello\n"), "narrow the glob");
}

TEST_F(TokenSourceTest, RefusesWhatIsNotAFileOfTokens) {
  ExpectRefusal(Path("none"), Path("none"), "no such file");
  ExpectRefusal(Path("no*"), Path("no*"), "no file matches");
  ExpectRefusal(Path(""), Path(""), "folder; name the files in it");
  ASSERT_EQ(mkfifo(Path("pipe").c_str(), 0600), 0);
  ExpectRefusal(Path("pipe"), Path("pipe"), "pipe");
  ExpectRefusal(Write("tiny.bin", "abcd"), Path("tiny.bin"), "raw16");
  ExpectBad(RawBytes(Realistic(500), 2), "cannot be detected");
  ExpectBad("\x1f\x8b\x08\x08", "gzip");
  for (const TokenFormat format : {kAuto, kRaw16, kText}) {
    ExpectBad("version https://git-lfs.github.com/spec/v1\n", "git lfs pull",
              {format});
  }
  ExpectBad(std::string("\xff\xfeh\0", 4), "UTF-16");
  for (const TokenFormat format : {kAuto, kLlmc, kRaw16, kNpy, kText}) {
    ExpectBad("", "empty", {format});
  }
  ExpectBad(LlmcBytes({}), "no tokens");
  ExpectBad(NpyBytes({}), "no tokens");
}

TEST_F(TokenSourceTest, RefusesDamagedHeaders) {
  const std::string llmc = LlmcBytes({1, 2, 3});
  ExpectBad(llmc.substr(0, 1029), "truncated: its header counts 3 uint16");
  ExpectBad(llmc + "xx", "too long");
  ExpectBad(std::string(llmc).replace(4, 1, "\7"), "version is 7");
  ExpectBad(std::string(llmc).replace(8, 4, Pack({-1}, 4)), "truncated");
  ExpectBad(NpyBytes({1}, "<f4"), "'<f4', but tokens are integers");
  ExpectBad(NpyHeader("{'descr': '<u2', 'shape': (2, 3, 4)}"), "(2, 3, 4)");
  ExpectBad(NpyHeader("{'descr':'<u2','fortran_order':True,'shape':(2, 3)}"),
            "Fortran order");
  ExpectBad(NpyHeader("{'descr':'<u2','shape':(4294967296, 4294967296)}"),
            "damaged");
  ExpectBad(NpyHeader("{'descr': '<u2', 'shape': ()}"), "one dimension");
  ExpectBad(NpyHeader("{'descr': [('a', '<u2')]}"), "structured");
  ExpectBad(NpyHeader("{'descr': '<u2', 'shape': (-1,)}"), "damaged");
  ExpectBad(NpyHeader("{'descr': '<u2', 'shape': (9223372036854775808,)}"),
            "truncated");
  ExpectBad("\x93NUMPY" + Pack({2}, 2) + Pack({-1}, 4), "the limit is");
}

TEST_F(TokenSourceTest, CountsAPairOnceWhereverItsTwoFilesAreNamed) {
  for (const int32_t token : {1, 2}) {
    const std::string prefix = "m" + std::to_string(token);
    Write(prefix + ".bin", RawBytes({token}, 4));
    Write(prefix + ".idx", MegatronIndex({1}, 4, 4));
  }
  const auto read = [&](std::vector<std::string> names) {
    for (std::string& name : names) name = Path(name);
    const auto source = ValueOrDie(TokenSource::Open(names, {}));
    Tokens tokens(source->tokens());
    FERRY_EXPECT_OK(source->Read(0, absl::MakeSpan(tokens)));
    return tokens;
  };
  EXPECT_EQ(read({"m1.idx", "m1.bin"}), (Tokens{1}));
  EXPECT_EQ(read({"m1.bin", "./m1.idx"}), (Tokens{1}));
  EXPECT_EQ(read({"m1.bin", "m2.bin", "m1.idx", "m2.idx"}), (Tokens{1, 2}));
  EXPECT_EQ(read({"m2.idx", "m1.bin", "m1.idx", "m2.bin"}), (Tokens{2, 1}));
  EXPECT_EQ(read({"*.idx", "*.bin"}), (Tokens{1, 2}));
  // Repeating a name is a way to weight the data.
  EXPECT_EQ(read({"m1", "m2", "m1"}), (Tokens{1, 2, 1}));
  EXPECT_EQ(read({"m1.bin", "m1.idx", "m1.bin", "m1.idx"}), (Tokens{1, 1}));
}

TEST_F(TokenSourceTest, WarnsOfRaw64BitTokens) {
  Tokens padded = Realistic(40);
  padded.resize(1000);
  Tokens masked = Realistic(1000);
  masked[3] = -100;
  for (const Tokens& tokens : {Realistic(1000), padded, masked}) {
    Tokens words;
    for (const int32_t token : tokens) {
      words.insert(words.end(), {token, token < 0 ? -1 : 0});
    }
    ExpectDoubt(RawBytes(words, 4), {kRaw16}, "64-bit numbers");
  }
  ExpectDoubt(RawBytes(Realistic(1000), 8), {kRaw32}, "numpy.save");
}

TEST_F(TokenSourceTest, RefusesMislabelledFiles) {
  const Tokens tokens = Realistic(1000);
  ExpectBad(LlmcBytes(tokens), "header of llmc", {kRaw16});
  ExpectBad(NpyBytes(tokens), "header of npy", {kLlmc});
  ExpectBad(RawBytes(tokens, 2), "magic number", {kLlmc});
  ExpectBad(RawBytes(tokens, 2) + "x", "no multiple of 2", {kRaw16});
  ExpectBad(RawBytes(tokens, 2), "that the format is raw32", {kRaw32, 50257});
}

TEST_F(TokenSourceTest, BelievesANamedFormatAndWarnsIfItLooksWrong) {
  Tokens items(1000);
  for (size_t i = 0; i < items.size(); ++i) {
    items[i] = static_cast<int32_t>(i * 1'234'577 % 3'000'000);
  }
  EXPECT_EQ(ReadAsNamed(RawBytes(items, 4), {kRaw32, 3'000'000}), "");
  ExpectDoubt(RawBytes(items, 4), {kRaw32},
              "named is read as raw32, as named, but it holds numbers");
  ExpectDoubt(RawBytes(Realistic(1000), 4), {kRaw16}, "name the format raw32");
  ExpectDoubt(RawBytes(items, 4), {kRaw16}, "name the format raw32");
  ExpectDoubt(RawBytes(CountingTokens(1000), 2), {kRaw32},
              "name the format raw16");
  std::string text;
  for (int i = 0; i < 20; ++i) text += "In the beginning. ";
  ExpectDoubt(text, {kRaw16}, "name the format text");

  // Tiny vocabularies, constant runs and counters raise no doubt.
  Tokens bases = Realistic(1000);
  for (int32_t& base : bases) base %= 4;
  for (const Tokens& odd :
       {Realistic(1000), bases, Tokens(1000, 0), CountingTokens(1000)}) {
    EXPECT_EQ(ReadAsNamed(RawBytes(odd, 2), {kRaw16}), "");
    EXPECT_EQ(ReadAsNamed(RawBytes(odd, 4), {kRaw32}), "");
  }
}

TEST_F(TokenSourceTest, TokensMaySpellAMagicNumber) {
  const std::string rest = RawBytes(Realistic(1000), 2);
  for (const std::string& magic : std::vector<std::string>{
           "\x1f\x8b\x08\x01", "\x28\xb5\x2f\xfd", "PK\x03\x04", "\x93NUMPY",
           Pack({20240520, 1}, 4), MegatronIndex({1}, 8, 2).substr(0, 10)}) {
    ExpectDoubt(magic + rest, {kRaw16}, "it starts");
  }
  EXPECT_EQ(ReadAll(Write("text", "ARROW1 points up")).size(), 16);
}

TEST_F(TokenSourceTest, AnIndexThatDoesNotFitRefusesNoOtherFormat) {
  const Tokens tokens = {1, 2, 3, 4};
  for (const std::string& index :
       {MegatronIndex({7}, 4, 4), std::string("notes")}) {
    Write("a.idx", index);
    EXPECT_EQ(ReadAll(Write("a.bin", LlmcBytes(tokens))), tokens);
    EXPECT_EQ(ReadAll(Write("a.bin", RawBytes(tokens, 2)), kRaw16), tokens);
  }
}

TEST_F(TokenSourceTest, ReadsRowsOfTokensAndTheUnsignedTypesOfMegatronsForks) {
  const Tokens tokens = {1, 2, 3, 4, 5, 6};
  EXPECT_EQ(
      ReadAll(Write(
          "rows",
          NpyHeader("{'descr':'<u2','fortran_order':False,'shape':(2, 3)}") +
              RawBytes(tokens, 2))),
      tokens);
  for (const auto& [code, width] : {std::pair(9, 4), std::pair(10, 8)}) {
    Write("m.idx", MegatronIndex({2, 4}, code, width));
    EXPECT_EQ(ReadAll(Write("m.bin", RawBytes(tokens, width))), tokens);
  }
}

TEST_F(TokenSourceTest, NamesATokenBeyondTheVocabulary) {
  Tokens tokens(40000, 99);
  tokens[39000] = 100;
  ExpectBad(LlmcBytes(tokens),
            "token 39000 is 100, outside the vocabulary of 100",
            {.vocab_size = 100});
  ExpectBad(NpyBytes({3, -1}, "<i2"), "token 1 is -1", {.vocab_size = 70000});
  ExpectBad(NpyBytes({-100}, "|i1"), "token 0 is -100");
  ExpectBad(NpyBytes({-1}, "<u4"), "token 0 is 4294967295");
  ExpectBad(NpyHeader("{'descr':'<i8','shape':(1,)}") + Pack({1LL << 32}, 8),
            "token 0 is 4294967296");
}

TEST_F(TokenSourceTest, ReadsPastFourGibibytes) {
  constexpr int64_t kTokens = (int64_t{1} << 32) + 10;
  const std::string path = Write("huge", "");
  const int file = open(path.c_str(), O_WRONLY);
  ASSERT_EQ(pwrite(file, Pack({7, 8}, 2).data(), 4, 2 * kTokens - 4), 4);
  close(file);
  const auto source = ValueOrDie(TokenSource::Open(path, {kRaw16}));
  EXPECT_EQ(source->tokens(), kTokens);
  Tokens tokens(3);
  FERRY_ASSERT_OK(source->Read(kTokens - 3, absl::MakeSpan(tokens)));
  EXPECT_EQ(tokens, (Tokens{0, 7, 8}));
}

TEST_F(TokenSourceTest, NoticesAFileThatChangesUnderIt) {
  const auto source = Source({CountingTokens(5000)});
  const TokenShard& shard = source->shards()[0];
  auto reader = ValueOrDie(internal::ShardReader::Open(shard, 0));
  Tokens tokens(100);
  Write("shard0.bin", LlmcBytes(CountingTokens(5000, 1), true));
  FERRY_EXPECT_ERROR(source->Read(0, absl::MakeSpan(tokens)), kDataLoss,
                     "other tokens");
  ASSERT_EQ(truncate(shard.path.c_str(), 2000), 0);
  FERRY_EXPECT_ERROR(source->Read(0, absl::MakeSpan(tokens)), kDataLoss,
                     "has changed");
  FERRY_EXPECT_ERROR(reader.Read(4000, absl::MakeSpan(tokens)), kDataLoss,
                     "shard0.bin: it has shrunk");
}

TEST_F(TokenSourceTest, FingerprintsTokensRatherThanFiles) {
  const Tokens a = Realistic(9000);
  const Tokens b = CountingTokens(9000);
  const auto as_npy = ValueOrDie(TokenSource::Open(Write("x", NpyBytes(a))));
  EXPECT_EQ(Source({a})->fingerprint(), as_npy->fingerprint());
  EXPECT_NE(Source({a, b})->fingerprint(), Source({b, a})->fingerprint());
}

TEST(TokenHeaderTest, NoPrefixOfAFileWithAHeaderIsAccepted) {
  const auto check = [](const std::string& bytes, TokenFormat format) {
    for (size_t size = 0; size <= bytes.size(); ++size) {
      const std::string prefix = bytes.substr(0, size);
      EXPECT_EQ(internal::ParseTokenHeader(
                    *internal::ByteSource::FromMemory(prefix), format)
                    .ok(),
                size == bytes.size());
    }
  };
  check(LlmcBytes({1, 2}), kLlmc);
  check(NpyBytes({1, 2}), kNpy);
  check(MegatronIndex({1, 2}, 8, 2), kMegatron);
}

TEST(TokenFormatTest, ParsesNames) {
  EXPECT_EQ(ValueOrDie(ParseTokenFormat("Raw16")), kRaw16);
  EXPECT_EQ(ValueOrDie(ParseTokenFormat("")), kAuto);
  FERRY_EXPECT_ERROR(ParseTokenFormat("raw"), kInvalidArgument, "raw16, raw32");
}

}  // namespace
}  // namespace ferry::testing
