#include "ferry/runtime/config.h"

#include <chrono>
#include <cstddef>
#include <map>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/config.pb.h"
#include "ferry/runtime/proto/stats.pb.h"
#include "ferry/tests/runtime/schema_paths.h"
#include "ferry/tests/runtime/scratch.h"
#include "ferry/tests/support/status_matchers.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/json_util.h"
#include "gtest/gtest.h"

namespace ferry {
namespace {

using testing::Contents;
using testing::ValueOrDie;

constexpr char kClean[] = R"(loader { slots: 3 }
readback { lag: 0 }
saved_tensors {
  device_budget: "8GiB"
  compression: LOSSLESS
  rules { tag: "é😀/*" placement: KEEP }
}
)";

// Sets every field.
constexpr char kFull[] = R"pb(
  pinned_pool { limit: "3GiB" reserve: "1000" }
  loader {
    slots: 3
    prefetch: 0
    fields { name: "a\"\\" dtype: "bf16" max_elements: 7 }
    fields { name: "b" max_elements: 9 }
  }
  readback { lag: 5 timeout: "1.5s" }
  saved_tensors {
    device_budget: "5GB"
    min_size: "4k"
    compression: LOSSLESS
    rules { tag: "x" placement: EXCLUDE }
    verify_recompute: true
  }
  buffers {
    buffer { name: "big" dtype: "int8" numel: 5000000000 alignment: 16 }
    buffer { name: "r" numel: 8 space: PINNED track_usage: true ring_size: 3 }
  }
  residency { device_budget: "1TiB" }
  trace { path: "t" buffer_size: "1MiB" nvtx: true profile_path: "p" }
  transfer { piece_size: "4KiB" express_limit: "0" }
)pb";

// The config in effect, or the error.
std::string InEffect(const std::string& text) {
  const absl::StatusOr<RuntimeOptions> options = ParseConfig(text, "run.cfg");
  return options.ok() ? internal::MessageToText(ConfigFromOptions(*options))
                      : std::string(options.status().message());
}

template <typename Char>
std::string Wide(const std::basic_string<Char>& text, bool big_endian) {
  std::string bytes;
  for (const Char unit : text) {
    for (size_t i = 0; i < sizeof(Char); ++i) {
      bytes += static_cast<char>(unit >>
                                 8 * (big_endian ? sizeof(Char) - 1 - i : i));
    }
  }
  return bytes;
}

std::string Repeat(const std::string& text, size_t count) {
  std::string repeated;
  for (size_t i = 0; i < count; ++i) repeated += text;
  return repeated;
}

TEST(ConfigTest, ReadsTheCleanFile) {
  FERRY_ASSERT_OK_AND_ASSIGN(const RuntimeOptions options, ParseConfig(kClean));
  EXPECT_EQ(options.staging.slots, 3);
  EXPECT_EQ(options.readback.lag, 0);
  EXPECT_EQ(options.saved_tensors.device_budget, 8 * kGiB);
  EXPECT_EQ(options.saved_tensors.compression, Compression::kLossless);
  ASSERT_EQ(options.saved_tensors.rules.size(), 1);
  EXPECT_EQ(options.saved_tensors.rules[0].tag, "é😀/*");
  EXPECT_EQ(options.saved_tensors.rules[0].placement, Placement::kKeep);
}

TEST(ConfigTest, AnEmptyConfigGivesTheComponentsDefaults) {
  const std::string defaults = internal::MessageToText(ConfigFromOptions({}));
  for (const char* text : {"", " \n", "{}", "# nothing", "\xEF\xBB\xBF",
                           "\xFF\xFE", "loader {}", "{\"loader\": null}"}) {
    EXPECT_EQ(InEffect(text), defaults) << text;
  }
}

TEST(ConfigTest, FilesAsPeopleSaveThemGiveTheCleanResult) {
  const auto changed = [](absl::string_view from, absl::string_view to) {
    return absl::StrReplaceAll(kClean, {{from, to}});
  };
#define FERRY_WIDE_CONFIG                                      \
  "loader{slots:3}readback{lag:0}\r\nsaved_tensors{"           \
  "device_budget:'8g' compression:LOSSLESS rules{tag:'é😀/*' " \
  "placement:KEEP}}"
  const std::vector<std::string> variants = {
      std::string("\xEF\xBB\xBF") + kClean,
      kClean + std::string("\x1A"),
      Wide<char16_t>(u"\uFEFF" FERRY_WIDE_CONFIG, false),
      Wide<char16_t>(u"\uFEFF" FERRY_WIDE_CONFIG, true),
      Wide<char16_t>(u"" FERRY_WIDE_CONFIG, false),
      Wide<char32_t>(U"\uFEFF" FERRY_WIDE_CONFIG, false),
      changed("\n", "\r\n"),
      changed("\n", " # note\r"),
      changed("\n", " # caf\xE9 \"{\n"),
      changed("\n", "// note\n"),
      changed("{ ", "{ /* a\nb */ "),
      changed(" ", "\t"),
      changed(" ", "\xC2\xA0"),
      changed("\"", "'"),
      changed(" {", ": {"),
      changed("}\n", "};\n"),
      changed("8GiB", "8g"),
      changed("8GiB", " 8 gib "),
      changed("8GiB", "8192MiB"),
      changed("8GiB", "8\" \"GiB"),
      changed("LOSSLESS", "lossless"),
      changed("LOSSLESS", "\"LOSSLESS\""),
      changed("LOSSLESS", "1"),
      changed("slots: 3", "slots: 0x3"),
      changed("device_budget", "deviceBudget"),
      R"({"loader": {"slots": 3}, "readback": {"lag": 0}, "saved_tensors": {
          "device_budget": "8GiB", "compression": "LOSSLESS",
          "rules": [{"tag": "\u00e9\ud83d\ude00\/*", "placement": "KEEP"}]}})",
      R"(// As an editor's settings are written.
         {"loader": {"slots": 3.0,}, "readback": {"lag": "0"}, "savedTensors": {
          "deviceBudget": 8589934592, "compression": 1, "minSize": null,
          "rules": [{"tag": "é😀/*", "placement": "keep"},]}})",
      R"({'loader': {'slots': 3}, 'readback': {'lag': 0}, 'trace': None,
          'saved_tensors': {'device_budget': 8589934592.0, 'compression':
          'LOSSLESS', 'verify_recompute': False,
          'rules': [{'tag': 'é😀/*', 'placement': 'KEEP'}]}})",
  };
  for (const std::string& variant : variants) {
    EXPECT_EQ(InEffect(variant), InEffect(kClean)) << variant;
  }
}

TEST(ConfigTest, CommentsAndStringsDoNotSeeInsideEachOther) {
  const std::string expected =
      InEffect(R"(saved_tensors { rules { tag: "#//*\\/" placement: KEEP } })");
  FERRY_EXPECT_CONTAINS(expected, R"(tag: "#//*\\/")");
  for (const char* comment :
       {"# it's attn/*\n", "// \"#\\\n", "/* a/* # ' *\\/ \n */", "/**/"}) {
    for (const char* form :
         {R"($saved_tensors$ {rules{tag:$'#/\/*\\/' placement:KEEP$}}$)",
          R"(${$"savedTensors":{"rules":[${"tag"$:"#\/\/*\\\/"$,
             "placement":1$,$},$]}}$)"}) {
      const std::string text = absl::StrReplaceAll(form, {{"$", comment}});
      EXPECT_EQ(InEffect(text), expected) << text;
    }
  }
}

TEST(ConfigTest, RefusesWhatNeitherFormatHas) {
  for (const char* text :
       {R"({"loader": {"fields": [null]}})", "loader: null",
        "loader { fields: [[]] }", "loader: [{}]", "loader { slots: 2 >",
        "loader { slots: nan }", "loader { slots: '2 prefetch: 1' }",
        R"({"trace": {"path": 1.5}})", R"({"trace": {"path": "\ud800"}})"}) {
    FERRY_EXPECT_ERROR(ParseConfig(text), kInvalidArgument, "config:1: ");
  }
  const std::string wide = Wide<char32_t>(U"\uFEFF\r\rloader: 2", true);
  FERRY_EXPECT_ERROR(ParseConfig(wide), kInvalidArgument, "config:3: loader");
  FERRY_EXPECT_ERROR(ParseConfig(wide + "x"), kInvalidArgument, "as UTF-32BE");
}

TEST(ConfigTest, ReadsUnits) {
  for (const auto& [text, bytes] :
       std::map<std::string, size_t>{{"8 GB", 8'000'000'000},
                                     {"1.5GiB", 3 * kGiB / 2},
                                     {"512 mb", 512'000'000},
                                     {"0", 0},
                                     {"Unlimited", kUnlimited}}) {
    EXPECT_EQ(
        ValueOrDie(ParseConfig("residency { device_budget: '" + text + "' }"))
            .residency.device_budget,
        bytes);
  }
  EXPECT_EQ(
      ValueOrDie(ParseConfig("readback { timeout: '2 min' }")).readback.timeout,
      std::chrono::seconds(120));
}

TEST(ConfigTest, AgreesWithProtobufInEveryForm) {
  RuntimeConfig config;
  ASSERT_TRUE(google::protobuf::TextFormat::ParseFromString(kFull, &config));
  const std::string expected = internal::MessageToText(
      ConfigFromOptions(ValueOrDie(OptionsFromConfig(config))));
  FERRY_EXPECT_CONTAINS(expected, "numel: 5000000000");
  EXPECT_EQ(InEffect(kFull), expected);
  EXPECT_EQ(InEffect(expected), expected);
  EXPECT_EQ(InEffect(config.SerializeAsString()), expected);
  for (const bool snake_case : {false, true}) {
    google::protobuf::util::JsonPrintOptions options;
    options.preserve_proto_field_names = snake_case;
    std::string json;
    FERRY_ASSERT_OK(
        google::protobuf::util::MessageToJsonString(config, &json, options));
    EXPECT_EQ(InEffect(json), expected);
  }
}

// Short ones have no control character, and so look like text.
TEST(ConfigTest, ReadsBinaryOfEveryLength) {
  for (size_t spaces = 0; spaces < 60; ++spaces) {
    RuntimeConfig config;
    config.mutable_pinned_pool()->set_limit(std::string(spaces, ' ') + "1g");
    FERRY_ASSERT_OK_AND_ASSIGN(const RuntimeOptions options,
                               ParseConfig(config.SerializeAsString()));
    EXPECT_EQ(options.engine.pinned_pool.limit, kGiB) << spaces;
  }
  for (int lag = 0; lag < 130; ++lag) {
    RuntimeConfig config;
    config.mutable_readback()->set_lag(lag);
    EXPECT_EQ(ValueOrDie(ParseConfig(config.SerializeAsString())).readback.lag,
              lag);
  }
}

TEST(ConfigTest, MistakesGetTheirLineFieldAndRemedy) {
  const auto saved = [](const std::string& line) {
    return "# Budget\r\nsaved_tensors {\r\n  " + line + "\r\n}";
  };
  const std::vector<std::pair<std::string, std::string>> cases = {
      {saved("device_budget: \"1,5GB\""),
       ":3: saved_tensors.device_budget: \"1,5GB\" is not a size: a comma"},
      {saved("device_budget: 8GiB"),
       ":3: saved_tensors.device_budget: the value needs quotes; write "
       "\"8GiB\""},
      {saved("device_budget: 8 GB min_size: '1'"), "write \"8 GB\""},
      {saved("device_budget: 1,5GB"), "write \"1,5GB\""},
      {saved("device_budget: 0"), "write \"0\""},
      {saved("device_budget: '8 gigs'"), "the units are"},
      {saved("device_budget: ''"), ":3: saved_tensors.device_budget"},
      {saved("device_budget: “8GiB”"), ":3: found a curly quote"},
      {saved("device_budget = '1'"), ":3: expected \":\" or \"{\" after"},
      {saved("device_budget: \"8GiB"), ":3: a quote is not closed"},
      {saved("device_budget: ['1']"), "takes one value"},
      {saved("device_budget:"), ":4: expected a value for \"device_budget\""},
      {saved("device_bugdet: '1'"),
       ":3: unknown field \"device_bugdet\" in saved_tensors; did you mean "
       "\"device_budget\"?"},
      {saved("budget: '1'"), "did you mean \"device_budget\"?"},
      {saved("lag: 1"), "did you mean readback.lag?"},
      {saved("colour: 1"), "use one of device_budget, min_size"},
      {saved("compression: LOSLESS"),
       ":3: saved_tensors.compression: \"LOSLESS\" is not a known value; did "
       "you mean \"LOSSLESS\"?"},
      {saved("compression: true"), "use one of OFF, LOSSLESS"},
      {saved("verify_recompute: maybe"), "write true or false"},
      {saved("min_size: '1'\n minSize: '2'"),
       ":4: saved_tensors.min_size: already given on line 3"},
      {saved("rules { tag: 'a' }"),
       ":3: saved_tensors.rules[0]: it has no placement"},
      {saved("rules { tag: 'caf\xE9' placement: KEEP }"),
       "save the file as UTF-8"},
      {saved(
           "rules: [{tag: 'a' placement: KEEP},\n{tag: 'a' placement: AUTO}]"),
       ":4: saved_tensors.rules[1].tag: an earlier rule"},
      {"{\n\"savedTensors\": {\n\"deviceBudget\": \"1,5GB\"}}",
       ":3: saved_tensors.device_budget: \"1,5GB\""},
      {"{\n\"saved_tensors\": {\"device_budget\": 8GiB}}",
       ":2: saved_tensors.device_budget: the value needs quotes"},
      {"{\"pinned_pool\": {\"limit\": -1}}", "negative"},
      {"{\"pinned_pool\": {\"limit\": \"1g\"\n\"reserve\": \"1\"}}",
       ":1: a comma is missing after \"limit\""},
      {"{\n\"savedTensor\": {}}",
       ":2: unknown field \"savedTensor\"; did you mean \"saved_tensors\"?"},
      {"```json\n{}\n```", ":1: found a Markdown fence"},
      {"loader { slots: 2 }\n\x1B[32mreadback { lag: 1 }",
       ":2: found the control character 0x1B"},
      {R"(loader { fields { name: "a\0" max_elements: 1 } })",
       "name: \"a\\x00\" has a control character"},
      {"{} {}", "expected the end of the file"},
      {"[]", "text proto and JSON"},
      {"loader.slots: 2", "inside its section's braces: loader { ... }"},
      {"loader:\n  slots: 2",
       ":1: \"loader\" has no value; if it is a section"},
      {"loader: 2", "this is a section"},
      {"\nloader {\n slots: 2", ":2: \"loader\" is never closed"},
      {"/* loader {}", "comment is never closed"},
      {"loader {\n slots: 0 }",
       ":2: loader.slots: 0 is out of range; write a number from 1 to 4096"},
      {"loader { slots: 2.5 }", "not a whole number"},
      {"loader { slots: 010 }", "no leading zero"},
      {"loader { slots: 99999999999 }", "not a whole number"},
      {"loader { fields { name: 'a' } }",
       "loader.fields[0]: it has no max_elements"},
      {"loader { fields { name: 'a' max_elements: 1\n dtype: 'flaot32' } }",
       ":2: loader.fields[0].dtype: \"flaot32\" is not a dtype; did you mean "
       "\"float32\"?"},
      {"loader { fields { name: 'a'\n max_elements: 18446744073709551615 } }",
       ":2: loader.fields[0].max_elements"},
      {"loader { slots: 4096 fields { name: 'a' max_elements: 1e14 } }",
       "lower max_elements"},
      {"buffers { buffer { name: 'a' numel: 1 }\n buffer { name: 'a' numel: 1 "
       "} }",
       ":2: buffers.buffer[1].name: \"a\" is taken"},
      {"buffers { buffer { name: 'a' numel: 1\n alignment: 3 } }",
       ":2: buffers.buffer[0].alignment"},
      {"readback { lag: -1 }", "readback.lag: -1 is out of range"},
      {"readback { timeout: '30' }", "write one like \"30s\""},
      {"pinned_pool { reserve: 'unlimited' }", "out of range"},
      {"pinned_pool { reserve: '2g'\n limit: '1g' }",
       ":2: pinned_pool.limit: 1.00 GiB is less than pinned_pool.reserve"},
      {"pinned_pool { limit: '1k' } loader { slots: 2 fields { name: 'a' "
       "max_elements: 1024 } }",
       "raise it to at least \"8KiB\""},
      {"trace { buffer_size: '1m' }", "without trace.path"},
      {"trace { path: 'a' profile_path: 'a' }", "name another file"},
      {"trace { path: /tmp/t.json }", "write \"/tmp/t.json\""},
      {R"(trace { path: "runs\trace" })", "write / between folders"},
      {R"(trace { path: "runs\ok" })", "write a backslash as"},
      {"trace { path: '~/t' }", "~ is not expanded"},
      {"transfer { piece_size: '1k' }", "from 4KiB"},
      {std::string("\x7F"
                   "ELF\2\1\1\0",
                   8),
       "neither text nor a whole binary"},
      {"\x12\x02\x78\x01", "loader.#15: ferry.RuntimeConfig has no such field"},
      {"\x22\x02\x18\x07", "saved_tensors.compression: 7 is out of range"},
  };
  for (const auto& [text, message] : cases) {
    SCOPED_TRACE(text);
    FERRY_EXPECT_ERROR(ParseConfig(text, "run.cfg"), kInvalidArgument, message);
    EXPECT_TRUE(absl::StartsWith(InEffect(text), "run.cfg:"));
  }
}

TEST(ConfigTest, BytesThatAreNotUtf8GetOnlyFerrysMessage) {
  RuntimeConfig config;
  SavedTensorsConfig::Rule& rule = *config.mutable_saved_tensors()->add_rules();
  rule.set_tag("cafe");
  rule.set_placement(SavedTensorsConfig::Rule::KEEP);
  const std::string latin1 =
      absl::StrReplaceAll(config.SerializeAsString(), {{"cafe", "caf\xE9"}});
  RuntimeOptions options;
  options.saved_tensors.rules = {{"caf\xE9", Placement::kKeep}};

  ::testing::internal::CaptureStderr();
  const std::string whole = InEffect(latin1);
  const std::string cut_short = InEffect(latin1 + "\x0A\x05");
  // It passes for text, and is then tried as binary.
  const std::string text = InEffect(
      "\x3A\x0B\x0A\x09"
      "caf\xE9.json");
  const std::string written =
      InEffect(ConfigFromOptions(options).SerializeAsString());
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "");

  FERRY_EXPECT_CONTAINS(
      whole, "run.cfg: saved_tensors.rules.tag: the value is not valid UTF-8");
  FERRY_EXPECT_CONTAINS(cut_short, "neither text nor a whole binary");
  FERRY_EXPECT_CONTAINS(text, "run.cfg:1: ");
  FERRY_EXPECT_CONTAINS(written, "tag: \"caf\uFFFD\"");
}

TEST(ConfigTest, RefusesInputPastTheLimits) {
  FERRY_EXPECT_OK(ParseConfig(std::string(kMaxConfigBytes, ' ')));
  const std::string large(kMaxConfigBytes + 1, ' ');
  FERRY_EXPECT_ERROR(ParseConfig(large), kInvalidArgument,
                     "larger than 1.00 MiB");
  FERRY_EXPECT_ERROR(LoadConfig(testing::WriteScratch("large", large)),
                     kInvalidArgument, "large is larger than 1.00 MiB");
  FERRY_EXPECT_ERROR(ParseConfig(Repeat("a{", 100000)), kInvalidArgument,
                     "nested");
  FERRY_EXPECT_ERROR(ParseConfig("a:" + Repeat("[", 100000)), kInvalidArgument,
                     "nested");
  FERRY_EXPECT_ERROR(ParseConfig("loader {" + Repeat("fields {}", 1025) + "}"),
                     kInvalidArgument, "at most 1024");
  EXPECT_LT(InEffect(std::string(100000, 'x') + ": 1").size(), 300);
}

TEST(ConfigTest, FileErrorsNameTheFile) {
  const std::string path =
      testing::WriteScratch("a.json", "\nloader { slot: 1 }");
  FERRY_EXPECT_ERROR(LoadConfig(path), kInvalidArgument, path + ":2: ");
  FERRY_EXPECT_ERROR(LoadConfig(path + "x"), kNotFound, path + "x");
  FERRY_EXPECT_ERROR(LoadConfig(testing::ScratchPath("")), kFailedPrecondition,
                     "Is a directory");
}

// Whatever is accepted must mean the same to protobuf's own parser.
TEST(ConfigTest, DamagedFilesAreRefusedOrReadAsProtobufReadsThem) {
  std::mt19937 random(1);
  int compared = 0;
  for (int round = 0; round < 600; ++round) {
    std::string text = kFull;
    const size_t at = random() % text.size();
    if (round % 4 == 0) {
      text.resize(at);
    } else {
      text[at] = "{}<>[]:,;#'\"\\ \n09-.xA\xC3"[random() % 22];
    }
    const absl::StatusOr<RuntimeOptions> options = ParseConfig(text);
    RuntimeConfig config;
    if (!options.ok() ||
        !google::protobuf::TextFormat::ParseFromString(text, &config)) {
      continue;
    }
    ++compared;
    EXPECT_EQ(InEffect(text), InEffect(config.SerializeAsString())) << text;
  }
  EXPECT_GT(compared, 20);
}

TEST(PresetsTest, EachDoesWhatItsNameSays) {
  const auto load = [](const std::string& name) {
    RuntimeConfig standard;
    const std::string path = "configs/" + name + ".txtpb";
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(Contents(path),
                                                              &standard));
    FERRY_EXPECT_CONTAINS(Contents("docs/config.md"), name + ".txtpb");
    return ValueOrDie(LoadConfig(path));
  };
  EXPECT_EQ(load("budget").saved_tensors.device_budget, 8 * kGiB);
  EXPECT_TRUE(load("debug").saved_tensors.verify_recompute);
  EXPECT_EQ(load("least_memory").saved_tensors.device_budget, 0);
  EXPECT_NE(load("observe").trace.profile_path, "");
  EXPECT_EQ(load("stream_weights").residency.device_budget, 4 * kGiB);
  const RuntimeOptions throughput = load("throughput");
  EXPECT_GT(throughput.staging.slots, throughput.token_loader.prefetch);
  EXPECT_EQ(testing::ListFolder("configs").size(), 6) << "check the new one";
}

// The rows of the manual's table are | `field` | `default` | meaning |.
TEST(ManualTest, ListsEveryConfigFieldWithItsDefault) {
  const auto leaves = testing::LeafFields(*RuntimeConfig::descriptor());
  const RuntimeConfig defaults = ConfigFromOptions(
      ValueOrDie(ParseConfig("loader { fields { name: 'a' max_elements: 1 } }"
                             "buffers { buffer { name: 'a' numel: 1 } }")));
  const std::string page = Contents("docs/config.md");
  std::set<std::string> listed;
  for (const absl::string_view line : absl::StrSplit(page, '\n')) {
    const std::vector<std::string> cells = absl::StrSplit(line, " | ");
    if (cells.size() != 3 || !absl::StartsWith(line, "| `")) continue;
    const std::string path = cells[0].substr(3, cells[0].size() - 4);
    ASSERT_TRUE(leaves.contains(path)) << path;
    listed.insert(path);
    const auto* field = leaves.at(path);
    for (int i = 0; field->enum_type() && i < field->enum_type()->value_count();
         ++i) {
      FERRY_EXPECT_CONTAINS(line, field->enum_type()->value(i)->name());
    }
    if (cells[1] == "required") continue;
    const google::protobuf::Message* message = &defaults;
    for (const absl::string_view name : absl::StrSplit(path, '.')) {
      const auto* step = message->GetDescriptor()->FindFieldByName(name);
      if (step == field) break;
      const auto* access = message->GetReflection();
      message = step->is_repeated()
                    ? &access->GetRepeatedMessage(*message, step, 0)
                    : &access->GetMessage(*message, step);
    }
    std::string value;
    google::protobuf::TextFormat::PrintFieldValueToString(*message, field, -1,
                                                          &value);
    if (path == "trace.buffer_size") {
      value = "\"" + FormatBytesExactly(TraceOptions().buffer_size) + "\"";
    } else if (!message->GetReflection()->HasField(*message, field)) {
      EXPECT_EQ(cells[1], "unset") << path;
      continue;
    }
    EXPECT_EQ(cells[1], "`" + value + "`") << path;
  }
  EXPECT_EQ(listed.size(), leaves.size());
}

TEST(ManualTest, NamesOnlyStatisticsThatExist) {
  auto fields = testing::LeafFields(*RuntimeStats::descriptor());
  fields.merge(testing::LeafFields(*RuntimeConfig::descriptor()));
  const std::vector<std::string> pieces =
      absl::StrSplit(Contents("docs/observability.md"), '`');
  int checked = 0;
  for (const std::string& code : pieces) {
    const size_t dot = code.find('.');
    if (dot == std::string::npos || code.ends_with(".json") ||
        !RuntimeStats::descriptor()->FindFieldByName(code.substr(0, dot))) {
      continue;
    }
    ++checked;
    const auto found = fields.lower_bound(code);
    EXPECT_TRUE(
        found != fields.end() &&
        (found->first == code || absl::StartsWith(found->first, code + ".")))
        << code;
  }
  EXPECT_GT(checked, 10);
}

}  // namespace
}  // namespace ferry
