#include "ferry/memory/residency/safetensors.h"

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/residency/safetensors_header.h"
#include "ferry/tests/support/sim_test.h"
#include "ferry/tests/support/tensors.h"
#include "gtest/gtest.h"

namespace ferry::testing {
namespace {

using internal::SafetensorsHeader;

std::string FileOf(const std::string& json, const std::string& data = "") {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + json + data;
}

std::string Entry(const std::string& name, const std::string& dtype,
                  const std::string& shape, uint64_t begin, uint64_t end) {
  return '"' + name + R"(":{"dtype":")" + dtype + R"(","shape":[)" + shape +
         R"(],"data_offsets":[)" + std::to_string(begin) + "," +
         std::to_string(end) + "]}";
}

absl::StatusOr<SafetensorsHeader> Parse(const std::string& file) {
  return SafetensorsHeader::Parse(file, file.size());
}

std::string Sample() {
  return FileOf("{" + Entry("b", "BF16", "2,1", 1, 5) + "," +
                    R"("__metadata__":{"format":"pt"},)" +
                    Entry("empty", "F32", "0,3", 1, 1) + "," +
                    Entry("packed", "F4", "2,2", 5, 7) + "," +
                    Entry("scalar", "U8", "", 0, 1) + "}   ",
                "1234567");
}

std::string TextOf(const Tensor& tensor) {
  return std::string(tensor.data<char>(), tensor.nbytes());
}

std::string OneByte(const std::string& name, char value) {
  return FileOf("{" + Entry(name, "U8", "", 0, 1) + "}", {value});
}

std::string Contents(const Checkpoint& checkpoint) {
  std::string text;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    text += name + "=" + TextOf(tensor) + " ";
  }
  return text;
}

TEST(SafetensorsHeaderTest, PackedTypesKeepTheirRows) {
  const auto layout = [](const char* dtype, const char* shape, size_t size) {
    return ValueOrDie(
               Parse(FileOf("{" + Entry("a", dtype, shape, 0, size) + "}",
                            std::string(size, 'x'))))
        .entries[0]
        .layout.ToString();
  };
  EXPECT_EQ(layout("F4", "2,3,8", 24), "bytes[2, 3, 4]");
  EXPECT_EQ(layout("F4", "0,8", 0), "bytes[0, 4]");
  EXPECT_EQ(layout("F6_E2M3", "5,8", 30), "bytes[5, 6]");
  EXPECT_EQ(layout("F4", "2,3", 3), "bytes[3]");
}

TEST(SafetensorsHeaderTest, AcceptsWhatTheFormatAllows) {
  FERRY_EXPECT_OK(Parse(FileOf("{}")));
  FERRY_EXPECT_OK(Parse(FileOf(R"({"__metadata__":null})")));
  FERRY_EXPECT_OK(Parse(FileOf(
      R"({"a":{"x":{"shape":[-1]},"dtype":"I8","y":[[1],"z"],"shape":[1],)"
      R"("data_offsets":[0,1]}})",
      "1")));
  const std::string start =
      FileOf("{" + Entry("a", "U8", "5368709120", 0, 5 * kGiB) + "}");
  EXPECT_EQ(ValueOrDie(SafetensorsHeader::Parse(start, start.size() + 5 * kGiB))
                .entries[0]
                .layout.nbytes(),
            5 * kGiB);
}

TEST(SafetensorsHeaderTest, NamesEachKindOfDamage) {
  const std::string a = Entry("a", "U8", "2", 0, 2);
  const auto one = [](const std::string& entry, const std::string& data = "") {
    return FileOf("{" + entry + "}", data);
  };
  std::string ones = "1";
  for (int i = 0; i < 64; ++i) ones += ",1";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"abc", "shorter than"},
      {"version https://git-lfs", "git lfs pull"},
      {"PK\x03\x04 and more", "zip"},
      {one(a).substr(0, 20), "header claims"},
      {FileOf(""), "not valid JSON"},
      {FileOf("{} x"), "not valid JSON"},
      {FileOf(std::string("{}\0x", 4)), "zero byte"},
      {FileOf(std::string(100000, '[')), "not a JSON object"},
      {one(R"("a":3)"), "tensor \"a\" is not a JSON object"},
      {one(R"("__metadata__":{"k":1})"), "\"k\" of __metadata__"},
      {one(a + "," + a, "12"), "\"a\" appears twice"},
      {one(R"("a":{"shape":[],"shape":[]})"), "appears twice"},
      {one(R"("a":{"dtype":"U8"})"), "lacks"},
      {one(Entry("a", "F17", "", 0, 0)), "unknown dtype \"F17\""},
      {one(Entry("a", "U8", "-1", 0, 0)), "whole numbers"},
      {one(Entry("a", "U8", "1.5", 0, 0)), "whole numbers"},
      {one(Entry("a", "U8", "[1]", 0, 1), "1"), "whole numbers"},
      {one(Entry("a", "U8", ones, 0, 1), "1"), "more than 64"},
      {one(Entry("a", "U8", "18446744073709551615", 0, 0)), "extent"},
      {one(Entry("a", "U8", "4294967296,4294967296", 0, 0)), "tensor \"a\""},
      {one(Entry("a", "F4", "3", 0, 2), "12"), "end on a byte"},
      {one(Entry("a", "F32", "2", 0, 2), "12"), "takes 8 bytes"},
      {one(a, "1"), "cut short"},
      {one(a, "123"), "1 bytes follow"},
      {one(a + "," + Entry("b", "U8", "2", 1, 3), "123"), "overlaps"},
      {one(a + "," + Entry("b", "U8", "1", 3, 4), "1234"), "hole"}};
  for (const auto& [file, text] : cases) {
    FERRY_EXPECT_ERROR(Parse(file), kDataLoss, text);
  }
  const uint64_t too_long = SafetensorsHeader::kMaxJsonBytes + 1;
  FERRY_EXPECT_ERROR(SafetensorsHeader::Size(
                         {reinterpret_cast<const char*>(&too_long), 8}, kGiB),
                     kDataLoss, "allows 100000000");
}

TEST(SafetensorsHeaderTest, NoChangedByteLeadsOutsideTheFile) {
  for (uint32_t seed = 0; seed < 3000; ++seed) {
    std::mt19937 random(seed);
    std::string file = Sample();
    const char donor = file[random() % file.size()];
    file[random() % file.size()] = donor;
    const absl::StatusOr<SafetensorsHeader> header = Parse(file);
    if (!header.ok()) {
      ASSERT_EQ(header.status().code(), absl::StatusCode::kDataLoss) << seed;
      continue;
    }
    for (const SafetensorsHeader::Entry& entry : header->entries) {
      ASSERT_LE(entry.file_offset + entry.layout.nbytes(), file.size()) << seed;
    }
  }
}

class SafetensorsTest : public SimTest {
 protected:
  SafetensorsTest() { EXPECT_EQ(mkdtemp(folder_.data()), folder_.data()); }

  std::string Write(const std::string& name, const std::string& text) {
    std::string path = folder_ + "/" + name;
    std::ofstream(path, std::ios::binary) << text;
    return path;
  }
  absl::StatusOr<Checkpoint> Load(const std::string& path) {
    return LoadSafetensors(engine_->pinned_pool(), path);
  }

  std::shared_ptr<TransferEngine> engine_ = MakeEngine(device());
  std::string folder_ = ::testing::TempDir() + "/checkpointXXXXXX";
};

TEST_F(SafetensorsTest, LoadsIntoAlignedPinnedMemory) {
  Write("model.safetensors", Sample());
  FERRY_ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint, Load(folder_));
  std::string seen;
  for (const auto& [name, tensor] : checkpoint.tensors) {
    seen +=
        name + " " + tensor.layout().ToString() + " " + TextOf(tensor) + ";";
    EXPECT_EQ(tensor.space(), MemorySpace::kPinned);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(tensor.data()) % 256, 0);
  }
  EXPECT_EQ(seen,
            "scalar uint8[] 1;empty float32[0, 3] ;b bfloat16[2, 1] 2345;"
            "packed bytes[2, 1] 67;");
  EXPECT_EQ(checkpoint.dtypes[3], "F4");
  EXPECT_EQ(checkpoint.metadata.at("format"), "pt");
}

TEST_F(SafetensorsTest, ReadsALargeTensorInPieces) {
  const std::vector<uint8_t> bytes = SeededBytes(17 * kMiB + 3, 1);
  const std::string path = Write(
      "large", FileOf("{" +
                          Entry("a", "U8", std::to_string(bytes.size()), 0,
                                bytes.size()) +
                          "}",
                      std::string(reinterpret_cast<const char*>(bytes.data()),
                                  bytes.size())));
  const Tensor tensor = ValueOrDie(Load(path)).tensors[0].tensor;
  EXPECT_EQ(std::memcmp(tensor.data(), bytes.data(), bytes.size()), 0);
}

TEST_F(SafetensorsTest, RefusesAPipeWithoutWaitingForAWriter) {
  const std::string path = folder_ + "/pipe";
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  FERRY_EXPECT_ERROR(Load(path), kInvalidArgument, "pipe: it is a pipe");
}

TEST_F(SafetensorsTest, FollowsAnIndex) {
  Write("1.safetensors", Sample());
  FERRY_EXPECT_ERROR(Load(folder_ + "/missing"), kNotFound, "missing");
  Write("2.safetensors", FileOf("{" + Entry("c", "I8", "1", 0, 1) + "}", "8"));
  FERRY_EXPECT_ERROR(Load(folder_), kInvalidArgument, "name the one to load");
  const auto index = [&](const std::string& file_of_c) {
    Write("model.safetensors.index.json",
          "\xEF\xBB\xBF{\r\n\"weight_map\":{\"b\":\"1.safetensors\",\"c\":\"" +
              file_of_c + "\"}}");
    return Load(folder_);
  };
  FERRY_EXPECT_ERROR(index("../2.safetensors"), kDataLoss, "own folder");
  FERRY_EXPECT_ERROR(index("3.safetensors"), kNotFound, "3.safetensors");
  FERRY_EXPECT_ERROR(Load(Write("config.json", "{}")), kDataLoss, "weight_map");
  EXPECT_EQ(engine_->pinned_pool().stats().reserved_bytes, 0);
  FERRY_ASSERT_OK_AND_ASSIGN(const Checkpoint checkpoint,
                             index("2.safetensors"));
  EXPECT_EQ(Contents(checkpoint), "scalar=1 empty= b=2345 packed=67 c=8 ");
}

TEST_F(SafetensorsTest, AnIndexOnlySaysWhichFilesToRead) {
  Write("1.safetensors", FileOf("{" + Entry("a", "U8", "", 0, 1) + "," +
                                    Entry("b", "U8", "", 1, 2) + "}",
                                "12"));
  Write("2.safetensors", OneByte("a", '3'));
  Write("unlisted.safetensors", OneByte("c", '4'));
  const std::string index =
      Write("model.safetensors.index.json",
            R"({"weight_map":{"a":"1.safetensors","absent":"2.safetensors"}})");
  EXPECT_EQ(Contents(ValueOrDie(Load(folder_))), "b=2 a=3 ");
  EXPECT_EQ(Contents(ValueOrDie(Load(index))), "b=2 a=3 ");
}

TEST_F(SafetensorsTest, ChoosesFromAFolderInTheOrderOfTransformers) {
  const auto loaded = [&] { return Contents(ValueOrDie(Load(folder_ + "/"))); };
  const std::string shard =
      Write("model-00001-of-00002.safetensors", OneByte("w", '1'));
  FERRY_EXPECT_ERROR(Load(folder_), kNotFound, "only the shard");
  EXPECT_EQ(Contents(ValueOrDie(Load(shard))), "w=1 ");

  Write("other.safetensors", OneByte("w", '2'));
  Write("other.safetensors.index.json",
        R"({"weight_map":{"w":"other.safetensors"}})");
  EXPECT_EQ(loaded(), "w=2 ");
  Write("pytorch_model.bin", "PK");
  FERRY_EXPECT_ERROR(Load(folder_), kInvalidArgument, "as pytorch_model.bin");
  Write("model.safetensors.index.json",
        R"({"weight_map":{"w":"model-00001-of-00002.safetensors"}})");
  EXPECT_EQ(loaded(), "w=1 ");
  Write("model.safetensors", OneByte("w", '3'));
  for (const char* config :
       {"", R"({"limit": Infinity})", R"({"transformers_weights": null})"}) {
    Write("config.json", config);
    EXPECT_EQ(loaded(), "w=3 ") << config;
  }
  Write("config.json", R"({"transformers_weights": "other.safetensors"})");
  EXPECT_EQ(loaded(), "w=2 ");
  for (const char* config : {R"({"transformers_weights": "../a.safetensors"})",
                             R"({"transformers_weights": )"}) {
    Write("config.json", config);
    FERRY_EXPECT_ERROR(Load(folder_), kInvalidArgument, "config.json: its");
  }
}

}  // namespace
}  // namespace ferry::testing
