#ifndef FERRY_RUNTIME_READBACK_NAMED_VALUES_H_
#define FERRY_RUNTIME_READBACK_NAMED_VALUES_H_

#include <any>
#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/tensor.h"

namespace ferry {

// What is read back together: tensors, and host values that are passed through,
// in the order they were added. Thread-compatible.
class NamedValues {
 public:
  struct Entry {
    bool is_tensor() const { return !value.has_value(); }

    std::string name;
    Tensor tensor;
    std::any value;
  };

  NamedValues() = default;

  // One tensor, whose name is empty.
  NamedValues(Tensor tensor) {  // NOLINT(*-explicit-*)
    Add("", std::move(tensor));
  }

  void Reserve(size_t size) { entries_.reserve(size); }
  void Add(absl::string_view name, Tensor tensor) {
    entries_.push_back({std::string(name), std::move(tensor), {}});
  }
  void AddValue(absl::string_view name, std::any value) {
    entries_.push_back({std::string(name), {}, std::move(value)});
  }

  bool empty() const { return entries_.empty(); }
  size_t size() const { return entries_.size(); }
  const Entry& operator[](size_t index) const { return entries_[index]; }
  absl::Span<const Entry> entries() const { return entries_; }

  // The first tensor of this name. The error lists the names that exist.
  absl::StatusOr<Tensor> Get(absl::string_view name = "") const;

  // The only element of a host tensor of any real dtype, bf16 included.
  absl::StatusOr<double> GetScalar(absl::string_view name = "") const;

  // The host value of this name; null if there is none, or it is not a T.
  template <typename T>
  const T* FindValue(absl::string_view name) const {
    const Entry* entry = Find(name);
    return entry == nullptr ? nullptr : std::any_cast<T>(&entry->value);
  }

 private:
  friend class FutureTensors;

  const Entry* Find(absl::string_view name) const;

  std::vector<Entry> entries_;
};

}  // namespace ferry

#endif  // FERRY_RUNTIME_READBACK_NAMED_VALUES_H_
