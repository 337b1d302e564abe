#ifndef FERRY_AUTOGRAD_HOOKS_SCOPES_H_
#define FERRY_AUTOGRAD_HOOKS_SCOPES_H_

#include <cstdint>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "ferry/autograd_hooks/options.h"

namespace ferry::internal {

// The open scopes of every thread, and what they and the rules say about a
// save. Thread-compatible.
class Scopes {
 public:
  struct Scope {
    uint64_t id = 0;
    std::thread::id thread;
    std::string path;                        // "layer2/attention".
    Placement given = Placement::kAuto;      // By this scope or an outer one.
    Placement placement = Placement::kAuto;  // With the rules applied.
  };

  explicit Scopes(std::vector<SavedTensorOptions::Rule> rules)
      : rules_(std::move(rules)) {}

  // Opens a scope on the calling thread, and returns its id.
  uint64_t Open(absl::string_view tag, Placement placement);
  void Close(uint64_t id);

  // The calling thread's innermost scope, or one with no path. Valid until the
  // next Open or Close.
  const Scope& Current() const;

 private:
  Placement ByRules(const std::string& path) const;

  std::vector<SavedTensorOptions::Rule> rules_;
  std::vector<Scope> open_;
  Scope outermost_;
  uint64_t last_id_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_SCOPES_H_
