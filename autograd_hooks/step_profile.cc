#include "ferry/autograd_hooks/step_profile.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry {
namespace {

// Limits under which no sum of times or sizes overflows.
constexpr int64_t kMaxNanos = int64_t{1} << 40;  // 18 minutes.
constexpr double kMinRate = 1e6;
constexpr double kMaxRate = 1e18;

absl::Status Bad(absl::string_view what, size_t index, absl::string_view why) {
  return absl::InvalidArgumentError(
      absl::StrCat("the profile's ", what, " ", index, " ", why));
}

absl::Status ValidateItems(const StepProfile& profile) {
  size_t total = 0;
  for (size_t i = 0; i < profile.items.size(); ++i) {
    const StepProfile::Item& item = profile.items[i];
    total = CheckedAdd(total, item.size).value_or(kUnlimited);
    if (total > kMaxBytes || item.coded_size > kMaxBytes) {
      return Bad("item", i, "brings the step to more than 1 PiB");
    }
    if (item.span_offset > item.size ||
        item.span_size > item.size - item.span_offset) {
      return Bad("item", i, "has a span that lies outside it");
    }
    if (static_cast<int>(item.dtype) >= kDTypeCount ||
        item.placement > Placement::kExclude) {
      return Bad("item", i, "has an unknown dtype or placement");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateRecipes(const StepProfile& profile) {
  for (size_t i = 0; i < profile.recipes.size(); ++i) {
    const StepProfile::Recipe& recipe = profile.recipes[i];
    if (recipe.is_operation && (recipe.position > profile.events.size() ||
                                (recipe.in_place && recipe.inputs.empty()))) {
      return Bad("recipe", i, "is an operation that cannot have run");
    }
    const StepProfile::Recipe& before = profile.recipes[i > 0 ? i - 1 : 0];
    if (before.is_operation &&
        (!recipe.is_operation || recipe.position < before.position)) {
      return Bad("recipe", i, "is out of order");
    }
  }
  // Items that an earlier recipe names. None is made later, so no recipe can
  // come to depend on itself.
  std::vector<bool> named(profile.items.size());
  for (const uint32_t i : profile.RecipesInOrder()) {
    const StepProfile::Recipe& recipe = profile.recipes[i];
    if (recipe.nanos < 0 || recipe.nanos > kMaxNanos) {
      return Bad("recipe", i, "has an impossible time");
    }
    for (const uint32_t input : recipe.inputs) {
      if (input >= named.size()) return Bad("recipe", i, "reads no such item");
      named[input] = true;
    }
    for (const uint32_t output : recipe.outputs) {
      if (output >= named.size() || named[output]) {
        return Bad("recipe", i, "makes no such item, or one that exists");
      }
      named[output] = true;
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateEvents(const StepProfile& profile) {
  using Kind = StepProfile::EventKind;
  std::vector<size_t> handles(profile.items.size());
  std::vector<bool> forgotten;  // One for each recipe declared so far.
  for (size_t i = 0; i < profile.events.size(); ++i) {
    const auto [kind, index, nanos] = profile.events[i];
    if (!profile.memory.empty() &&
        (i >= profile.memory.size() || profile.memory[i].other > kMaxBytes ||
         profile.memory[i].growth > kMaxBytes)) {
      return Bad("event", i, "has an impossible amount of memory in use");
    }
    if (nanos < 0 || nanos > kMaxNanos) {
      return Bad("event", i, "has an impossible time");
    }
    if (kind == Kind::kDeclare) {
      if (index != forgotten.size() || index >= profile.recipes.size() ||
          profile.recipes[index].is_operation) {
        return Bad("event", i, "declares a recipe out of turn");
      }
      forgotten.push_back(false);
    } else if (kind == Kind::kForget) {
      if (index >= forgotten.size() || forgotten[index]) {
        return Bad("event", i, "drops a recipe that is not held");
      }
      forgotten[index] = true;
    } else if (kind > Kind::kForget || index >= handles.size()) {
      return Bad("event", i, "has an unknown kind or item");
    } else if (kind == Kind::kSave) {
      ++handles[index];
    } else if (handles[index] == 0) {
      return Bad("event", i, "names an item that is not saved");
    } else if (kind == Kind::kRelease) {
      --handles[index];
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string Recomputed::Generalize(absl::string_view name) {
  const size_t end = std::min(name.find(": "), name.size());
  std::vector<absl::string_view> parts =
      absl::StrSplit(name.substr(0, end), '.');
  for (absl::string_view& part : parts) {
    if (!part.empty() && std::ranges::all_of(part, absl::ascii_isdigit)) {
      part = "*";
    }
  }
  return absl::StrCat(absl::StrJoin(parts, "."), name.substr(end));
}

std::vector<uint32_t> StepProfile::RecipesInOrder() const {
  const auto declared = static_cast<uint32_t>(
      std::ranges::find_if(recipes, &Recipe::is_operation) - recipes.begin());
  std::vector<uint32_t> order;
  order.reserve(recipes.size());
  uint32_t function = 0;
  uint32_t operation = declared;
  for (size_t i = 0; i < events.size(); ++i) {
    while (operation < recipes.size() && recipes[operation].position <= i) {
      order.push_back(operation++);
    }
    if (events[i].kind == EventKind::kDeclare && function < declared) {
      order.push_back(function++);
    }
  }
  while (function < declared) order.push_back(function++);
  while (operation < recipes.size()) order.push_back(operation++);
  return order;
}

absl::Status StepProfile::Validate() const {
  if (std::max({items.size(), recipes.size(), events.size()}) > kMaxEvents) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the profile has more than ", kMaxEvents, " items, recipes or events"));
  }
  if (memory_limit > kMaxBytes && memory_limit != kUnlimited) {
    return absl::InvalidArgumentError(
        "the profile's memory limit is over 1 PiB");
  }
  for (const double rate :
       {rates.upload, rates.download, rates.encode, rates.decode}) {
    const bool possible = rate >= kMinRate && rate <= kMaxRate;
    if (!possible) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the profile has an impossible rate of ", rate, " bytes a second"));
    }
  }
  FERRY_RETURN_IF_ERROR(ValidateItems(*this));
  FERRY_RETURN_IF_ERROR(ValidateRecipes(*this));
  return ValidateEvents(*this);
}

}  // namespace ferry
