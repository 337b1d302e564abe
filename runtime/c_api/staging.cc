#include "ferry/runtime/c_api/staging.h"

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/loader/pinned_staging.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/staging_handles.h"
#include "ferry/runtime/runtime.h"

namespace ferry::c_api {

FerryError* ToBatch(absl::StatusOr<Batch> batch, FerryBatch** out) {
  if (!batch.ok()) return ToError(batch.status());
  auto* handle = new FerryBatch{*std::move(batch)};
  for (const Tensor& tensor : handle->batch.tensors()) {
    handle->tensors.push_back({tensor});
  }
  *out = handle;
  return nullptr;
}

std::vector<Destination> ToDestinations(const FerryDestination* into,
                                        size_t count) {
  std::vector<Destination> destinations;
  destinations.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    destinations.push_back({into[i].field, into[i].tensor->tensor});
  }
  return destinations;
}

}  // namespace ferry::c_api

using ferry::c_api::ToDType;
using ferry::c_api::ToError;
using ferry::c_api::ToHandle;

FerryError* FerryStagingCreate(FerryRuntime* runtime,
                               const FerryFieldSpec* fields, size_t field_count,
                               int slots, FerryStaging** out) {
  ferry::PinnedStaging::Options options = runtime->runtime->options().staging;
  if (field_count == 0 && slots == 0) {
    FERRY_C_ASSIGN_OR_RETURN(ferry::PinnedStaging * own,
                             runtime->runtime->staging());
    *out = new FerryStaging{{runtime->runtime, own}};
    return nullptr;
  }
  if (slots != 0) options.slots = slots;
  if (field_count != 0) options.fields.clear();
  for (size_t i = 0; i < field_count; ++i) {
    FERRY_C_ASSIGN_OR_RETURN(const ferry::DType dtype,
                             ToDType(fields[i].dtype));
    options.fields.push_back({fields[i].name, dtype, fields[i].max_elements});
  }
  return ToHandle(runtime->runtime->NewStaging(options), out);
}

void FerryStagingDestroy(FerryStaging* staging) { delete staging; }

size_t FerryStagingFieldCount(const FerryStaging* staging) {
  return staging->staging->schema().size();
}

FerryFieldSpec FerryStagingField(const FerryStaging* staging, size_t index) {
  const ferry::FieldSpec& field = staging->staging->schema().fields()[index];
  return {field.name.c_str(), static_cast<FerryDType>(field.dtype),
          field.max_elements};
}

FerryError* FerryStagingUpload(FerryStaging* staging,
                               const FerryHostField* fields, size_t field_count,
                               FerryStream* consumer,
                               const FerryDestination* into, size_t into_count,
                               FerryBatch** out) {
  absl::InlinedVector<ferry::HostField, 8> host;
  for (size_t i = 0; i < field_count; ++i) {
    const FerryHostField& field = fields[i];
    FERRY_C_ASSIGN_OR_RETURN(const ferry::DType dtype, ToDType(field.dtype));
    if (field.rank > ferry::Layout::kMaxRank) {
      return ToError(absl::InvalidArgumentError(absl::StrCat(
          "field \"", field.name, "\" has ", field.rank,
          " dimensions, and the limit is ", ferry::Layout::kMaxRank)));
    }
    host.push_back({field.name, dtype, field.data,
                    ferry::Dims(field.shape, field.shape + field.rank)});
  }
  return ferry::c_api::ToBatch(
      staging->staging->Upload(host, *consumer->stream,
                               ferry::c_api::ToDestinations(into, into_count)),
      out);
}

size_t FerryBatchFieldCount(const FerryBatch* batch) {
  return batch->tensors.size();
}

const FerryTensor* FerryBatchTensor(const FerryBatch* batch, size_t index) {
  return index < batch->tensors.size() ? &batch->tensors[index] : nullptr;
}

FerryError* FerryBatchUseOn(const FerryBatch* batch, FerryStream* reader) {
  return ToError(batch->batch.UseOn(*reader->stream));
}

void FerryBatchDestroy(FerryBatch* batch) { delete batch; }
