// A token loader's cursor as bytes for a checkpoint: a ferry.StoredCursor in
// protobuf's binary form.

#ifndef FERRY_RUNTIME_CURSOR_H_
#define FERRY_RUNTIME_CURSOR_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ferry/loader/batch_plan.h"  // IWYU pragma: export

namespace ferry {

std::string SerializeCursor(const LoaderCursor& cursor);

// Fails if the bytes are cut short, damaged or from a later version. Whether
// the cursor suits a loader is for that loader to say.
absl::StatusOr<LoaderCursor> ParseCursor(absl::string_view bytes);

}  // namespace ferry

#endif  // FERRY_RUNTIME_CURSOR_H_
