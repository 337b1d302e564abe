#ifndef FERRY_AUTOGRAD_HOOKS_RECYCLER_H_
#define FERRY_AUTOGRAD_HOOKS_RECYCLER_H_

#include <cassert>
#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

namespace ferry::internal {

// Makes objects in the memory of earlier ones. A step makes hundreds and then
// frees them all, which overflows malloc's per-thread cache. Thread-compatible.
template <typename T>
class Recycler {
 public:
  Recycler() = default;
  Recycler(const Recycler&) = delete;
  Recycler& operator=(const Recycler&) = delete;

  ~Recycler() {
    assert(live_ == 0);
    for (T* memory : spare_) std::allocator<T>().deallocate(memory, 1);
  }

  template <typename... Args>
  T& New(Args&&... args) {
    if (spare_.empty()) spare_.push_back(std::allocator<T>().allocate(1));
    void* memory = spare_.back();
    spare_.pop_back();
    ++live_;
    if constexpr (sizeof...(args) == 0) {
      return *new (memory) T;  // With parentheses it would be zeroed first.
    } else {
      return *new (memory) T(std::forward<Args>(args)...);
    }
  }

  void Delete(T& object) {
    std::destroy_at(&object);
    spare_.push_back(&object);
    --live_;
  }

  size_t live() const { return live_; }

 private:
  std::vector<T*> spare_;
  size_t live_ = 0;
};

}  // namespace ferry::internal

#endif  // FERRY_AUTOGRAD_HOOKS_RECYCLER_H_
