#include "ferry/memory/residency/weight_table.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/tensor.h"

namespace ferry::internal {

absl::StatusOr<WeightTable::Selection> WeightTable::Select(
    absl::string_view path) {
  Selection selection;
  for (auto it = entries.lower_bound(path);
       it != entries.end() && absl::StartsWith(it->first, path); ++it) {
    const std::string& name = it->first;
    if (path.empty() || name.size() == path.size() ||
        name[path.size()] == '.') {
      selection.push_back(&*it);
    }
  }
  if (selection.empty() && !path.empty()) return NoSuchWeight(path);
  return selection;
}

absl::StatusOr<WeightHomes> WeightTable::HomesOf(
    const Selection& selection) const {
  WeightHomes homes;
  std::set<const WeightHome*> seen;
  const auto take = [&](const Entries::value_type& named) {
    for (const WeightPart& part : named.second.parts) {
      if (part.home->state == WeightHome::State::kStreamed) {
        return WeightIsStreamed(named.first);
      }
      if (part.home->state == WeightHome::State::kHeld &&
          seen.insert(part.home.get()).second) {
        homes.push_back(part.home);
      }
    }
    return absl::OkStatus();
  };
  const auto is_seen = [&](const WeightPart& part) {
    return seen.contains(part.home.get());
  };
  for (const auto* named : selection) FERRY_RETURN_IF_ERROR(take(*named));
  for (size_t before = 0; before != homes.size();) {
    before = homes.size();
    for (const auto& named : entries) {
      if (named.second.parts.size() > 1 &&
          std::ranges::any_of(named.second.parts, is_seen)) {
        FERRY_RETURN_IF_ERROR(take(named));
      }
    }
  }
  return homes;
}

absl::StatusOr<WeightPart> WeightTable::MakePart(absl::string_view name,
                                                 const Tensor& tensor) {
  const Storage& storage = tensor.storage();
  std::shared_ptr<WeightHome> home;
  if (storage) home = home_of_storage[storage.id()].lock();
  if (home == nullptr) {
    home = std::make_shared<WeightHome>();
    home->storage = storage;
    if (storage) home_of_storage[storage.id()] = home;
  } else if (home->state == WeightHome::State::kStreamed) {
    return absl::FailedPreconditionError(
        "the tensor's storage is being streamed; close the streamer first");
  }
  return WeightPart{.name = std::string(name),
                    .home = std::move(home),
                    .layout = tensor.layout(),
                    .offset = tensor.offset()};
}

void WeightTable::Reindex() {
  home_of_storage.clear();
  for (const auto& [name, entry] : entries) {
    for (const WeightPart& part : entry.parts) {
      if (part.home->storage) {
        home_of_storage[part.home->storage.id()] = part.home;
      }
    }
  }
}

absl::Status NoSuchWeight(absl::string_view name) {
  return absl::NotFoundError(absl::StrCat(
      "there is no weight \"", name, "\"; WeightTree::List gives the names"));
}

absl::Status WeightIsStreamed(absl::string_view name) {
  return absl::FailedPreconditionError(
      absl::StrCat("the storage of weight \"", name,
                   "\" is being streamed; ask the streamer, or close it"));
}

absl::StatusOr<size_t> FindPart(absl::string_view name,
                                absl::Span<const WeightPart> parts,
                                absl::string_view part) {
  std::string known;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].name == part) return i;
    absl::StrAppend(&known, i == 0 ? "\"" : ", \"", parts[i].name, "\"");
  }
  return absl::NotFoundError(
      absl::StrCat("weight \"", name, "\" has no part \"", part, "\"; ",
                   parts[0].name.empty() ? "it is not a composite"
                                         : "its parts are " + known));
}

}  // namespace ferry::internal
