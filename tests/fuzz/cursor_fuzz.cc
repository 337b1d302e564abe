#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/batching/plan_checks.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/cursor.h"
#include "ferry/tests/fuzz/target.h"

namespace ferry::fuzz {
namespace {

using internal::CheckBatchPlan;
using internal::CheckBatchSize;
using internal::CheckResumable;

LoaderCursor Ordinary() {
  return {.position = {1000, 2, 3, 4096},
          .batch_size = {1024, 128, 0},
          .plan = {.world_size = 8},
          .data_name = "train_*.bin",
          .data_shards = 10,
          .data_tokens = 1 << 30,
          .data_fingerprint = 0x1234};
}

// Few mutations get past the checksum, so the input also stands for fields.
LoaderCursor WithFieldsFrom(absl::string_view input) {
  std::array<uint64_t, 8> numbers = {};
  input.copy(reinterpret_cast<char*>(numbers.data()), sizeof(numbers));
  LoaderCursor cursor = Ordinary();
  cursor.position.shard = numbers[0];
  cursor.position.offset = numbers[1];
  cursor.batch_size = {numbers[2], numbers[3], numbers[4]};
  cursor.plan.world_size = static_cast<int>(numbers[5]);
  if (numbers[6] % 2 != 0) cursor.plan.rule = BatchRule::kDocumentAligned;
  if (numbers[6] % 3 != 0)
    cursor.plan.bos_token = static_cast<int32_t>(numbers[6] >> 32);
  if (numbers[6] % 5 != 0) cursor.plan.shuffle_seed = numbers[6];
  cursor.plan.shuffle_block = numbers[7];
  return cursor;
}

absl::Status Check(const LoaderCursor& cursor) {
  FERRY_ASSIGN_OR_RETURN(const LoaderCursor back,
                         ParseCursor(SerializeCursor(cursor)));
  FERRY_PROMISE(back.position == cursor.position && back.plan == cursor.plan &&
                back.batch_size == cursor.batch_size);
  absl::Status status = CheckBatchPlan(cursor.plan);
  if (status.ok()) status = CheckBatchSize(cursor.batch_size, cursor.plan);
  for (const absl::Status& one : {status, CheckResumable(cursor, Ordinary())}) {
    if (!one.ok()) FERRY_RETURN_IF_ERROR(Refused(one).status());
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> ValidInputs() {
  LoaderCursor shuffled = Ordinary();
  shuffled.plan = {.rule = BatchRule::kDocumentAligned,
                   .bos_token = 50256,
                   .shuffle_seed = 7,
                   .shuffle_block = 512};
  LoaderCursor other_data = Ordinary();
  other_data.data_fingerprint = 1;
  return {SerializeCursor(Ordinary()), SerializeCursor(shuffled),
          SerializeCursor(other_data)};
}

Verdict Try(absl::string_view input) {
  FERRY_RETURN_IF_ERROR(Check(WithFieldsFrom(input)));
  const absl::StatusOr<LoaderCursor> cursor = ParseCursor(input);
  if (!cursor.ok()) return Refused(cursor.status());
  FERRY_RETURN_IF_ERROR(Check(*cursor));
  return true;
}

}  // namespace ferry::fuzz
