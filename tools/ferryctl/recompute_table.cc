#include "ferry/tools/ferryctl/recompute_table.h"

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "ferry/memory/base/byte_size.h"
#include "ferry/runtime/io/message_io.h"
#include "ferry/runtime/stats/explain.h"

namespace ferry::ferryctl {

std::string RecomputeTable(std::vector<Recomputed> recomputed,
                           absl::string_view prefix) {
  if (recomputed.empty()) return "";
  std::ranges::stable_sort(recomputed, std::greater(), &Recomputed::nanos);
  std::string table =
      absl::StrFormat("%s%10s %11s %6s  %s\n", prefix, "time", "recomputed",
                      "runs", "module: operation");
  for (const Recomputed& total : recomputed) {
    absl::StrAppendFormat(&table, "%s%10s %11s %6d  %s\n", prefix,
                          internal::FormatNanos(total.nanos),
                          FormatBytes(total.bytes), total.runs,
                          absl::Utf8SafeCEscape(total.name));
  }
  return table;
}

std::string RecomputeJson(const std::vector<Recomputed>& recomputed) {
  const auto add = [](std::string* json, const Recomputed& total) {
    absl::StrAppendFormat(
        json, R"({"name": %s, "runs": %d, "bytes": %d, "device_ns": %d})",
        internal::JsonString(total.name), total.runs, total.bytes, total.nanos);
  };
  return absl::StrCat("[", absl::StrJoin(recomputed, ", ", add), "]");
}

}  // namespace ferry::ferryctl
