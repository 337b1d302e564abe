#include "ferry/runtime/config.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/string_view.h"
#include "absl/strings/strip.h"
#include "absl/time/time.h"
#include "ferry/loader/batch_schema.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"
#include "ferry/runtime/io/files.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/io/spelling.h"
#include "ferry/runtime/proto/config.pb.h"

namespace ferry {
namespace {

using internal::Quote;
using internal::RepairUtf8;
using Rule = SavedTensorsConfig::Rule;

constexpr int kMaxListLength = 1024;
constexpr size_t kMinPieceSize = 4 * kKiB;
constexpr size_t kMinTraceBuffer = 16 * kKiB;
constexpr size_t kMaxTraceBuffer = 256 * kMiB;
constexpr absl::Duration kMaxTimeout = absl::Hours(24 * 365);

static_assert(static_cast<int>(Compression::kLossless) ==
              SavedTensorsConfig::LOSSLESS);
static_assert(static_cast<int>(RecomputeMode::kAuto) ==
              SavedTensorsConfig::AUTO);
static_assert(static_cast<int>(Placement::kKeep) == Rule::KEEP &&
              static_cast<int>(Placement::kOffload) == Rule::OFFLOAD &&
              static_cast<int>(Placement::kExclude) == Rule::EXCLUDE);

bool HasControlCharacter(absl::string_view text) {
  return std::any_of(text.begin(), text.end(), absl::ascii_iscntrl);
}

// Turns a config into options. Each Read keeps the first error and goes on.
class Resolver {
 public:
  explicit Resolver(const internal::SourceMap& map) : map_(map) {}

  absl::StatusOr<RuntimeOptions> Resolve(const RuntimeConfig& config) {
    Read(config.pinned_pool());
    Read(config.loader());
    Read(config.readback());
    Read(config.device());
    Read(config.saved_tensors());
    Read(config.buffers());
    Read(config.residency());
    Read(config.trace());
    Read(config.transfer());
    if (status_.ok()) CheckPinnedLimit();
    if (!status_.ok()) return status_;
    return options_;
  }

 private:
  void Refuse(absl::string_view path, absl::string_view problem) {
    status_.Update(map_.Error(path, problem));
  }

  void Check(absl::string_view path, const absl::Status& status) {
    if (!status.ok()) Refuse(path, status.message());
  }

  void Require(const std::string& entry, absl::string_view field, bool given) {
    if (!given) Refuse(entry, absl::StrCat("it has no ", field, "; add one"));
  }

  size_t Size(absl::string_view path, absl::string_view text, size_t least = 0,
              size_t most = kUnlimited) {
    const absl::StatusOr<size_t> size = ParseByteSize(text);
    Check(path, size.status());
    if (size.ok() && (*size < least || *size > most)) {
      Refuse(path, absl::StrCat(Quote(text), " is out of range; write a size ",
                                "from ", FormatBytesExactly(least), " to ",
                                FormatBytesExactly(most)));
    }
    return size.value_or(0);
  }

  int Count(absl::string_view path, int64_t value, int64_t least,
            int64_t most) {
    if (value >= least && value <= most) return static_cast<int>(value);
    Refuse(path, absl::StrCat(value, " is out of range; write a number from ",
                              least, " to ", most));
    return 0;
  }

  // How many of a list's entries to read.
  int Length(absl::string_view path, int length) {
    if (length <= kMaxListLength) return length;
    Refuse(absl::StrCat(path, "[", kMaxListLength, "]"),
           absl::StrCat("there are ", length, " entries; keep at most ",
                        kMaxListLength));
    return 0;
  }

  DType Type(absl::string_view path, absl::string_view text) {
    const absl::StatusOr<DType> dtype = ParseDType(text);
    if (dtype.ok()) return *dtype;
    std::vector<std::string> names;
    names.reserve(kDTypeCount);
    for (int i = 0; i < kDTypeCount; ++i) {
      names.emplace_back(DTypeName(static_cast<DType>(i)));
    }
    Refuse(path, absl::StrCat(Quote(text), " is not a dtype; ",
                              internal::SuggestName(text, names)));
    return DType::kBytes;
  }

  // Only a binary or hand-built config can hold a number outside its enum.
  template <typename Enum>
  Enum Choice(absl::string_view path, int number, int most) {
    return static_cast<Enum>(Count(path, number, 0, most));
  }

  std::string Path(absl::string_view path, const std::string& text) {
    if (HasControlCharacter(text)) {
      Refuse(path, absl::StrCat(Quote(text),
                                " has a control character; write / between "
                                "folders"));
    } else if (absl::StartsWith(text, "~/")) {
      Refuse(path, "~ is not expanded; write the whole path");
    }
    return text;
  }

  void Read(const PinnedPoolConfig& config) {
    PinnedPool::Options& pool = options_.engine.pinned_pool;
    if (config.has_limit()) {
      pool.limit = Size("pinned_pool.limit", config.limit());
    }
    if (config.has_reserve()) {
      pool.reserve =
          Size("pinned_pool.reserve", config.reserve(), 0, kMaxBytes);
    }
  }

  void Read(const LoaderConfig& config) {
    if (config.has_slots()) {
      options_.staging.slots =
          Count("loader.slots", config.slots(), 1, PinnedStaging::kMaxSlots);
    }
    if (config.has_prefetch()) {
      options_.token_loader.prefetch = Count(
          "loader.prefetch", config.prefetch(), 0, TokenLoader::kMaxPrefetch);
    }
    std::vector<std::string> names;
    for (int i = 0; i < Length("loader.fields", config.fields_size()); ++i) {
      const LoaderConfig::Field& field = config.fields(i);
      const std::string path = absl::StrCat("loader.fields[", i, "]");
      ClaimName(path, field.name(), names);
      Require(path, "max_elements", field.has_max_elements());
      FieldSpec& spec = options_.staging.fields.emplace_back();
      spec.name = field.name();
      spec.max_elements = field.max_elements();
      if (field.has_dtype()) spec.dtype = Type(path + ".dtype", field.dtype());
      Check(path + ".max_elements", BatchSchema::Create({spec}).status());
    }
  }

  void ClaimName(const std::string& entry, const std::string& name,
                 std::vector<std::string>& names) {
    Require(entry, "name", !name.empty());
    if (HasControlCharacter(name)) {
      Refuse(entry + ".name",
             absl::StrCat(Quote(name), " has a control character; remove it"));
    }
    if (std::find(names.begin(), names.end(), name) != names.end()) {
      Refuse(entry + ".name",
             absl::StrCat(Quote(name), " is taken; rename one of the two"));
    }
    names.push_back(name);
  }

  void Read(const ReadbackConfig& config) {
    if (config.has_lag()) {
      options_.readback.lag = Count("readback.lag", config.lag(), 0,
                                    DelayedDeviceHostHandler::kMaxLag);
    }
    const std::string text =
        absl::StrReplaceAll(absl::AsciiStrToLower(config.timeout()),
                            {{" ", ""}, {"sec", "s"}, {"min", "m"}});
    if (!config.has_timeout() || text == "unlimited") return;
    absl::Duration timeout;
    if (!absl::ParseDuration(text, &timeout) ||
        timeout <= absl::ZeroDuration() || timeout > kMaxTimeout) {
      Refuse("readback.timeout",
             absl::StrCat(Quote(config.timeout()),
                          " is not a time between zero and a year; write one "
                          "like \"30s\", \"500ms\" or \"unlimited\""));
      return;
    }
    options_.readback.timeout = absl::ToChronoNanoseconds(timeout);
  }

  void Read(const DeviceConfig& config) {
    if (!config.has_memory_limit()) return;
    MemoryLimit& limit = options_.saved_tensors.memory_limit;
    absl::string_view text = absl::StripAsciiWhitespace(config.memory_limit());
    double percent = 0;
    if (absl::EqualsIgnoreCase(text, "auto")) {
      limit = MemoryLimit::Auto();
    } else if (!absl::ConsumeSuffix(&text, "%")) {
      limit.bytes = ParseByteSize(text).value_or(0);
    } else if (absl::SimpleAtod(text, &percent) && percent > 0 &&
               percent <= 100) {
      limit.share = percent / 100;
    } else {
      limit.bytes = 0;
    }
    if (limit.bytes > 0) return;
    Refuse("device.memory_limit",
           absl::StrCat(Quote(config.memory_limit()),
                        " is not a limit; write \"auto\", a size such as "
                        "\"20GiB\", or a share of the card such as \"90%\""));
  }

  void Read(const SavedTensorsConfig& config) {
    SavedTensorOptions& saved = options_.saved_tensors;
    if (config.has_device_budget()) {
      saved.device_budget =
          Size("saved_tensors.device_budget", config.device_budget());
    }
    if (config.has_min_size()) {
      saved.min_size = Size("saved_tensors.min_size", config.min_size());
    }
    saved.compression =
        Choice<Compression>("saved_tensors.compression", config.compression(),
                            SavedTensorsConfig::Compression_MAX);
    saved.recompute =
        Choice<RecomputeMode>("saved_tensors.recompute", config.recompute(),
                              SavedTensorsConfig::Recompute_MAX);
    if (saved.memory_limit.is_set()) {
      if (!config.has_compression()) saved.compression = Compression::kLossless;
      if (!config.has_recompute()) saved.recompute = RecomputeMode::kAuto;
    }
    saved.verify_recompute = config.verify_recompute();
    for (int i = 0; i < Length("saved_tensors.rules", config.rules_size());
         ++i) {
      const Rule& rule = config.rules(i);
      const std::string path = absl::StrCat("saved_tensors.rules[", i, "]");
      Require(path, "tag", !rule.tag().empty());
      Require(path, "placement", rule.has_placement());
      for (const SavedTensorOptions::Rule& earlier : saved.rules) {
        if (earlier.tag != rule.tag()) continue;
        Refuse(path + ".tag",
               absl::StrCat("an earlier rule has ", Quote(rule.tag()),
                            " too, so this one never applies; keep only one"));
      }
      saved.rules.push_back(
          {rule.tag(), Choice<Placement>(path + ".placement", rule.placement(),
                                         Rule::Placement_MAX)});
    }
  }

  void Read(const BuffersConfig& config) {
    using Buffer = BuffersConfig::Buffer;
    std::vector<std::string> names;
    for (int i = 0; i < Length("buffers.buffer", config.buffer_size()); ++i) {
      const Buffer& entry = config.buffer(i);
      const std::string path = absl::StrCat("buffers.buffer[", i, "]");
      ClaimName(path, entry.name(), names);
      Require(path, "numel", entry.has_numel());
      MemoryBuffer::Options buffer;
      buffer.name = entry.name();
      buffer.numel = entry.numel();
      if (entry.has_dtype()) {
        buffer.dtype = Type(path + ".dtype", entry.dtype());
      }
      if (Choice<int>(path + ".space", entry.space(), Buffer::Space_MAX) ==
          Buffer::PINNED) {
        buffer.space = MemorySpace::kPinned;
      }
      buffer.track_usage = entry.track_usage();
      Check(path + ".numel", MemoryBuffer::SizeInBytes(buffer).status());
      buffer.alignment = entry.alignment();
      Check(path + ".alignment", MemoryBuffer::SizeInBytes(buffer).status());
      if (!entry.has_ring_size()) {
        options_.buffers.buffers.push_back(buffer);
        continue;
      }
      const size_t count = Count(path + ".ring_size", entry.ring_size(), 1,
                                 RingMemBuffer::kMaxBuffers);
      options_.buffers.rings.push_back({buffer, count});
    }
    if (!status_.ok()) return;
    Check("buffers", BufferRegistry::Measure(options_.buffers).status());
  }

  void Read(const ResidencyConfig& config) {
    if (config.has_device_budget()) {
      options_.residency.device_budget =
          Size("residency.device_budget", config.device_budget());
    }
  }

  void Read(const TraceConfig& config) {
    TraceOptions& trace = options_.trace;
    trace.path = Path("trace.path", config.path());
    trace.profile_path = Path("trace.profile_path", config.profile_path());
    trace.nvtx = config.nvtx();
    if (!trace.path.empty() && trace.path == trace.profile_path) {
      Refuse("trace.profile_path", "it is trace.path too; name another file");
    }
    if (!config.has_buffer_size()) return;
    trace.buffer_size = Size("trace.buffer_size", config.buffer_size(),
                             kMinTraceBuffer, kMaxTraceBuffer);
    if (trace.path.empty()) {
      Refuse(
          "trace.buffer_size",
          "no timeline is kept without trace.path; set that, or remove this");
    }
  }

  void Read(const TransferConfig& config) {
    if (config.has_piece_size()) {
      options_.engine.piece_size = Size(
          "transfer.piece_size", config.piece_size(), kMinPieceSize, kMaxBytes);
    }
    if (config.has_express_limit()) {
      options_.engine.express_limit =
          Size("transfer.express_limit", config.express_limit(), 0, kMaxBytes);
    }
  }

  void CheckPinnedLimit() {
    const absl::StatusOr<StartupMemory> startup = MeasureStartup(options_);
    Check("loader", startup.status());
    const PinnedPool::Options& pool = options_.engine.pinned_pool;
    if (!startup.ok() || !pool.limit.has_value()) return;
    const auto check = [&](absl::string_view what, size_t needed) {
      if (needed <= *pool.limit) return;
      Refuse("pinned_pool.limit",
             absl::StrCat(FormatBytes(*pool.limit), " is less than ", what,
                          "; raise it to at least \"",
                          FormatBytesExactly(needed), "\""));
    };
    check("pinned_pool.reserve", pool.reserve);
    check("the loader's slots and the pinned buffers take",
          startup->staging + startup->buffers.pinned_bytes);
  }

  const internal::SourceMap& map_;
  RuntimeOptions options_;
  absl::Status status_;
};

BuffersConfig::Buffer& AddBuffer(const MemoryBuffer::Options& buffer,
                                 BuffersConfig& config) {
  BuffersConfig::Buffer& entry = *config.add_buffer();
  entry.set_name(RepairUtf8(buffer.name));
  entry.set_dtype(std::string(DTypeName(buffer.dtype)));
  entry.set_numel(buffer.numel);
  entry.set_space(buffer.space == MemorySpace::kPinned
                      ? BuffersConfig::Buffer::PINNED
                      : BuffersConfig::Buffer::DEVICE);
  entry.set_alignment(buffer.alignment);
  entry.set_track_usage(buffer.track_usage);
  return entry;
}

}  // namespace

absl::StatusOr<RuntimeOptions> ParseConfig(absl::string_view config,
                                           absl::string_view source) {
  if (config.size() > kMaxConfigBytes) {
    return absl::InvalidArgumentError(absl::StrCat(source, " is larger than ",
                                                   FormatBytes(kMaxConfigBytes),
                                                   ", the limit for a config"));
  }
  RuntimeConfig message;
  FERRY_ASSIGN_OR_RETURN(const internal::SourceMap map,
                         internal::ReadMessage(config, source, message));
  return Resolver(map).Resolve(message);
}

absl::StatusOr<RuntimeOptions> LoadConfig(const std::string& path) {
  FERRY_ASSIGN_OR_RETURN(const std::string content,
                         internal::ReadFile(path, kMaxConfigBytes, "a config"));
  return ParseConfig(content, path);
}

absl::StatusOr<RuntimeOptions> OptionsFromConfig(const RuntimeConfig& config) {
  const internal::SourceMap map{.source = "config"};
  FERRY_RETURN_IF_ERROR(internal::RefuseUnknownFields(config, map));
  return Resolver(map).Resolve(config);
}

RuntimeConfig ConfigFromOptions(const RuntimeOptions& options) {
  RuntimeConfig config;

  const PinnedPool::Options& pool = options.engine.pinned_pool;
  if (pool.limit.has_value()) {
    config.mutable_pinned_pool()->set_limit(FormatBytesExactly(*pool.limit));
  }
  config.mutable_pinned_pool()->set_reserve(FormatBytesExactly(pool.reserve));

  LoaderConfig& loader = *config.mutable_loader();
  loader.set_slots(options.staging.slots);
  loader.set_prefetch(options.token_loader.prefetch);
  for (const FieldSpec& spec : options.staging.fields) {
    LoaderConfig::Field& field = *loader.add_fields();
    field.set_name(RepairUtf8(spec.name));
    field.set_dtype(std::string(DTypeName(spec.dtype)));
    field.set_max_elements(spec.max_elements);
  }

  const auto& timeout = options.readback.timeout;
  config.mutable_readback()->set_lag(options.readback.lag);
  config.mutable_readback()->set_timeout(
      timeout.has_value() ? absl::FormatDuration(absl::FromChrono(*timeout))
                          : "unlimited");

  const SavedTensorOptions& policy = options.saved_tensors;
  SavedTensorsConfig& saved = *config.mutable_saved_tensors();
  saved.set_device_budget(FormatBytesExactly(policy.device_budget));
  saved.set_min_size(FormatBytesExactly(policy.min_size));
  saved.set_compression(
      static_cast<SavedTensorsConfig::Compression>(policy.compression));
  saved.set_recompute(
      static_cast<SavedTensorsConfig::Recompute>(policy.recompute));
  if (const MemoryLimit& limit = policy.memory_limit; limit.is_set()) {
    config.mutable_device()->set_memory_limit(
        limit.bytes != kUnlimited ? FormatBytesExactly(limit.bytes)
        : limit.share == 1        ? "auto"
                                  : absl::StrCat(100 * limit.share, "%"));
  }
  saved.set_verify_recompute(policy.verify_recompute);
  for (const SavedTensorOptions::Rule& given : policy.rules) {
    Rule& rule = *saved.add_rules();
    rule.set_tag(RepairUtf8(given.tag));
    rule.set_placement(static_cast<Rule::Placement>(given.placement));
  }

  BuffersConfig& buffers = *config.mutable_buffers();
  for (const MemoryBuffer::Options& buffer : options.buffers.buffers) {
    AddBuffer(buffer, buffers);
  }
  for (const RingMemBuffer::Options& ring : options.buffers.rings) {
    AddBuffer(ring.buffer, buffers).set_ring_size(ring.num_buffers);
  }

  config.mutable_residency()->set_device_budget(
      FormatBytesExactly(options.residency.device_budget));

  TraceConfig& trace = *config.mutable_trace();
  trace.set_path(RepairUtf8(options.trace.path));
  if (!options.trace.path.empty()) {
    trace.set_buffer_size(FormatBytesExactly(options.trace.buffer_size));
  }
  trace.set_nvtx(options.trace.nvtx);
  trace.set_profile_path(RepairUtf8(options.trace.profile_path));

  TransferConfig& transfer = *config.mutable_transfer();
  transfer.set_piece_size(FormatBytesExactly(options.engine.piece_size));
  transfer.set_express_limit(FormatBytesExactly(options.engine.express_limit));
  return config;
}

absl::StatusOr<StartupMemory> MeasureStartup(const RuntimeOptions& options) {
  StartupMemory memory;
  FERRY_ASSIGN_OR_RETURN(memory.buffers,
                         BufferRegistry::Measure(options.buffers));
  if (options.staging.fields.empty()) return memory;
  FERRY_ASSIGN_OR_RETURN(const auto schema,
                         BatchSchema::Create(options.staging.fields));
  memory.slot = schema->slot_bytes();
  const std::optional<size_t> ring =
      CheckedMul(memory.slot, options.staging.slots);
  if (!ring.has_value()) {
    return absl::InvalidArgumentError(absl::StrCat(
        options.staging.slots, " slots of ", FormatBytes(memory.slot),
        " exceed ", FormatBytes(kMaxBytes), "; lower max_elements"));
  }
  memory.staging = *ring;
  return memory;
}

}  // namespace ferry
