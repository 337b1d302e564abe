#include "ferry/loader/batching/plan_checks.h"

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/quote.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

template <typename T>
std::string Show(const T& value) {
  return absl::StrCat(value);
}
template <typename T>
std::string Show(const std::optional<T>& value) {
  return value ? absl::StrCat(*value) : "none";
}
std::string Show(bool value) { return value ? "true" : "false"; }
std::string Show(BatchRule rule) {
  return rule == BatchRule::kContiguous ? "contiguous" : "document-aligned";
}

template <typename T>
absl::Status CheckSame(absl::string_view what, const T& saved,
                       const T& current) {
  if (saved == current) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("the cursor was saved with ", what, " ", Show(saved),
                   ", but this loader has ", what, " ", Show(current),
                   "; resume as it was saved, or start without a cursor"));
}

std::string DescribeData(const LoaderCursor& cursor) {
  return absl::StrCat(
      Quote(cursor.data_name, /*longest=*/300), " (", cursor.data_shards,
      " shards, ", cursor.data_tokens, " tokens, fingerprint ",
      absl::Hex(cursor.data_fingerprint, absl::kZeroPad16), ")");
}

}  // namespace

absl::Status CheckBatchPlan(const BatchPlan& plan) {
  if (plan.rule > BatchRule::kDocumentAligned) {
    return absl::InvalidArgumentError(absl::StrCat(
        "there is no batch rule number ", static_cast<int>(plan.rule)));
  }
  if (plan.world_size < 1 || plan.world_size > BatchPlan::kMaxWorldSize) {
    return absl::InvalidArgumentError(
        absl::StrCat("world_size is ", plan.world_size, "; give from 1 to ",
                     BatchPlan::kMaxWorldSize));
  }
  if (plan.rank < 0 || plan.rank >= plan.world_size) {
    return absl::InvalidArgumentError(absl::StrCat(
        "rank is ", plan.rank, ", but with world_size ", plan.world_size,
        " it is from 0 to ", plan.world_size - 1));
  }
  if (plan.bos_token.value_or(0) < 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "bos_token is ", *plan.bos_token, ", but tokens are not negative"));
  }
  if (!plan.bos_token && (plan.rule == BatchRule::kDocumentAligned ||
                          plan.merge_excess_documents)) {
    return absl::InvalidArgumentError(
        "document-aligned batches and merge_excess_documents need bos_token, "
        "the token that starts each document (50256 for GPT-2)");
  }
  if (plan.shuffle_block != 0 && !plan.shuffle_seed) {
    return absl::InvalidArgumentError(
        "shuffle_block is set, but nothing is shuffled without shuffle_seed");
  }
  if (plan.shuffle_block > kMaxBytes) {
    return absl::InvalidArgumentError(absl::StrCat(
        "shuffle_block is ", plan.shuffle_block, "; the limit is ", kMaxBytes));
  }
  return absl::OkStatus();
}

absl::Status CheckBatchSize(const BatchSize& size, const BatchPlan& plan) {
  if (size.tokens < 1 || size.tokens > BatchSize::kMaxTokens) {
    return absl::InvalidArgumentError(
        absl::StrCat("the batch size is ", size.tokens,
                     " tokens; give from 1 to ", BatchSize::kMaxTokens));
  }
  if (plan.rule == BatchRule::kContiguous && size.sequence_length != 0 &&
      size.tokens % size.sequence_length != 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("the batch size of ", size.tokens,
                     " tokens must be a multiple of sequence_length, ",
                     size.sequence_length));
  }
  if (size.cum_seqlens_rows != 0 && !plan.bos_token) {
    return absl::InvalidArgumentError(
        "cum_seqlens_rows is set, but there is no cum_seqlens without "
        "bos_token");
  }
  if (size.cum_seqlens_rows == 1) {
    return absl::InvalidArgumentError(
        "cum_seqlens has 1 row, but even one document takes 2");
  }
  return absl::OkStatus();
}

absl::Status CheckResumable(const LoaderCursor& saved,
                            const LoaderCursor& current) {
  if (saved.data_shards != current.data_shards ||
      saved.data_tokens != current.data_tokens ||
      saved.data_fingerprint != current.data_fingerprint) {
    return absl::FailedPreconditionError(absl::StrCat(
        "the cursor is for other data: it was saved on ", DescribeData(saved),
        ", but this loader reads ", DescribeData(current),
        "; give it the same files, or start without a cursor"));
  }
  const BatchPlan& then = saved.plan;
  const BatchPlan& now = current.plan;
  FERRY_RETURN_IF_ERROR(
      CheckSame("world size", then.world_size, now.world_size));
  FERRY_RETURN_IF_ERROR(CheckSame("batch rule", then.rule, now.rule));
  FERRY_RETURN_IF_ERROR(CheckSame("bos_token", then.bos_token, now.bos_token));
  FERRY_RETURN_IF_ERROR(CheckSame("merge_excess_documents",
                                  then.merge_excess_documents,
                                  now.merge_excess_documents));
  FERRY_RETURN_IF_ERROR(
      CheckSame("shuffle_seed", then.shuffle_seed, now.shuffle_seed));
  // A block size that was left open is taken from the cursor.
  if (now.shuffle_block != 0) {
    FERRY_RETURN_IF_ERROR(
        CheckSame("shuffle_block", then.shuffle_block, now.shuffle_block));
  }
  if (saved.position.shard >= saved.data_shards ||
      saved.position.offset > saved.data_tokens ||
      then.shuffle_seed.has_value() != (then.shuffle_block != 0)) {
    return absl::DataLossError(
        absl::StrCat("the cursor is damaged: it points at token ",
                     saved.position.offset, " of shard ", saved.position.shard,
                     ", in blocks of ", then.shuffle_block));
  }
  FERRY_RETURN_IF_ERROR(
      Annotate(CheckBatchPlan(then), "the cursor is damaged"));
  return Annotate(CheckBatchSize(saved.batch_size, then),
                  "the cursor is damaged");
}

}  // namespace ferry::internal
