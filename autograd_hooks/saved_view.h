// What the store keeps of a save.

#ifndef FERRY_AUTOGRAD_HOOKS_SAVED_VIEW_H_
#define FERRY_AUTOGRAD_HOOKS_SAVED_VIEW_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "ferry/autograd_hooks/offload/loan.h"
#include "ferry/autograd_hooks/offload/payload.h"
#include "ferry/autograd_hooks/profiling/step_tracker.h"
#include "ferry/autograd_hooks/recompute/recipe_state.h"
#include "ferry/autograd_hooks/saved_tensors.h"

namespace ferry::internal {

struct StoredRecipe;

// A tensor that is being saved: a view of a Storage, or of a Loan. A result of
// a recorded operation that only other operations read may be neither.
struct Source {
  // For a framework's own numbering.
  static Identity IdentityOf(uint64_t identity);

  static Source Of(Savable savable);
  static Source Of(Loan& loan, const Layout& layout, size_t offset,
                   uint64_t identity);

  // Uses up the loan, if it is one.
  Storage TakeStorage(Stream& stream) const {
    return storage != nullptr ? *storage : loan->Wrap(stream);
  }

  StepProfile::Item AsItem(Placement placement) const {
    return {.size = size,
            .span_size = size,
            .dtype = layout.dtype(),
            .placement = placement};
  }

  const Layout& layout;
  size_t offset = 0;
  const Storage* storage = nullptr;
  Loan* loan = nullptr;
  const void* data = nullptr;  // Of the whole storage, and so is `size`.
  size_t size = 0;
  Identity identity;
  bool may_change = false;
  // Whether the rest of the storage may be written later with no change of
  // identity, as in an arena.
  bool shares_storage = false;
  // The recorded operation that made it, if that may be replayed.
  std::shared_ptr<StoredRecipe> maker = nullptr;
};

// An identity that no storage has.
Identity FreshIdentity();

// A recompute function with its inputs, which are saved like any other tensor.
struct StoredRecipe : RecipeState {
  std::vector<SavedTensor> inputs;
};

// One saved storage, shared by every saved view of it.
struct Stored : Payload {
  Identity identity;
  size_t handles = 0;
  // If it is recomputable, or has a fallback.
  std::shared_ptr<StoredRecipe> recipe;
  // Those of its handles that are inputs of recorded operations.
  absl::InlinedVector<SavedView*, 2> readers;
  // It was saved under capture, so each replay makes its recipe's inputs anew.
  bool is_replayed = false;
  // It has then been recomputed outside any graph.
  bool may_be_stale = false;
};

// One save, which the copies of a SavedTensor share.
struct SavedView {
  // Who is to read it.
  enum class For : uint8_t { kBackward, kFunction, kOperation };

  SavedView(Store& store, const Source& source, For purpose);

  // For a tensor that the store does not manage.
  void HoldDirectly(const Source& source, Stream& stream);
  absl::StatusOr<Tensor> UnpackDirect(Stream& stream) const;

  // Fails if the storage has been marked modified since it was saved.
  absl::Status CheckVersion() const {
    if (version == nullptr || *version == saved_version)
      return absl::OkStatus();
    return Modified();
  }
  absl::Status Modified() const;

  Store& store;
  const For purpose;
  bool unread = false;  // See Entry::unread.
  std::atomic<uint32_t> copies = 1;
  // Its place in the step's profile. A recompute function's inputs have none.
  uint32_t item = kNoIndex;
  uint64_t step = 0;
  Stored* stored = nullptr;  // Null if it is held directly.
  Storage direct;
  std::shared_ptr<Stream> direct_writer;
  const size_t offset;
  // Null for a loan, whose lender watches for changes.
  const std::shared_ptr<const std::atomic<uint64_t>> version;
  const uint64_t saved_version;
  const Layout layout;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_SAVED_VIEW_H_
