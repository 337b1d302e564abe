#include "ferry/autograd_hooks/planning/savings.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <tuple>
#include <utility>
#include <vector>

#include "ferry/autograd_hooks/planning/simulator.h"
#include "ferry/autograd_hooks/planning/sizing.h"

namespace ferry::internal {
namespace {

constexpr double kPriceStep = 1.2;
// From faster than any device's memory, to a microsecond for each byte.
constexpr int kLeastPrice = -64;
constexpr int kGreatestPrice = 40;

class Lister {
 public:
  Lister(const StepProfile& profile, const RecomputeGraph& graph,
         HostNanos host)
      : profile_(profile),
        graph_(graph),
        host_(host),
        fractions_(profile.items.size(), 1.0) {
    for (const StepProfile::Recipe& recipe : profile.recipes) {
      run_nanos_.push_back(RecipeNanos(profile, recipe) +
                           (recipe.is_operation ? host.per_operation : 0));
    }
  }

  void ListCodings() {
    for (uint32_t i = 0; i < profile_.items.size(); ++i) {
      const StepProfile::Item& item = profile_.items[i];
      if (!graph_.IsMovable(i) ||
          !MayBeCoded(item.dtype, item.span_size, item.placement)) {
        continue;
      }
      const auto span = static_cast<double>(item.span_size);
      const double fraction = item.coded_size > 0
                                  ? static_cast<double>(item.coded_size) / span
                                  : GuessedFraction(item.dtype, item.span_size);
      if (fraction > kWorstUsefulFraction) continue;
      fractions_[i] = fraction;
      const double price = CodingNanos(i) / (span * (1 - fraction));
      savings_.push_back({.item = i,
                          .fraction = fraction,
                          .price = static_cast<int>(std::ceil(
                              std::log(price) / std::log(kPriceStep))),
                          .position = graph_.ItemPosition(i)});
    }
  }

  void ListRecipes() {
    if (profile_.recipes.empty()) return;
    ListBetween(kLeastPrice, std::vector<bool>(profile_.recipes.size()),
                kGreatestPrice, CutAt(kGreatestPrice));
  }

  std::vector<Saving> Finish(std::vector<bool> active) && {
    std::ranges::stable_sort(savings_, {}, [](const Saving& saving) {
      return std::tuple(saving.price, saving.toggled.empty(), saving.position);
    });
    std::ranges::fill(fractions_, 1.0);
    const auto kept_bytes = [&](const std::vector<uint32_t>& items) {
      double bytes = 0;
      for (const uint32_t item : items) {
        if (!graph_.IsKept(item, active)) continue;
        bytes += fractions_[item] * profile_.items[item].size;
      }
      return bytes;
    };
    double running = 0;
    for (Saving& saving : savings_) {
      const std::vector<uint32_t> items = Touched(saving);
      const double before = kept_bytes(items);
      for (const uint32_t recipe : saving.toggled) active[recipe].flip();
      if (saving.item != kNoIndex) fractions_[saving.item] = saving.fraction;
      running += std::max(before - kept_bytes(items), 1.0);
      saving.running_bytes = running;
    }
    return std::move(savings_);
  }

 private:
  double CodingNanos(uint32_t item) const {
    return CodecNanos(profile_.rates, profile_.items[item].span_size) +
           host_.per_coding;
  }

  std::vector<bool> CutAt(int price) const {
    const double nanos_per_byte = std::pow(kPriceStep, price);
    std::vector<double> keep_nanos;
    keep_nanos.reserve(profile_.items.size());
    for (uint32_t i = 0; i < profile_.items.size(); ++i) {
      const double plain = nanos_per_byte * profile_.items[i].size;
      keep_nanos.push_back(
          std::min(plain, fractions_[i] * plain + CodingNanos(i)));
    }
    return graph_.Cheapest(run_nanos_, keep_nanos);
  }

  // Few prices change the cut, so they are found by bisection.
  void ListBetween(int low, const std::vector<bool>& at_low, int high,
                   const std::vector<bool>& at_high) {
    if (at_low == at_high) return;
    if (high - low > 1) {
      const int middle = low + (high - low) / 2;
      const std::vector<bool> at_middle = CutAt(middle);
      ListBetween(low, at_low, middle, at_middle);
      ListBetween(middle, at_middle, high, at_high);
      return;
    }
    std::vector<uint32_t> changed;
    for (uint32_t i = 0; i < at_low.size(); ++i) {
      if (at_low[i] != at_high[i]) changed.push_back(i);
    }
    for (std::vector<uint32_t>& group : graph_.Groups(changed)) {
      const uint32_t position = graph_.RecipePosition(group.front());
      savings_.push_back(
          {.toggled = std::move(group), .price = high, .position = position});
    }
  }

  std::vector<uint32_t> Touched(const Saving& saving) const {
    if (saving.item != kNoIndex) return {saving.item};
    std::vector<uint32_t> items;
    for (const uint32_t index : saving.toggled) {
      const StepProfile::Recipe& recipe = profile_.recipes[index];
      items.insert(items.end(), recipe.inputs.begin(), recipe.inputs.end());
      items.insert(items.end(), recipe.outputs.begin(), recipe.outputs.end());
    }
    std::ranges::sort(items);
    items.erase(std::unique(items.begin(), items.end()), items.end());
    return items;
  }

  const StepProfile& profile_;
  const RecomputeGraph& graph_;
  const HostNanos host_;
  std::vector<double> run_nanos_;
  std::vector<double> fractions_;  // 1 for an item that is not compressed.
  std::vector<Saving> savings_;
};

}  // namespace

std::vector<Saving> ListSavings(const StepProfile& profile,
                                const RecomputeGraph& graph, bool compress,
                                const std::vector<bool>& fixed,
                                HostNanos host) {
  Lister lister(profile, graph, host);
  if (compress) lister.ListCodings();
  if (fixed.empty()) lister.ListRecipes();
  std::vector<bool> active = fixed;
  active.resize(profile.recipes.size());
  return std::move(lister).Finish(std::move(active));
}

}  // namespace ferry::internal
