// Tokens a second from the page cache to the device, and the memory it takes.

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "absl/log/absl_check.h"
#include "absl/strings/str_cat.h"
#include "benchmark/benchmark.h"
#include "ferry/loader/token_loader.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/tools/benchmarks/io/rig.h"

namespace ferry::benchmarks {
namespace {

constexpr int32_t kBos = 50256;
constexpr size_t kBatchTokens = 49152;
constexpr size_t kMebiTokens = 1 << 20;

// GPT-2 ids in documents of 700 tokens on average, as FineWeb has them.
class TokenFile {
 public:
  explicit TokenFile(int64_t mebi_tokens) {
    const char* folder = std::getenv("TMPDIR");
    path_ = absl::StrCat(folder != nullptr ? folder : "/tmp", "/tokensXXXXXX");
    const int file = mkstemp(path_.data());
    ABSL_CHECK(file >= 0) << path_;
    std::mt19937 random(1);
    std::vector<uint16_t> tokens(kMebiTokens);
    for (uint16_t& token : tokens) {
      token = random() % 700 == 0 ? kBos : random() % kBos;
    }
    for (int64_t i = 0; i < mebi_tokens; ++i) {
      ABSL_CHECK(write(file, tokens.data(), 2 * kMebiTokens) ==
                 2 * kMebiTokens);
    }
    close(file);
  }
  ~TokenFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

double ResidentMiB() {
  std::FILE* file = std::fopen("/proc/self/statm", "r");
  ABSL_CHECK(file != nullptr);
  std::string line(128, '\0');
  ABSL_CHECK(std::fgets(line.data(), line.size(), file) != nullptr);
  std::fclose(file);
  const double pages = std::strtod(&line[line.find(' ')], nullptr);
  return pages * getpagesize() / kMiB;
}

// One epoch. With prefetch 0 a single thread does everything.
void LoaderRate(benchmark::State& state, const BatchPlan& plan) {
  Rig& rig = Rig::Get();
  const TokenFile file(state.range(0));
  const auto staging = Must(PinnedStaging::Create(
      *rig.engine, {.fields = TokenFields(kBatchTokens, 256)}));
  const auto source = Must(TokenSource::Open(
      file.path(), {.format = TokenFormat::kRaw16, .vocab_size = kBos + 1}));
  const TokenLoader::Options options = {
      .batch_size = {kBatchTokens, 2048},
      .plan = plan,
      .epochs = 1,
      .prefetch = static_cast<int>(state.range(1))};
  Must(Must(TokenLoader::Create(*staging, source, options))->Next(*rig.stream));

  const double resident_before = ResidentMiB();
  while (state.KeepRunning()) {
    const auto loader = Must(TokenLoader::Create(*staging, source, options));
    absl::Status status;
    while (status.ok()) status = loader->Next(*rig.stream).status();
    ABSL_CHECK(absl::IsOutOfRange(status)) << status;
    ABSL_CHECK_OK(rig.stream->Synchronize());
    state.SetItemsProcessed(static_cast<int64_t>(loader->stats().tokens));
    state.counters["resident_growth_MiB"] = ResidentMiB() - resident_before;
  }
}

void OneEpoch(benchmark::Benchmark* b) {
  b->ArgNames({"Mi_tokens", "prefetch"})
      ->Args({64, 0})
      ->Args({64, 2})
      ->Iterations(1)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(LoaderRate, contiguous, BatchPlan{})
    ->Apply(OneEpoch)
    ->Args({512, 0});
BENCHMARK_CAPTURE(LoaderRate, shuffled, BatchPlan{.shuffle_seed = 1})
    ->Apply(OneEpoch);
BENCHMARK_CAPTURE(LoaderRate, documents,
                  BatchPlan{.rule = BatchRule::kDocumentAligned,
                            .bos_token = kBos})
    ->Apply(OneEpoch);
// Every rank scans all ranks' documents, and the rate counts only its own.
BENCHMARK_CAPTURE(LoaderRate, documents_of_8_ranks,
                  BatchPlan{.rule = BatchRule::kDocumentAligned,
                            .bos_token = kBos,
                            .world_size = 8})
    ->Apply(OneEpoch);

}  // namespace
}  // namespace ferry::benchmarks
