#include "ferry/autograd_hooks/scopes.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/string_view.h"

namespace ferry::internal {

uint64_t Scopes::Open(absl::string_view tag, Placement placement) {
  const Scope& outer = Current();
  Scope scope{
      .id = ++last_id_,
      .thread = std::this_thread::get_id(),
      .path = absl::StrCat(outer.path,
                           outer.path.empty() || tag.empty() ? "" : "/", tag),
      .given = placement == Placement::kAuto ? outer.given : placement};
  scope.placement =
      scope.given == Placement::kAuto ? ByRules(scope.path) : scope.given;
  open_.push_back(std::move(scope));
  return last_id_;
}

void Scopes::Close(uint64_t id) {
  std::erase_if(open_, [id](const Scope& scope) { return scope.id == id; });
}

const Scopes::Scope& Scopes::Current() const {
  const auto it = std::find_if(open_.rbegin(), open_.rend(), [](const auto& s) {
    return s.thread == std::this_thread::get_id();
  });
  return it == open_.rend() ? outermost_ : *it;
}

Placement Scopes::ByRules(const std::string& path) const {
  if (rules_.empty() || path.empty()) return Placement::kAuto;
  std::vector<std::string> names = absl::StrSplit(path, '/');
  names.push_back(path);
  for (const SavedTensorOptions::Rule& rule : rules_) {
    for (const std::string& name : names) {
      if (name == rule.tag || fnmatch(rule.tag.c_str(), name.c_str(), 0) == 0) {
        return rule.placement;
      }
    }
  }
  return Placement::kAuto;
}

}  // namespace ferry::internal
