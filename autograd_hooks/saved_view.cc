#include "ferry/autograd_hooks/saved_view.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

// No storage reaches this version, so a framework's identities never meet those
// made of a storage's id and version.
constexpr uint64_t kForeign = ~uint64_t{0};

}  // namespace

Identity FreshIdentity() {
  static std::atomic<uint64_t> last = 0;
  return {++last, kForeign - 1};
}

Identity Source::IdentityOf(uint64_t identity) { return {identity, kForeign}; }

Source Source::Of(Savable savable) {
  const Tensor& tensor = *savable.tensor;
  const Storage& storage = tensor.storage();
  const size_t size = storage.size();
  const bool own = savable.identity == 0;
  return {.layout = tensor.layout(),
          .offset = tensor.offset(),
          .storage = &storage,
          .data = storage.data(),
          .size = size,
          .identity = own ? Identity(storage.id(), storage.version())
                          : Identity(savable.identity, kForeign),
          .may_change = savable.may_change,
          .shares_storage =
              own && std::min(tensor.nbytes(), tensor.span_bytes()) < size};
}

Source Source::Of(Loan& loan, const Layout& layout, size_t offset,
                  uint64_t identity) {
  return {.layout = layout,
          .offset = offset,
          .loan = &loan,
          .data = loan.data,
          .size = loan.size,
          .identity = {identity, kForeign},
          .may_change = true};
}

SavedView::SavedView(Store& store, const Source& source, For purpose)
    : store(store),
      purpose(purpose),
      offset(source.offset),
      version(source.storage != nullptr ? source.storage->WatchVersion()
                                        : nullptr),
      saved_version(version != nullptr ? version->load() : 0),
      layout(source.layout) {}

void SavedView::HoldDirectly(const Source& source, Stream& stream) {
  direct = source.TakeStorage(stream);
  if (direct.device() == &stream.device() &&
      direct.space() == MemorySpace::kDevice) {
    direct_writer = stream.shared_from_this();
  }
}

absl::StatusOr<Tensor> SavedView::UnpackDirect(Stream& stream) const {
  if (direct_writer != nullptr) {
    FERRY_RETURN_IF_ERROR(stream.WaitFor(*direct_writer));
    direct.RecordStream(stream);
  }
  return Tensor::View(direct, layout, offset);
}

absl::Status SavedView::Modified() const {
  return absl::FailedPreconditionError(absl::StrCat(
      "a saved ", layout.ToString(),
      " was modified before backward used it (its storage is at version ",
      version->load(), ", and was saved at ", saved_version,
      "); save a copy, or change it later"));
}

}  // namespace ferry::internal
