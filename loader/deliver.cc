#include "ferry/loader/deliver.h"

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/loader/batch.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry::internal {
namespace {

using Regions = absl::InlinedVector<CopyRegion, 8>;

// For each field its fixed address, or null.
using Targets = absl::InlinedVector<const Tensor*, 8>;

size_t Padded(size_t size) { return RoundUp(size, BatchSchema::kAlignment); }

absl::Status DestinationError(absl::string_view field,
                              absl::string_view problem) {
  return absl::InvalidArgumentError(
      absl::StrCat("the destination of field ", Quote(field), " ", problem));
}

absl::Status CheckDestination(const FieldSpec& field, const Tensor& source,
                              const Tensor& target, const Device& device) {
  if (target.space() != MemorySpace::kDevice) {
    return DestinationError(field.name,
                            absl::StrCat("must be memory of ", device.name()));
  }
  if (target.dtype() != field.dtype || !target.is_contiguous() ||
      target.numel() < source.numel()) {
    return DestinationError(
        field.name,
        absl::StrCat("is ", target.layout().ToString(),
                     ", but must be contiguous ", DTypeName(field.dtype),
                     " with at least ", source.numel(), " elements"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Targets> MatchDestinations(const BatchSchema& schema,
                                          absl::Span<const Tensor> sources,
                                          absl::Span<const Destination> into,
                                          const Device& device) {
  Targets targets(schema.size(), nullptr);
  for (const auto& [name, target] : into) {
    FERRY_ASSIGN_OR_RETURN(const size_t field, schema.IndexOf(name));
    if (targets[field] != nullptr) {
      return DestinationError(name, "is given twice");
    }
    FERRY_RETURN_IF_ERROR(CheckDestination(schema.fields()[field],
                                           sources[field], target, device));
    for (size_t other = 0; other < targets.size(); ++other) {
      if (targets[other] != nullptr &&
          target.data() < targets[other]->data() + sources[other].nbytes() &&
          targets[other]->data() < target.data() + sources[field].nbytes()) {
        return DestinationError(
            name, absl::StrCat("overlaps that of field ",
                               Quote(schema.fields()[other].name)));
      }
    }
    targets[field] = &target;
  }
  return targets;
}

// Makes `consumer` wait for every stream that may still use a fixed address. It
// is then recorded as a user too, so that the next batch and the freeing of
// that memory wait for it.
absl::Status WaitForReaders(const Storage& target, Stream& consumer) {
  FERRY_RETURN_IF_ERROR(consumer.WaitFor(*target.stream()));
  FERRY_ASSIGN_OR_RETURN(const FenceSet readers, target.RecordedUses());
  FERRY_RETURN_IF_ERROR(consumer.WaitFor(readers));
  target.RecordStream(consumer);
  return absl::OkStatus();
}

// Merges the copies of fields that are adjacent in both the source and the
// destination. The padding between them may be overwritten only in `fresh`.
void AddRegion(const CopyRegion& region, const Storage& fresh,
               Regions& regions) {
  if (!regions.empty()) {
    CopyRegion& last = regions.back();
    const size_t distance = Padded(last.size);
    if (last.dst == &fresh && region.dst == &fresh &&
        last.src->data() == region.src->data() &&
        last.src_offset + distance == region.src_offset) {
      last.size = distance + region.size;
      return;
    }
  }
  regions.push_back(region);
}

absl::StatusOr<Fence> CopyRegions(TransferEngine& engine,
                                  const Regions& regions, Stream& consumer) {
  if (regions.empty()) return Fence();
  size_t size = 0;
  for (const CopyRegion& region : regions) size += region.size;
  if (size <= engine.express_limit() ||
      regions[0].src->space() == MemorySpace::kDevice) {
    return engine.Express(regions, consumer);
  }
  FERRY_ASSIGN_OR_RETURN(const Fence writable, consumer.Record());
  FERRY_ASSIGN_OR_RETURN(
      Fence uploaded,
      engine.Bulk(regions, writable, {.urgent = true, .name = "batch"}));
  FERRY_RETURN_IF_ERROR(consumer.WaitFor(uploaded));
  return uploaded;
}

}  // namespace

Tensor EmptyField(const FieldSpec& field) {
  // The dtype has been checked, so this cannot fail.
  return Tensor::View(Storage(), field.dtype, {0}).value_or(Tensor());
}

absl::StatusOr<Batch> Deliver(TransferEngine& engine,
                              const std::shared_ptr<const BatchSchema>& schema,
                              absl::Span<const Tensor> sources,
                              Stream& consumer,
                              absl::Span<const Destination> into) {
  FERRY_ASSIGN_OR_RETURN(
      const Targets targets,
      MatchDestinations(*schema, sources, into, engine.device()));
  size_t fresh_size = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (targets[i] == nullptr) fresh_size += Padded(sources[i].nbytes());
  }
  Storage fresh;
  if (fresh_size > 0) {
    FERRY_ASSIGN_OR_RETURN(fresh,
                           engine.allocator().Allocate(fresh_size, consumer));
  }

  Batch::Tensors tensors;
  tensors.reserve(sources.size());
  Regions regions;
  size_t fresh_offset = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Tensor& source = sources[i];
    if (!source.storage()) {
      tensors.push_back(EmptyField(schema->fields()[i]));
      continue;
    }
    CopyRegion region = {.dst = &fresh,
                         .dst_offset = fresh_offset,
                         .src = &source.storage(),
                         .src_offset = source.offset(),
                         .size = source.nbytes()};
    if (targets[i] == nullptr) {
      fresh_offset += Padded(region.size);
    } else {
      region.dst = &targets[i]->storage();
      region.dst_offset = targets[i]->offset();
      FERRY_RETURN_IF_ERROR(WaitForReaders(*region.dst, consumer));
    }
    FERRY_ASSIGN_OR_RETURN(
        Tensor view,
        Tensor::View(*region.dst, source.layout(), region.dst_offset));
    tensors.push_back(std::move(view));
    if (region.size > 0) AddRegion(region, fresh, regions);
  }
  FERRY_ASSIGN_OR_RETURN(Fence ready, CopyRegions(engine, regions, consumer));
  return Batch(schema, std::move(tensors), std::move(ready));
}

}  // namespace ferry::internal
