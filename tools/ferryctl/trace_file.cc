#include "ferry/tools/ferryctl/trace_file.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "ferry/runtime/io/encoding.h"
#include "nlohmann/json.hpp"

namespace ferry::ferryctl {
namespace {

constexpr size_t kMaxRows = 256;
constexpr int kMaxDepth = 32;
// The largest count of bytes or of microseconds.
constexpr double kMaxNumber = 1e16;

// Takes the events one at a time: as a tree, a long trace would fill memory.
class TraceReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  absl::StatusOr<Trace> Finish(absl::string_view source) && {
    if (problem_.empty() && !has_events_) problem_ = "it has no traceEvents";
    if (!problem_.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat(source, " is not a whole trace: ", problem_,
                       "; pass the file that a run wrote to its trace.path"));
    }
    for (auto& [name, spans] : trace_.tracks) {
      std::stable_sort(spans.begin(), spans.end(),
                       [](auto& a, auto& b) { return a.start < b.start; });
    }
    for (auto& [name, samples] : trace_.levels) {
      std::stable_sort(samples.begin(), samples.end(),
                       [](auto& a, auto& b) { return a.time < b.time; });
    }
    return std::move(trace_);
  }

  bool key(std::string& name) override {
    key_ = name;
    if (depth_ == 1) in_events_ = name == "traceEvents";
    has_events_ = has_events_ || in_events_;
    return true;
  }

  bool string(std::string& value) override {
    if (key_ == "ph") phase_ = value;
    if (key_ == "name") span_.name = value;
    if (key_ == "track") track_ = value;
    return true;
  }

  bool number_integer(int64_t value) override { return Number(value); }
  bool number_unsigned(uint64_t value) override { return Number(value); }
  bool number_float(double value, const std::string&) override {
    return Number(value);
  }
  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool binary(binary_t&) override { return true; }

  bool start_array(size_t) override { return Descend(); }
  bool end_array() override {
    --depth_;
    return true;
  }

  bool start_object(size_t) override {
    if (depth_ == kEventDepth) {
      phase_.clear();
      track_.clear();
      span_ = {};
    }
    return Descend();
  }

  bool end_object() override {
    if (--depth_ != kEventDepth || !in_events_) return true;
    if (phase_ == "C") {
      trace_.levels[span_.name].push_back({span_.start, span_.bytes});
    } else if (phase_ == "X" && !track_.empty()) {
      trace_.tracks[track_].push_back(std::move(span_));
    }
    return trace_.levels.size() + trace_.tracks.size() <= kMaxRows ||
           Refuse(absl::StrCat("it has over ", kMaxRows, " tracks and levels"));
  }

  bool parse_error(size_t position, const std::string&,
                   const nlohmann::json::exception&) override {
    return Refuse(absl::StrCat("its JSON breaks off at byte ", position));
  }

 private:
  static constexpr int kEventDepth = 2;  // In the root's array.

  bool Refuse(absl::string_view problem) {
    problem_ = problem;
    return false;
  }

  bool Descend() {
    return ++depth_ <= kMaxDepth || Refuse("it is nested too deeply");
  }

  bool Number(double value) {
    const bool in_range = value >= 0 && value <= kMaxNumber;
    if (key_ == "ts") {
      span_.start = 1e3 * value;
    } else if (key_ == "dur") {
      span_.duration = 1e3 * value;
    } else if (key_ == "bytes") {
      span_.bytes = value;
    } else if (key_ == "dropped_events" && in_range) {
      trace_.dropped_events = static_cast<uint64_t>(value);
    } else {
      return true;
    }
    return in_range ||
           Refuse(absl::StrCat("\"", key_, "\" is ", value, ", out of range"));
  }

  Trace trace_;
  std::string problem_;
  int depth_ = 0;
  bool in_events_ = false;
  bool has_events_ = false;
  std::string key_;
  // Of the event being read.
  std::string phase_;
  std::string track_;
  Trace::Span span_;
};

}  // namespace

absl::StatusOr<Trace> ParseTrace(absl::string_view content,
                                 absl::string_view source) {
  const absl::StatusOr<std::string> text =
      internal::DecodeText(content, source);
  if (text.ok()) content = *text;
  TraceReader reader;
  nlohmann::json::sax_parse(content.data(), content.data() + content.size(),
                            &reader);
  return std::move(reader).Finish(source);
}

}  // namespace ferry::ferryctl
