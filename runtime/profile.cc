#include "ferry/runtime/profile.h"

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/dtype.h"
#include "ferry/runtime/config.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/proto/profile.pb.h"

namespace ferry::internal {
namespace {

using Event = RuntimeProfile::Event;
using EventKind = StepProfile::EventKind;
using Rule = SavedTensorsConfig::Rule;

constexpr uint32_t kVersion = 1;

static_assert(static_cast<int>(EventKind::kSave) == Event::SAVE &&
              static_cast<int>(EventKind::kUse) == Event::USE &&
              static_cast<int>(EventKind::kRelease) == Event::RELEASE &&
              static_cast<int>(EventKind::kDeclare) == Event::DECLARE &&
              static_cast<int>(EventKind::kForget) == Event::FORGET);

absl::StatusOr<StepProfile> ToStep(const RuntimeProfile& profile) {
  StepProfile step;
  for (const RuntimeProfile::Item& item : profile.items()) {
    FERRY_ASSIGN_OR_RETURN(const DType dtype, ParseDType(item.dtype()));
    if (!Rule::Placement_IsValid(item.placement())) {
      return absl::InvalidArgumentError(absl::StrCat(
          "item ", step.items.size(), " has an unknown placement"));
    }
    step.items.push_back({.size = item.size(),
                          .span_offset = item.span_offset(),
                          .span_size = item.span_size(),
                          .coded_size = item.coded_size(),
                          .dtype = dtype,
                          .placement = static_cast<Placement>(item.placement()),
                          .held = item.held(),
                          .let_go = item.let_go()});
  }
  const auto add = [&](const RuntimeProfile::Recipe& recipe) -> auto& {
    return step.recipes.emplace_back(StepProfile::Recipe{
        .inputs = {recipe.inputs().begin(), recipe.inputs().end()},
        .outputs = {recipe.outputs().begin(), recipe.outputs().end()},
        .nanos = recipe.nanos()});
  };
  for (const RuntimeProfile::Recipe& recipe : profile.recipes()) add(recipe);
  for (const RuntimeProfile::Operation& operation : profile.operations()) {
    StepProfile::Recipe& recipe = add(operation.recipe());
    recipe.is_operation = true;
    recipe.position = operation.position();
    recipe.in_place = operation.in_place();
    recipe.name = operation.name();
  }
  if (profile.has_pinned_limit()) step.pinned_limit = profile.pinned_limit();
  if (profile.has_memory_limit()) step.memory_limit = profile.memory_limit();
  for (const Event& event : profile.events()) {
    if (!Event::Kind_IsValid(event.kind())) {
      return absl::InvalidArgumentError(
          absl::StrCat("event ", step.events.size(), " has an unknown kind"));
    }
    step.events.push_back({.kind = static_cast<EventKind>(event.kind()),
                           .index = event.index(),
                           .compute_nanos = event.compute_nanos()});
    if (profile.has_memory_limit()) {
      step.memory.push_back({event.other_bytes(), event.growth_bytes()});
    }
  }
  step.rates = {.upload = profile.rates().upload(),
                .download = profile.rates().download(),
                .encode = profile.rates().encode(),
                .decode = profile.rates().decode()};
  FERRY_RETURN_IF_ERROR(step.Validate());
  return step;
}

}  // namespace

std::string SerializeProfile(const Recording& recording) {
  RuntimeProfile profile;
  profile.set_version(kVersion);
  profile.set_device(recording.device);
  *profile.mutable_config() = ConfigFromOptions(recording.options);
  // Where this run wrote its files says nothing about the next.
  profile.mutable_config()->clear_trace();
  const StepProfile& step = recording.step;
  for (const StepProfile::Item& item : step.items) {
    RuntimeProfile::Item& entry = *profile.add_items();
    entry.set_size(item.size);
    entry.set_span_offset(item.span_offset);
    entry.set_span_size(item.span_size);
    entry.set_coded_size(item.coded_size);
    entry.set_dtype(std::string(DTypeName(item.dtype)));
    entry.set_placement(static_cast<Rule::Placement>(item.placement));
    entry.set_held(item.held);
    entry.set_let_go(item.let_go);
  }
  for (const StepProfile::Recipe& recipe : step.recipes) {
    RuntimeProfile::Operation* operation = nullptr;
    if (recipe.is_operation) {
      if (recipe.outputs.empty()) continue;
      operation = profile.add_operations();
      operation->set_position(recipe.position);
      operation->set_in_place(recipe.in_place);
      operation->set_name(RepairUtf8(recipe.name));
    }
    RuntimeProfile::Recipe& entry = operation != nullptr
                                        ? *operation->mutable_recipe()
                                        : *profile.add_recipes();
    entry.mutable_inputs()->Add(recipe.inputs.begin(), recipe.inputs.end());
    entry.mutable_outputs()->Add(recipe.outputs.begin(), recipe.outputs.end());
    entry.set_nanos(recipe.nanos);
  }
  for (const StepProfile::Event& event : step.events) {
    Event& entry = *profile.add_events();
    entry.set_kind(static_cast<Event::Kind>(event.kind));
    entry.set_index(event.index);
    entry.set_compute_nanos(event.compute_nanos);
    if (step.memory.empty()) continue;
    const StepProfile::Memory& memory = step.memory[profile.events_size() - 1];
    entry.set_other_bytes(memory.other);
    entry.set_growth_bytes(memory.growth);
  }
  if (step.pinned_limit != kUnlimited) {
    profile.set_pinned_limit(step.pinned_limit);
  }
  if (step.memory_limit != kUnlimited) {
    profile.set_memory_limit(step.memory_limit);
  }
  RuntimeProfile::Rates& rates = *profile.mutable_rates();
  rates.set_upload(step.rates.upload);
  rates.set_download(step.rates.download);
  rates.set_encode(step.rates.encode);
  rates.set_decode(step.rates.decode);
  return profile.SerializeAsString();
}

absl::StatusOr<Recording> ParseProfile(absl::string_view content,
                                       absl::string_view source) {
  RuntimeProfile profile;
  const ReadOptions read_options{.skip_unknown_fields = true};
  FERRY_RETURN_IF_ERROR(
      ReadMessage(content, source, profile, read_options).status());
  if (profile.version() > kVersion) {
    return absl::InvalidArgumentError(absl::StrCat(
        source, " is a profile of version ", profile.version(),
        ", but this Ferry reads version ", kVersion, "; use a later Ferry"));
  }
  if (profile.version() == 0 || !profile.has_rates()) {
    return absl::InvalidArgumentError(
        absl::StrCat(source,
                     " is not a whole profile; record one by setting "
                     "trace.profile_path in a run's config"));
  }
  const absl::StatusOr<StepProfile> step = ToStep(profile);
  FERRY_RETURN_IF_ERROR(Annotate(step.status(), source));
  profile.mutable_config()->DiscardUnknownFields();
  const absl::StatusOr<RuntimeOptions> options =
      OptionsFromConfig(profile.config());
  FERRY_RETURN_IF_ERROR(Annotate(options.status(), source));
  return Recording{*step, profile.device(), *options};
}

}  // namespace ferry::internal
