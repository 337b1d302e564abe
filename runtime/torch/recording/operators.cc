#include "ferry/runtime/torch/recording/operators.h"

#include <ATen/Context.h>
#include <ATen/core/enum_tag.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace ferry::pytorch {
namespace {

using c10::DispatchKey;

constexpr std::string_view kAten = "aten::";

// Besides these lists, every operator that PyTorch tags as pointwise is pure.
// None of them uses atomics, or breaks ties by chance.
constexpr std::string_view kPlainOperators[] = {"_adaptive_avg_pool2d",
                                                "_fused_rms_norm",
                                                "_log_softmax",
                                                "_prelu_kernel",
                                                "_safe_softmax",
                                                "_softmax",
                                                "_to_copy",
                                                "_weight_norm_interface",
                                                "amax",
                                                "amin",
                                                "avg_pool2d",
                                                "avg_pool3d",
                                                "cat",
                                                "celu",
                                                "clone",
                                                "constant_pad_nd",
                                                "elu",
                                                "embedding",
                                                "flip",
                                                "gather",
                                                "gelu",
                                                "glu",
                                                "hardsigmoid",
                                                "hardswish",
                                                "hardtanh",
                                                "index",
                                                "index_select",
                                                "leaky_relu",
                                                "linalg_vector_norm",
                                                "masked_fill",
                                                "max_pool2d_with_indices",
                                                "mean",
                                                "mish",
                                                "native_dropout",
                                                "native_group_norm",
                                                "native_layer_norm",
                                                "pixel_shuffle",
                                                "pixel_unshuffle",
                                                "reflection_pad1d",
                                                "reflection_pad2d",
                                                "repeat",
                                                "roll",
                                                "rsub",
                                                "softplus",
                                                "stack",
                                                "std",
                                                "sum",
                                                "tril",
                                                "triu",
                                                "upsample_bilinear2d",
                                                "upsample_nearest2d",
                                                "var"};
constexpr std::string_view kProducts[] = {
    "_grouped_mm", "addmm", "baddbmm", "bmm", "convolution", "mm"};
constexpr std::string_view kAttentions[] = {
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu"};
constexpr std::string_view kBatchNorms[] = {"cudnn_batch_norm",
                                            "native_batch_norm"};
constexpr std::string_view kFillers[] = {"bernoulli_", "copy_",    "fill_",
                                         "normal_",    "uniform_", "zero_"};

// Their schemas do not say that they leave the bytes alone.
constexpr std::string_view kViews[] = {
    "_unsafe_view",   "as_strided_",  "detach_",
    "is_same_size",   "lift_fresh",   "record_stream",
    "requires_grad_", "squeeze_",     "t_",
    "transpose_",     "unsafe_split", "unsafe_split_with_sizes",
    "unsqueeze_"};

bool IsAmong(std::string_view name, std::span<const std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

std::optional<size_t> Place(const c10::FunctionSchema& schema,
                            std::string_view argument) {
  return schema.argumentIndexWithName(argument);
}

// Many in-place operators lack the tag that their out-of-place form has.
bool IsPlainOrPointwise(const c10::OperatorHandle& handle,
                        std::string_view name) {
  if (handle.hasTag(at::Tag::nondeterministic_bitwise)) return false;
  if (IsAmong(name, kPlainOperators) || handle.hasTag(at::Tag::pointwise)) {
    return true;
  }
  if (!name.ends_with('_')) return false;
  name.remove_suffix(1);
  const auto functional = c10::Dispatcher::singleton().findSchema(
      {std::string(kAten).append(name), handle.schema().overload_name()});
  return functional.has_value() && IsPlainOrPointwise(*functional, name);
}

Operator Describe(const at::RecordFunction& call) {
  Operator op;
  const std::string_view full = call.name();
  const bool is_aten = full.starts_with(kAten);
  op.name = full.substr(is_aten ? kAten.size() : 0);
  op.signature = c10::get_hash(op.name, std::string(call.overload_name()));
  if (const std::optional<c10::OperatorName> name = call.operator_name()) {
    op.handle = c10::Dispatcher::singleton().findSchema(*name);
  }
  if (!op.handle.has_value()) {
    op.may_write_any = op.spares_weights = true;
    return op;
  }
  const c10::FunctionSchema& schema = op.handle->schema();
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->isWrite()) op.written.push_back(i);
  }
  if (!is_aten) {
    op.may_write_any = op.written.empty();
    op.spares_weights = op.may_write_any && !full.starts_with("c10d::");
    return op;
  }

  const bool composite = op.handle->hasKernelForDispatchKey(
      DispatchKey::CompositeImplicitAutograd);
  const bool aliases = op.written.empty() && !schema.returns().empty() &&
                       schema.returns().front().alias_info() != nullptr;
  // A composite operator such as `to` or `reshape` may copy after all.
  if (IsAmong(op.name, kViews) || (aliases && !composite)) {
    op.kind = Operator::Kind::kView;
    return op;
  }
  const bool attention = IsAmong(op.name, kAttentions);
  const bool batch_norm = IsAmong(op.name, kBatchNorms);
  op.uses_math_settings = IsAmong(op.name, kProducts);
  op.ignores_old_value = IsAmong(op.name, kFillers);
  op.first_result_only = attention || batch_norm;
  op.is_seeded = op.handle->hasTag(at::Tag::nondeterministic_seeded);
  op.has_parts =
      op.name == "clone" || !(op.handle->hasTag(at::Tag::pointwise) ||
                              op.name.ends_with("mm") || op.name == "mean");
  op.dropout = Place(schema, "dropout_p");
  op.generator = Place(schema, "generator");
  op.transposed = Place(schema, "transposed");
  op.training = Place(schema, "training");
  for (const std::string_view name : {"running_mean", "running_var"}) {
    const std::optional<size_t> place = Place(schema, name);
    if (place && op.name.find("backward") == std::string::npos) {
      op.statistics.push_back(*place);
    }
  }
  const bool listed = attention || batch_norm || op.uses_math_settings ||
                      op.ignores_old_value ||
                      IsPlainOrPointwise(*op.handle, op.name);
  if (listed && (op.written.empty() || op.written == std::vector<size_t>{0})) {
    op.kind = Operator::Kind::kPure;
  }
  return op;
}

}  // namespace

bool Operator::Delegates(c10::DeviceType device) const {
  if (!handle.has_value()) return false;
  const bool cuda = device == c10::kCUDA;
  const bool cpu = device == c10::kCPU;
  if (handle->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
      !handle->hasKernelForDispatchKey(cuda  ? DispatchKey::CUDA
                                       : cpu ? DispatchKey::CPU
                                             : DispatchKey::PrivateUse1)) {
    return true;
  }
  // Autocast's kernel casts the arguments, and calls the operator again.
  const DispatchKey autocast = cuda  ? DispatchKey::AutocastCUDA
                               : cpu ? DispatchKey::AutocastCPU
                                     : DispatchKey::AutocastPrivateUse1;
  return !c10::impl::tls_is_dispatch_key_excluded(autocast) &&
         handle->hasKernelForDispatchKey(autocast);
}

bool Operator::CanReplay(c10::ArrayRef<const c10::IValue> arguments) const {
  if (kind != Kind::kPure) return false;
  // A transposed convolution may use atomics. cuDNN's benchmark is made on each
  // thread, and backward's could pick another algorithm.
  return !transposed.has_value() || (!arguments[*transposed].toBool() &&
                                     !(at::globalContext().benchmarkCuDNN() &&
                                       arguments.front().toTensor().is_cuda()));
}

bool Operator::DrawsRandom(c10::ArrayRef<const c10::IValue> arguments) const {
  return is_seeded && (!dropout || arguments[*dropout].toDouble() != 0);
}

const Operator& Classify(const at::RecordFunction& call, Operator& other) {
  // The name of an operator lies in its schema, so its address tells overloads
  // apart.
  const char* name = call.name();
  if (!std::string_view(name).starts_with(kAten)) return other = Describe(call);
  thread_local ska::flat_hash_map<const char*, const Operator*> cached;
  if (const auto found = cached.find(name); found != cached.end()) {
    return *found->second;
  }
  other = Describe(call);
  if (!other.handle.has_value()) return other;
  // Never destroyed, because recorded operations may outlive any thread.
  static auto* const mutex = new std::mutex;
  static auto* const known = new std::map<const char*, Operator>;
  const std::lock_guard lock(*mutex);
  return *(cached[name] = &known->try_emplace(name, other).first->second);
}

uint64_t MathSettings() {
  using at::Float32Backend;
  using at::Float32Op;
  at::Context& context = at::globalContext();
  uint64_t settings = 0;
  const auto add = [&](auto value) {
    settings = 8 * settings + static_cast<uint64_t>(value);
  };
  for (const auto backend : {Float32Backend::CUDA, Float32Backend::MKLDNN}) {
    add(context.float32Precision(backend, Float32Op::MATMUL));
    add(context.float32Precision(backend, Float32Op::CONV));
  }
  add(context.allowFP16ReductionCuBLAS());
  add(context.allowBF16ReductionCuBLAS());
  add(context.allowFP16AccumulationCuBLAS());
  add(context.userEnabledCuDNN());
  add(context.userEnabledMkldnn());
  add(context.benchmarkCuDNN());
  add(context.deterministicCuDNN());
  add(context.deterministicAlgorithms());
  return settings;
}

}  // namespace ferry::pytorch
