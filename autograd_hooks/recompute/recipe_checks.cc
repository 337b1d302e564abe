#include "ferry/autograd_hooks/recompute/recipe_checks.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {

namespace {

absl::StatusOr<bool> HasArrived(const RecipeCheck& check) {
  FERRY_ASSIGN_OR_RETURN(const bool done, check.recomputed.done().IsDone());
  return done ? check.original.done().IsDone() : false;
}

}  // namespace

void CheckedViews::Add(const Layout& layout, size_t offset) {
  const auto covers = [&](const View& known) {
    const size_t span = known.layout.span_bytes();
    if (known.layout.nbytes() < span) {
      return known.layout == layout && known.offset == offset;
    }
    return known.offset <= offset &&
           offset + layout.span_bytes() <= known.offset + span;
  };
  if (std::ranges::any_of(views_, covers)) return;
  views_.push_back({layout, offset, {}});
}

absl::Status CheckedViews::Seal(const Storage& storage, TransferEngine& engine,
                                Stream& stream) {
  for (View& view : views_) {
    if (view.original) continue;
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor,
                           Tensor::View(storage, view.layout, view.offset));
    FERRY_ASSIGN_OR_RETURN(view.original,
                           Checksum::Take(tensor, engine, stream));
  }
  return absl::OkStatus();
}

absl::Status CheckedViews::Check(const Storage& storage, TransferEngine& engine,
                                 Stream& stream,
                                 std::vector<RecipeCheck>& checks) const {
  for (const View& view : views_) {
    if (!view.original) continue;
    FERRY_ASSIGN_OR_RETURN(const Tensor tensor,
                           Tensor::View(storage, view.layout, view.offset));
    FERRY_ASSIGN_OR_RETURN(Checksum now,
                           Checksum::Take(tensor, engine, stream));
    checks.push_back({view.layout, *view.original, std::move(now)});
  }
  return absl::OkStatus();
}

void PendingChecks::Add(RecipeCheck check) {
  checks_.push_back(std::move(check));
}

absl::Status PendingChecks::Collect(Sites* sites) {
  absl::Status first;
  for (; !checks_.empty(); checks_.pop_front()) {
    const RecipeCheck& check = checks_.front();
    FERRY_ASSIGN_OR_RETURN(const bool arrived, HasArrived(check));
    if (!arrived) break;
    FERRY_ASSIGN_OR_RETURN(const uint64_t original, check.original.Read());
    FERRY_ASSIGN_OR_RETURN(const uint64_t recomputed, check.recomputed.Read());
    if (original == recomputed) continue;
    if (check.site == 0 || sites == nullptr) {
      first.Update(absl::DataLossError(absl::StrCat(
          "a recomputed ", check.layout.ToString(),
          " differs from the tensor that forward saved, so the gradients of "
          "that "
          "step are wrong. The function is not deterministic, or what it reads "
          "or returns was changed after it ran; stop recomputing it. "
          "saved_tensors.verify_recompute names the output and the element")));
      continue;
    }
    sites->Refute(check.site, "its replay in backward gave other bytes");
    first.Update(absl::DataLossError(absl::StrCat(
        "replaying \"", sites->Find(check.site)->name,
        "\" in backward gave other bytes than forward saved, so the gradients "
        "of that step are wrong. A weight that it depends on was changed "
        "behind "
        "the framework's back, or a setting such as the number of threads was. "
        "Later steps keep its result")));
  }
  if (!first.ok()) checks_.clear();
  return first;
}

FenceSet PendingChecks::Outstanding() const {
  FenceSet fences;
  for (const RecipeCheck& check : checks_) {
    fences.Add(check.original.done());
    fences.Add(check.recomputed.done());
  }
  return fences;
}

}  // namespace ferry::internal
