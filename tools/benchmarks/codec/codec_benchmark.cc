// The codec beside a device-to-device copy of the same tensors, and nvCOMP.
//
// A case is a set of tensors, larger together than the GPU's cache, and coded
// one after another. Rates are in plain bytes, from device time. Every result
// is checked: decoding must give back the tensor's bytes.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "benchmark/benchmark.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/codec.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/device/open.h"
#include "ferry/memory/dtype.h"
#include "ferry/memory/storage.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"
#include "ferry/tests/memory/codec/samples.h"
#include "ferry/tools/benchmarks/codec/nvcomp_ans.h"

namespace ferry::benchmarks {
namespace {

namespace fs = std::filesystem;

constexpr int kRounds = 7;

struct Context {
  std::shared_ptr<TransferEngine> engine;
  std::shared_ptr<Stream> stream;
  Codec codec;
  std::string nvcomp;
  bool failed = false;
};

// One tensor of a case, and all that coding it needs.
struct Item {
  Tensor src;
  Tensor dst;
  Storage primary;
  Storage spill;
  std::unique_ptr<NvcompAns> peer;
};

using Tensors = std::vector<Tensor>;
using Step = std::function<absl::Status(Item&)>;

absl::StatusOr<Tensor> Allocate(Context& c, DType dtype, size_t size) {
  return c.engine->allocator().AllocateTensor(
      dtype, {static_cast<int64_t>(size / SizeOf(dtype))}, *c.stream);
}

// Tensors of `size` bytes, each a repeated stretch of the sample.
absl::StatusOr<Tensors> MakeSynthetic(Context& c, const testing::Sample& sample,
                                      size_t size, size_t count) {
  const testing::Bytes bytes =
      testing::MakeData(sample.dtype, sample.pattern, kMiB);
  FERRY_ASSIGN_OR_RETURN(const Tensor first, Allocate(c, sample.dtype, kMiB));
  FERRY_RETURN_IF_ERROR(
      c.engine->CopyFromHost(first, bytes.data(), kMiB, *c.stream));
  Tensors tensors(count);
  for (Tensor& tensor : tensors) {
    FERRY_ASSIGN_OR_RETURN(tensor, Allocate(c, sample.dtype, size));
    for (size_t at = 0; at < size; at += kMiB) {
      FERRY_RETURN_IF_ERROR(
          c.stream->Copy({tensor.data() + at, first.data(), kMiB}));
    }
  }
  return tensors;
}

absl::StatusOr<Tensor> ReadTensor(Context& c, const fs::path& file,
                                  DType dtype) {
  std::ifstream in(file, std::ios::binary | std::ios::ate);
  const std::streamsize size = in.tellg();
  FERRY_ASSIGN_OR_RETURN(
      const Storage bytes,
      c.engine->pinned_pool().Allocate(std::max<std::streamsize>(size, 0)));
  if (!in.seekg(0).read(reinterpret_cast<char*>(bytes.data()), size)) {
    return absl::NotFoundError(absl::StrCat("cannot read ", file.string()));
  }
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Allocate(c, dtype, bytes.size()));
  FERRY_RETURN_IF_ERROR(
      c.stream->Copy({tensor.data(), bytes.data(), tensor.nbytes()}));
  FERRY_RETURN_IF_ERROR(c.stream->Synchronize());
  return tensor;
}

// The folder's tensors by the name of their dtype.
absl::StatusOr<std::map<std::string, Tensors>> ReadActivations(
    Context& c, const std::string& folder) {
  std::map<std::string, Tensors> cases;
  std::error_code error;
  for (const auto& file : fs::directory_iterator(folder, error)) {
    const std::string extension = file.path().extension().string();
    const std::string name(absl::StripPrefix(extension, "."));
    FERRY_ASSIGN_OR_RETURN(const DType dtype, ParseDType(name));
    if (!IsCodable(dtype)) continue;
    FERRY_ASSIGN_OR_RETURN(cases[name].emplace_back(),
                           ReadTensor(c, file.path(), dtype));
  }
  if (cases.empty()) {
    return absl::NotFoundError(absl::StrCat("no activations in ", folder));
  }
  return cases;
}

absl::Status Reserve(Context& c, Item& item, size_t capacity) {
  FERRY_ASSIGN_OR_RETURN(item.primary,
                         c.engine->allocator().Allocate(capacity, *c.stream));
  FERRY_ASSIGN_OR_RETURN(item.spill,
                         c.engine->pinned_pool().Allocate(SpillSize(
                             item.src.dtype(), item.src.nbytes(), capacity)));
  return absl::OkStatus();
}

// Gives the tensor a primary of `share` of its coded size, which it returns.
absl::StatusOr<size_t> Prepare(Context& c, const Tensor& src, double share,
                               Item& item) {
  item.src = src;
  FERRY_ASSIGN_OR_RETURN(item.dst, Allocate(c, src.dtype(), src.nbytes()));
  FERRY_RETURN_IF_ERROR(
      Reserve(c, item, MaxCodedSize(src.dtype(), src.nbytes())));
  FERRY_RETURN_IF_ERROR(
      c.codec.Encode(PlainRange::Of(src), item.primary, item.spill, *c.stream));
  FERRY_RETURN_IF_ERROR(c.stream->Synchronize());
  FERRY_ASSIGN_OR_RETURN(const size_t coded, Codec::ReadCodedSize(item.spill));
  FERRY_RETURN_IF_ERROR(Reserve(
      c, item, static_cast<size_t>(share * static_cast<double>(coded))));
  if (!c.nvcomp.empty()) {
    FERRY_ASSIGN_OR_RETURN(
        item.peer,
        NvcompAns::Create(c.nvcomp, *c.engine, src, item.dst, *c.stream));
  }
  return coded;
}

absl::Status CheckDecoding(Context& c, Item& item, const Step& decode) {
  const size_t size = item.src.nbytes();
  FERRY_RETURN_IF_ERROR(c.stream->Fill(item.dst.data(), 0xa5, size));
  FERRY_RETURN_IF_ERROR(decode(item));
  FERRY_ASSIGN_OR_RETURN(const Storage both,
                         c.engine->pinned_pool().Allocate(2 * size));
  FERRY_RETURN_IF_ERROR(c.stream->Copy({both.data(), item.src.data(), size}));
  FERRY_RETURN_IF_ERROR(
      c.stream->Copy({both.data() + size, item.dst.data(), size}));
  FERRY_RETURN_IF_ERROR(c.stream->Synchronize());
  if (std::memcmp(both.data(), both.data() + size, size) == 0) {
    return absl::OkStatus();
  }
  return absl::DataLossError("the decoded bytes differ");
}

// Medians of the seconds that one pass over the items takes.
struct Seconds {
  double device = 0;
  double host = 0;
};

absl::StatusOr<Seconds> Time(Context& c, std::vector<Item>& items,
                             const Step& step) {
  std::vector<double> device;
  std::vector<double> host;
  for (int round = 0; round < kRounds; ++round) {
    // An untimed pass keeps the device busy while the timed one is queued.
    for (Item& item : items) FERRY_RETURN_IF_ERROR(step(item));
    FERRY_ASSIGN_OR_RETURN(const Fence begin, c.stream->RecordTimed());
    const auto start = std::chrono::steady_clock::now();
    for (Item& item : items) FERRY_RETURN_IF_ERROR(step(item));
    const auto queued = std::chrono::steady_clock::now();
    FERRY_ASSIGN_OR_RETURN(const Fence end, c.stream->RecordTimed());
    FERRY_RETURN_IF_ERROR(end.Synchronize());
    FERRY_ASSIGN_OR_RETURN(const int64_t nanos, end.NanosSince(begin));
    device.push_back(static_cast<double>(nanos) * 1e-9);
    host.push_back(std::chrono::duration<double>(queued - start).count());
  }
  std::ranges::sort(device);
  std::ranges::sort(host);
  return Seconds{device[kRounds / 2], host[kRounds / 2]};
}

absl::Status Measure(Context& c, const Tensors& tensors, double share,
                     benchmark::State& state) {
  std::vector<Item> items(tensors.size());
  double plain = 0;
  double coded = 0;
  for (size_t i = 0; i < items.size(); ++i) {
    FERRY_ASSIGN_OR_RETURN(const size_t size,
                           Prepare(c, tensors[i], share, items[i]));
    plain += static_cast<double>(tensors[i].nbytes());
    coded += static_cast<double>(size);
  }
  const Step copy = [&](Item& item) {
    return c.stream->Copy(
        {item.dst.data(), item.src.data(), item.src.nbytes()});
  };
  const Step encode = [&](Item& item) {
    return c.codec.Encode(PlainRange::Of(item.src), item.primary, item.spill,
                          *c.stream);
  };
  const Step decode = [&](Item& item) {
    return Codec::Decode(PlainRange::Of(item.dst), item.primary, item.spill,
                         *c.stream);
  };
  FERRY_ASSIGN_OR_RETURN(const Seconds copying, Time(c, items, copy));
  FERRY_ASSIGN_OR_RETURN(const Seconds encoding, Time(c, items, encode));
  FERRY_ASSIGN_OR_RETURN(const Seconds decoding, Time(c, items, decode));
  for (Item& item : items) {
    FERRY_RETURN_IF_ERROR(CheckDecoding(c, item, decode));
  }
  state.SetIterationTime(encoding.device + decoding.device);
  state.counters["ratio"] = plain / coded;
  state.counters["copy_GB/s"] = plain / copying.device * 1e-9;
  state.counters["encode_vs_copy"] = copying.device / encoding.device;
  state.counters["decode_vs_copy"] = copying.device / decoding.device;
  state.counters["encode_call_us"] =
      encoding.host * 1e6 / static_cast<double>(items.size());
  if (c.nvcomp.empty()) return absl::OkStatus();

  const Step peer_encode = [](Item& item) { return item.peer->Encode(); };
  const Step peer_decode = [](Item& item) { return item.peer->Decode(); };
  FERRY_ASSIGN_OR_RETURN(const Seconds there, Time(c, items, peer_encode));
  FERRY_ASSIGN_OR_RETURN(const Seconds back, Time(c, items, peer_decode));
  double peer_coded = 0;
  for (Item& item : items) {
    FERRY_RETURN_IF_ERROR(
        Annotate(CheckDecoding(c, item, peer_decode), "nvCOMP"));
    FERRY_ASSIGN_OR_RETURN(const size_t size, item.peer->CodedSize());
    peer_coded += static_cast<double>(size);
  }
  state.counters["nvcomp_ratio"] = plain / peer_coded;
  state.counters["nvcomp_encode_vs_copy"] = copying.device / there.device;
  state.counters["nvcomp_decode_vs_copy"] = copying.device / back.device;
  return absl::OkStatus();
}

// `share` of each tensor's coded size fits its primary.
void Register(Context& c, const std::string& name, double share,
              const std::function<absl::StatusOr<Tensors>()>& make) {
  const auto run = [&c, share, make](benchmark::State& state) {
    while (state.KeepRunning()) {
      const absl::StatusOr<Tensors> tensors = make();
      const absl::Status status =
          tensors.ok() ? Measure(c, *tensors, share, state) : tensors.status();
      if (!status.ok()) {
        state.SkipWithError(status.ToString());
        c.failed = true;
      }
    }
  };
  benchmark::RegisterBenchmark(name, run)->Iterations(1)->UseManualTime()->Unit(
      benchmark::kMicrosecond);
}

void RegisterSynthetic(Context& c) {
  const bool gpu = c.engine->device().kind() == DeviceKind::kCuda;
  const auto add = [&](const testing::Sample& sample, size_t mebibytes,
                       double share, absl::string_view suffix) {
    const size_t count = gpu ? CeilDiv(384, mebibytes) : 1;
    Register(c, absl::StrCat(sample.name, "/", mebibytes, "MiB", suffix), share,
             [&c, sample, mebibytes, count] {
               return MakeSynthetic(c, sample, mebibytes * kMiB, count);
             });
  };
  const std::vector<testing::Sample> samples = testing::Samples();
  for (const testing::Sample& sample : samples) {
    add(sample, gpu ? 128 : 4, 1, "");
  }
  if (!gpu) return;
  for (const size_t mebibytes : {4, 16, 64}) add(samples[0], mebibytes, 1, "");
  add(samples[0], 128, 0.99, "/spilling_1%");
  add(samples[0], 128, 0.7, "/spilling_30%");
}

void PrintHelp() {
  std::puts(R"(Usage: codec_benchmark [FLAG]...

  --activations=FOLDER  Also measures what dump_activations.py wrote
  --nvcomp=FILE         Also measures the ANS coder of this libnvcomp.so.6
  --device=NAME         auto (default), cuda, cuda:N or host
)");
  benchmark::PrintDefaultHelp();
}

absl::Status Main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv, PrintHelp);
  Context c;
  std::string activations;
  std::string device_name = "auto";
  for (int i = 1; i < argc; ++i) {
    absl::string_view arg = argv[i];
    if (absl::ConsumePrefix(&arg, "--activations=")) {
      activations = arg;
    } else if (absl::ConsumePrefix(&arg, "--nvcomp=")) {
      c.nvcomp = arg;
    } else if (absl::ConsumePrefix(&arg, "--device=")) {
      device_name = arg;
    } else {
      return absl::InvalidArgumentError(
          absl::StrCat("unknown flag ", arg,
                       "; there are --activations=, --nvcomp= and --device="));
    }
  }
  FERRY_ASSIGN_OR_RETURN(const auto device, OpenDevice(device_name));
  if (!c.nvcomp.empty() && device->kind() != DeviceKind::kCuda) {
    return absl::InvalidArgumentError("--nvcomp needs a GPU");
  }
  FERRY_ASSIGN_OR_RETURN(c.engine, TransferEngine::Create(device));
  FERRY_ASSIGN_OR_RETURN(c.stream, device->CreateStream());
  benchmark::AddCustomContext("device", device->name());
  if (!activations.empty()) {
    FERRY_ASSIGN_OR_RETURN(const auto cases, ReadActivations(c, activations));
    for (const auto& named : cases) {
      Register(c, "activations/" + named.first, 1,
               [tensors = named.second] { return tensors; });
    }
  }
  RegisterSynthetic(c);
  benchmark::RunSpecifiedBenchmarks();
  benchmark::ClearRegisteredBenchmarks();
  return c.failed ? absl::InternalError("a case failed") : absl::OkStatus();
}

}  // namespace
}  // namespace ferry::benchmarks

int main(int argc, char** argv) {
  const absl::Status status = ferry::benchmarks::Main(argc, argv);
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
