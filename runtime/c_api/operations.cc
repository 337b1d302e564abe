#include "ferry/runtime/c_api/operations.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "ferry/autograd_hooks/raw_saves.h"
#include "ferry/autograd_hooks/tape.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/runtime/c_api/handles.h"
#include "ferry/runtime/c_api/saved_handles.h"

struct FerryTape {
  ferry::internal::Tape tape;
};

namespace ferry::c_api {
namespace {

using internal::Operand;
using Operands = absl::InlinedVector<Operand, 4>;

absl::StatusOr<Operands> ToOperands(const FerryOperand* given, size_t count) {
  Operands operands;
  for (const FerryOperand& operand : absl::MakeSpan(given, count)) {
    if (operand.identity == 0 || operand.data == nullptr || operand.size == 0 ||
        operand.size > kMaxBytes) {
      return absl::InvalidArgumentError(
          "an operand must have an identity, an address and a size");
    }
    FERRY_ASSIGN_OR_RETURN(const DType dtype, ToDType(operand.dtype));
    operands.push_back(
        {operand.identity, operand.data, operand.size, dtype, operand.context});
  }
  return operands;
}

}  // namespace
}  // namespace ferry::c_api

using ferry::c_api::ToError;
using ferry::c_api::ToOperands;

void FerrySavedTensorsSetGauge(FerrySavedTensors* policy,
                               FerryMemoryReading (*read)(void* context),
                               FerryOwner state) {
  policy->policy->SetGauge(
      [read, state = std::make_shared<ferry::c_api::ForeignOwner>(state)] {
        const FerryMemoryReading now = read(state->get().context);
        return ferry::MemoryReading{
            now.in_use,         now.peak_in_use,  now.allocated_total,
            now.reserved,       now.fragmented,   now.usable_share,
            now.includes_saved, now.disturbances, now.retries};
      });
}

FerryError* FerrySavedTensorsRoom(FerrySavedTensors* policy, size_t* room) {
  const absl::StatusOr<size_t> found =
      ferry::internal::RawSaves::Room(*policy->policy);
  if (found.ok()) *room = *found;
  return ferry::c_api::ToError(found.status());
}

void FerrySavedTensorsEndBackward(FerrySavedTensors* policy) {
  ferry::internal::RawSaves::EndBackward(*policy->policy);
}

FerryTape* FerryTapeCreate(FerrySavedTensors* policy,
                           FerryOwner (*lend)(void* context)) {
  const ferry::SavedTensors::Options& options = policy->policy->options();
  if (!options.memory_limit.is_set() &&
      (options.recompute != ferry::RecomputeMode::kAuto ||
       options.device_budget == ferry::kUnlimited)) {
    return nullptr;
  }
  const auto lender = [lend](const ferry::internal::Operand& operand) {
    return ferry::c_api::ToLoan(lend(operand.context), operand.data,
                                operand.size);
  };
  return new FerryTape{{*policy->policy, lender}};
}

void FerryTapeDestroy(FerryTape* tape) { delete tape; }

FerryInterests FerryTapeInterests(const FerryTape* tape) {
  const auto [operations, samples] = tape->tape.interests();
  return {operations, samples};
}

void FerryTapeSetName(FerryTape* tape, const char* name, bool starts_block) {
  tape->tape.SetName(name, starts_block);
}

void FerryTapeEndChains(FerryTape* tape) { tape->tape.EndChains(); }

FerryError* FerryTapeBegin(FerryTape* tape, uint64_t signature, bool replayable,
                           FerryStream* stream, uint64_t* site) {
  FERRY_C_ASSIGN_OR_RETURN(
      *site, tape->tape.Begin(signature, replayable, *stream->stream));
  return nullptr;
}

FerryError* FerryTapeOverwrite(FerryTape* tape, const FerryOperand* operand,
                               bool as_input, FerryStream* stream) {
  FERRY_C_ASSIGN_OR_RETURN(const auto operands, ToOperands(operand, 1));
  return ToError(
      tape->tape.Overwrite(operands.front(), as_input, *stream->stream));
}

FerryError* FerryTapeReport(FerryTape* tape, const FerryOperation* operation,
                            FerryStream* stream) {
  ferry::RecomputeFunction function =
      ferry::c_api::ToFunction(operation->function, operation->state);
  FERRY_C_ASSIGN_OR_RETURN(
      const auto inputs, ToOperands(operation->inputs, operation->input_count));
  FERRY_C_ASSIGN_OR_RETURN(
      const auto outputs,
      ToOperands(operation->outputs, operation->output_count));
  if (outputs.empty() || (operation->in_place && inputs.empty())) {
    return ToError(absl::InvalidArgumentError(
        "an operation needs an output, and one in place needs an input too"));
  }
  return ToError(tape->tape.Report({operation->name, inputs, outputs,
                                    operation->in_place, std::move(function)},
                                   *stream->stream));
}

FerryError* FerryTapePoll(FerryTape* tape, FerryStream* stream) {
  return ToError(tape->tape.Poll(*stream->stream));
}

void FerryTapeRefute(FerryTape* tape, uint64_t site, const char* reason) {
  tape->tape.Refute(site, reason);
}

void FerryTapeSample(FerryTape* tape) { tape->tape.Sample(); }
