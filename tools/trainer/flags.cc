#include "ferry/tools/trainer/flags.h"

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <vector>

#include "absl/flags/commandlineflag.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/reflection.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/tools/trainer/graph.h"

// The flags are described in kHelp below.
ABSL_FLAG(std::optional<std::string>, data, std::nullopt, "");
ABSL_FLAG(std::string, format, "auto", "");
ABSL_FLAG(bool, shuffle, true, "");
ABSL_FLAG(std::string, config, "", "");
ABSL_FLAG(std::string, device, "auto", "");
ABSL_FLAG(std::string, report, "", "");
ABSL_FLAG(bool, recompute, false, "");
ABSL_FLAG(bool, offload_optimizer, false, "");
ABSL_FLAG(bool, cuda_graph, false, "");
ABSL_FLAG(uint64_t, seed, 1, "");
ABSL_FLAG(std::string, model, "tiny", "");
ABSL_FLAG(std::optional<int64_t>, steps, std::nullopt, "");
ABSL_FLAG(std::optional<int64_t>, layers, std::nullopt, "");
ABSL_FLAG(std::optional<int64_t>, width, std::nullopt, "");
ABSL_FLAG(std::optional<int64_t>, heads, std::nullopt, "");
ABSL_FLAG(std::optional<int64_t>, sequence_length, std::nullopt, "");
ABSL_FLAG(std::optional<int64_t>, batch_size, std::nullopt, "");
ABSL_FLAG(std::optional<int64_t>, vocab_size, std::nullopt, "");
ABSL_FLAG(std::optional<float>, learning_rate, std::nullopt, "");

namespace ferry::trainer {
namespace {

constexpr const char* kHelp = R"(Usage: trainer [FLAG]...

Trains a GPT with Ferry. With no flags it trains a tiny one on the repository's
own text. Ctrl-C stops it early, and still writes the report.

  --data=FILE...     Token files, globs, Megatron-LM prefixes or plain text
  --format=NAME      auto (default), llmc, raw16, raw32, npy, megatron or text
  --noshuffle        Read the sequences in file order
  --config=FILE      A ferry.RuntimeConfig, as text, JSON or binary
  --device=NAME      auto (default), cuda, cuda:N or host
  --steps=N          How many steps to train (default 300)
  --report=FILE      Write every loss and Ferry's statistics there, as JSON
  --recompute        Let Ferry recompute norms, GELU and attention weights
  --offload_optimizer
                     Keep the optimizer's state in pinned memory
  --cuda_graph       Capture the step as a CUDA graph and replay it
  --seed=N           Seed for the weights and the shuffle (default 1)

  --model=NAME       Sets the defaults below:   tiny (default)  gpt2-small
  --layers=N                                    2               12
  --width=N                                     96              768
  --heads=N                                     4               12
  --sequence_length=N                           64              1024
  --batch_size=N                                8               8
  --vocab_size=N                                fits the data   50304
  --learning_rate=X                             0.003           0.0003
)";

absl::Status ApplyPreset(const std::string& name, Flags& flags) {
  if (name == "tiny") return absl::OkStatus();
  if (name != "gpt2-small") {
    return absl::InvalidArgumentError(absl::StrCat(
        "--model is \"", name, "\"; it must be tiny or gpt2-small"));
  }
  flags.train.model = {.layers = 12, .width = 768, .heads = 12, .length = 1024};
  flags.train.learning_rate = 3e-4F;
  flags.data.vocabulary = 50304;
  return absl::OkStatus();
}

// Leaves `value` alone if the flag was not given.
template <typename T>
absl::Status ReadCount(const absl::Flag<std::optional<int64_t>>& flag,
                       int64_t limit, T& value) {
  const std::optional<int64_t> given = absl::GetFlag(flag);
  if (!given.has_value()) return absl::OkStatus();
  if (*given < 1 || *given > limit) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--", flag.Name(), " is ", *given, "; it must be from 1 to ", limit));
  }
  value = int64_t{*given};
  return absl::OkStatus();
}

absl::Status ReadModel(Flags& flags) {
  FERRY_RETURN_IF_ERROR(ApplyPreset(absl::GetFlag(FLAGS_model), flags));
  ModelOptions& model = flags.train.model;
  FERRY_RETURN_IF_ERROR(ReadCount(FLAGS_layers, 1024, model.layers));
  FERRY_RETURN_IF_ERROR(ReadCount(FLAGS_width, 1 << 16, model.width));
  FERRY_RETURN_IF_ERROR(ReadCount(FLAGS_heads, 1 << 16, model.heads));
  FERRY_RETURN_IF_ERROR(
      ReadCount(FLAGS_sequence_length, 1 << 16, model.length));
  FERRY_RETURN_IF_ERROR(
      ReadCount(FLAGS_batch_size, (1 << 24) / model.length, model.batch));
  FERRY_RETURN_IF_ERROR(
      ReadCount(FLAGS_vocab_size, kMaxVocabulary, flags.data.vocabulary));
  model.recompute = absl::GetFlag(FLAGS_recompute);
  if (model.width % model.heads != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("--width (", model.width,
                     ") must be a multiple of --heads (", model.heads, ")"));
  }
  return absl::OkStatus();
}

absl::Status ReadTraining(TrainOptions& train) {
  FERRY_RETURN_IF_ERROR(ReadCount(FLAGS_steps, 1'000'000'000, train.steps));
  train.seed = absl::GetFlag(FLAGS_seed);
  train.shuffle = absl::GetFlag(FLAGS_shuffle);
  if (absl::GetFlag(FLAGS_cuda_graph)) train.capture = CaptureCudaGraph;
  train.offload_optimizer = absl::GetFlag(FLAGS_offload_optimizer);
  if (train.offload_optimizer && train.capture) {
    return absl::InvalidArgumentError(
        "--offload_optimizer cannot be captured; leave out it or --cuda_graph");
  }
  train.learning_rate =
      absl::GetFlag(FLAGS_learning_rate).value_or(train.learning_rate);
  if (!std::isfinite(train.learning_rate) || train.learning_rate < 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("--learning_rate is ", train.learning_rate,
                     "; it must be finite and not negative"));
  }
  return absl::OkStatus();
}

// `words` are the arguments that are not flags, such as the rest of a glob that
// the shell expanded.
absl::Status ReadData(const std::vector<char*>& words, DataOptions& data) {
  const absl::StatusOr<TokenFormat> format =
      ParseTokenFormat(absl::GetFlag(FLAGS_format));
  FERRY_RETURN_IF_ERROR(Annotate(format.status(), "--format"));
  data.format = *format;
  if (const std::optional<std::string> first = absl::GetFlag(FLAGS_data)) {
    data.patterns = {*first};
    data.patterns.insert(data.patterns.end(), words.begin(), words.end());
  } else if (!words.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("unexpected argument \"", words[0],
                     "\"; name data with --data, or see --help"));
  } else if (data.format != TokenFormat::kAuto &&
             data.format != TokenFormat::kText) {
    return absl::InvalidArgumentError("--format needs --data");
  }
  return absl::OkStatus();
}

// Abseil would take `--data=$UNSET` and `--steps "$UNSET"` for no flag at all.
// `next` is the word that follows, or null.
absl::Status CheckHasValue(absl::string_view word, const char* next) {
  if (!absl::ConsumePrefix(&word, "-")) return absl::OkStatus();
  absl::ConsumePrefix(&word, "-");
  const bool empty =
      absl::ConsumeSuffix(&word, "=") || (next != nullptr && *next == '\0');
  const absl::CommandLineFlag* flag = absl::FindCommandLineFlag(word);
  // Abseil does report an empty value for a flag that is a plain string.
  if (!empty || flag == nullptr || flag->IsOfType<std::string>() ||
      flag->IsOfType<bool>()) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("--", word, " is empty"));
}

}  // namespace

absl::StatusOr<Flags> ParseFlags(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    const absl::string_view word = argv[i];
    if (word.substr(0, 6) == "--help" || word == "-help" || word == "-h") {
      std::fputs(kHelp, stdout);
      std::exit(0);
    }
    FERRY_RETURN_IF_ERROR(CheckHasValue(word, argv[i + 1]));
  }
  std::vector<char*> words = absl::ParseCommandLine(argc, argv);
  words.erase(words.begin());

  Flags flags{.config = absl::GetFlag(FLAGS_config),
              .device = absl::GetFlag(FLAGS_device),
              .report = absl::GetFlag(FLAGS_report)};
  FERRY_RETURN_IF_ERROR(ReadModel(flags));
  FERRY_RETURN_IF_ERROR(ReadTraining(flags.train));
  FERRY_RETURN_IF_ERROR(ReadData(words, flags.data));
  return flags;
}

}  // namespace ferry::trainer
