#include "ferry/autograd_hooks/recompute/recipe_state.h"

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

absl::StatusOr<std::string> ReadBytes(const Tensor& tensor,
                                      TransferEngine& engine, Stream& stream) {
  std::string bytes(tensor.nbytes(), '\0');
  FERRY_RETURN_IF_ERROR(
      Annotate(engine.CopyToHost(bytes.data(), bytes.size(), tensor, stream),
               "saved_tensors.verify_recompute"));
  return bytes;
}

std::string Placed(const Layout& layout, size_t offset, size_t storage_size) {
  return absl::StrCat(layout.ToString(), " at byte ", offset, " of ",
                      storage_size);
}

}  // namespace

absl::StatusOr<RecipeOutput> RecipeOutput::Describe(
    size_t index, Identity identity, const Tensor& tensor, bool verify,
    TransferEngine& engine, Stream& stream) {
  RecipeOutput output{index,           identity,        tensor.storage().size(),
                      tensor.offset(), tensor.layout(), nullptr};
  if (verify) {
    FERRY_ASSIGN_OR_RETURN(std::string bytes,
                           ReadBytes(tensor, engine, stream));
    output.original = std::make_shared<const std::string>(std::move(bytes));
  }
  return output;
}

absl::Status RecipeOutput::Check(absl::Span<const Tensor> results,
                                 TransferEngine& engine, Stream& stream) const {
  if (index >= results.size() ||
      results[index].space() != MemorySpace::kDevice) {
    return absl::FailedPreconditionError(absl::StrCat(
        "a recompute function returned ", results.size(),
        " tensors, and none on the device for its output ", index));
  }
  const Tensor& result = results[index];
  if ((!whole && (result.layout() != layout || result.offset() != offset)) ||
      result.storage().size() != storage_size) {
    return absl::FailedPreconditionError(absl::StrCat(
        "output ", index, " of a recompute function was ",
        Placed(layout, offset, storage_size), ", but is now ",
        Placed(result.layout(), result.offset(), result.storage().size()),
        "; it must lay its outputs out as the first run did"));
  }
  if (original == nullptr) return absl::OkStatus();
  FERRY_ASSIGN_OR_RETURN(const std::string bytes,
                         ReadBytes(result, engine, stream));
  const auto [differs, other] = std::ranges::mismatch(bytes, *original);
  if (differs == bytes.end()) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("recomputed output ", index, " (", layout.ToString(),
                   ") differs from the original at element ",
                   (differs - bytes.begin()) / SizeOf(layout.dtype()),
                   "; recompute only deterministic functions"));
}

}  // namespace ferry::internal
