#ifndef FERRY_RUNTIME_IO_SPELLING_H_
#define FERRY_RUNTIME_IO_SPELLING_H_

#include <optional>
#include <string>

#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/quote.h"  // IWYU pragma: export

namespace ferry::internal {

// The name that `typed` is most likely a slip for, if any is near enough.
std::optional<std::string> NearestName(absl::string_view typed,
                                       absl::Span<const std::string> names);

// `did you mean "x"?`, or with nothing near, `use one of a, b, c`.
std::string SuggestName(absl::string_view typed,
                        absl::Span<const std::string> names);

}  // namespace ferry::internal

#endif  // FERRY_RUNTIME_IO_SPELLING_H_
