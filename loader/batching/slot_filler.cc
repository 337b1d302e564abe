#include "ferry/loader/batching/slot_filler.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/batching/batch_cutter.h"
#include "ferry/loader/batching/plan_checks.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/loader/token_fields.h"
#include "ferry/loader/token_source.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {
namespace {

absl::Status CheckField(const BatchSchema& schema, absl::string_view name,
                        size_t elements, bool may_be_wide) {
  const absl::StatusOr<size_t> index = schema.IndexOf(name);
  if (!index.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "a token loader needs more fields: ", index.status().message()));
  }
  const FieldSpec& field = schema.fields()[*index];
  if (field.dtype != DType::kInt32 &&
      !(may_be_wide && field.dtype == DType::kInt64)) {
    return absl::InvalidArgumentError(
        absl::StrCat("field ", Quote(name), " is ", DTypeName(field.dtype),
                     ", but a token loader writes ",
                     may_be_wide ? "int32 or int64" : "int32",
                     "; change loader.fields.dtype"));
  }
  if (elements > field.max_elements) {
    return absl::InvalidArgumentError(
        absl::StrCat("field ", Quote(name), " has ", elements,
                     " elements, but its slot holds ", field.max_elements,
                     "; raise loader.fields.max_elements"));
  }
  return absl::OkStatus();
}

const FieldSpec& FieldNamed(const BatchSchema& schema, absl::string_view name) {
  return schema.fields()[*schema.Find(name)];
}

absl::StatusOr<BatchBuffers> ShapeFields(const BatchSchema& schema,
                                         const BatchPlan& plan,
                                         const BatchSize& size,
                                         PinnedStaging::Slot& slot) {
  Dims shape = {static_cast<int64_t>(size.tokens)};
  if (plan.rule == BatchRule::kContiguous && size.sequence_length != 0) {
    const auto length = static_cast<int64_t>(size.sequence_length);
    shape = {shape[0] / length, length};
  }
  BatchBuffers buffers;
  for (const auto& [name, buffer] : {std::pair(kInputsField, &buffers.inputs),
                                     {kTargetsField, &buffers.targets}}) {
    const DType dtype = FieldNamed(schema, name).dtype;
    FERRY_ASSIGN_OR_RETURN(buffer->data, slot.Resize(name, dtype, shape));
    buffer->wide = dtype == DType::kInt64;
  }
  if (plan.bos_token) {
    const size_t rows = size.cum_seqlens_rows != 0
                            ? size.cum_seqlens_rows
                            : FieldNamed(schema, kCumSeqlensField).max_elements;
    FERRY_ASSIGN_OR_RETURN(
        buffers.cum_seqlens,
        slot.Resize<int32_t>(kCumSeqlensField, {static_cast<int64_t>(rows)}));
  }
  return buffers;
}

}  // namespace

absl::Status CheckTokenFields(const BatchSchema& schema, const BatchPlan& plan,
                              const BatchSize& size) {
  FERRY_RETURN_IF_ERROR(CheckBatchSize(size, plan));
  FERRY_RETURN_IF_ERROR(CheckField(schema, kInputsField, size.tokens, true));
  FERRY_RETURN_IF_ERROR(CheckField(schema, kTargetsField, size.tokens, true));
  if (!plan.bos_token) return absl::OkStatus();
  return CheckField(schema, kCumSeqlensField,
                    size.cum_seqlens_rows != 0 ? size.cum_seqlens_rows : 2,
                    false);
}

SlotFiller::SlotFiller(std::shared_ptr<const TokenSource> source,
                       uint64_t epochs, int rank, Derive derive)
    : cutter_(std::move(source), epochs),
      rank_(rank),
      derive_(std::move(derive)) {}

absl::StatusOr<std::optional<BatchPosition>> SlotFiller::Fill(
    const BatchSchema& schema, BatchPlan plan, const BatchSize& size,
    const BatchPosition& from, PinnedStaging::Slot& slot) {
  plan.rank = rank_;
  FERRY_ASSIGN_OR_RETURN(const BatchBuffers buffers,
                         ShapeFields(schema, plan, size, slot));
  absl::StatusOr<std::optional<BatchPosition>> end =
      cutter_.Cut(plan, size, from, buffers);
  if (end.ok() && end->has_value() && derive_) {
    if (const absl::Status status = derive_(slot, from.batches); !status.ok()) {
      end = Annotate(
          status, absl::StrCat("deriving the fields of batch ", from.batches));
    }
  }
  if (absl::IsOutOfRange(end.status())) {
    return absl::InvalidArgumentError(end.status().message());
  }
  return end;
}

}  // namespace ferry::internal
