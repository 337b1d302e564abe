#include "ferry/autograd_hooks/profiling/operation_graph.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace ferry::internal {
namespace {

size_t TotalBytes(const StepProfile& profile) {
  size_t total = 0;
  for (const StepProfile::Item& item : profile.items) total += item.size;
  return total;
}

}  // namespace

void OperationGraph::Seal(const StepProfile& outline) {
  item_count = outline.items.size();
  saved_bytes = TotalBytes(outline);
  first_recipe = outline.recipes.size();
  for (Value& value : values) {
    if (value.item == kNoIndex) value.item = item_count++;
  }
  for (uint32_t i = 0; i < operations.size(); ++i) {
    by_site.emplace(operations[i].site, i);
  }
}

void OperationGraph::AddTo(StepProfile& profile, const Sites& sites) const {
  const double scale = static_cast<double>(TotalBytes(profile)) /
                       static_cast<double>(std::max<size_t>(saved_bytes, 1));
  const size_t saved_items = profile.items.size();
  profile.items.resize(item_count);
  for (const Value& value : values) {
    if (value.item < saved_items) continue;
    const auto size = static_cast<size_t>(scale * value.size);
    profile.items[value.item] = {
        .size = size, .span_size = size, .dtype = value.dtype};
  }

  // An item has one maker, which runs before anything reads it.
  std::vector<bool> named(item_count);
  for (const StepProfile::Recipe& declared : profile.recipes) {
    for (const uint32_t item : declared.outputs) named[item] = true;
  }
  uint32_t position = 0;
  uint32_t calls = 0;
  for (const Operation& operation : operations) {
    while (position < profile.events.size() &&
           (calls < operation.call || !IsCall(profile.events[position].kind))) {
      calls += IsCall(profile.events[position++].kind) ? 1 : 0;
    }
    StepProfile::Recipe& recipe = profile.recipes.emplace_back();
    recipe.is_operation = true;
    recipe.position = position;
    const Sites::Site* site = sites.Find(operation.site);
    if (site == nullptr || !site->is_replayable()) continue;
    for (const uint32_t input : operation.inputs) {
      recipe.inputs.push_back(values[input].item);
      named[values[input].item] = true;
      // Nobody has watched the trainer's hold on it, which lasts this long.
      if (values[input].item < saved_items) continue;
      profile.items[values[input].item].let_go = position + 1;
    }
    size_t size = 0;
    for (const uint32_t output : operation.outputs) {
      const Value& value = values[output];
      size += profile.items[value.item].size;
      if (value.leaves_block || named[value.item]) continue;
      recipe.outputs.push_back(value.item);
      named[value.item] = true;
    }
    recipe.nanos = site->NanosFor(size);
    recipe.in_place = operation.in_place;
    recipe.name = site->name;
  }
}

}  // namespace ferry::internal
