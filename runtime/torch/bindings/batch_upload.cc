#include "ferry/runtime/torch/bindings/batch_upload.h"

#include <ATen/core/TensorBase.h>
#include <c10/util/hash.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/batches.h"
#include "ferry/runtime/c_api/tensor.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/staging.h"

namespace ferry::pytorch {
namespace {

// Repeats `call`, which takes a timeout, until it no longer times out.
template <typename Call>
void AwaitInterruptibly(Call call) {
  while (true) {
    try {
      return CheckWithoutGil([&] { return call(kSignalIntervalNs); });
    } catch (const Error& error) {
      if (error.code() != FERRY_DEADLINE_EXCEEDED) throw;
    }
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }
}

// The bytes of a dense tensor in the order in which they are stored.
TensorHandle AsBytes(TorchRuntime& runtime, const at::TensorBase& tensor,
                     FerrySpace space, FerryStream* stream,
                     std::shared_ptr<const void> keeper) {
  const auto size = static_cast<int64_t>(tensor.nbytes());
  const FerryTensorInfo info = {
      .base = const_cast<void*>(tensor.const_data_ptr()),
      .size = tensor.nbytes(),
      .space = space,
      .offset = 0,
      .layout = {FERRY_BYTES, 1, &size, nullptr}};
  const FerryOwner owner = {
      .context = new std::shared_ptr<const void>(std::move(keeper)),
      .release = [](void* held) {
        delete static_cast<std::shared_ptr<const void>*>(held);
      }};
  FerryTensor* wrapped = nullptr;
  Check(FerryTensorWrap(runtime.get(), &info, stream, &owner, &wrapped));
  return TensorHandle(wrapped);
}

bool HasBytesOf(const at::TensorBase& source, const at::TensorBase& target) {
  if (!IsPlain(source)) return false;
  for (int64_t i = 0; i < source.dim(); ++i) {
    if (source.size(i) > 1 && source.stride(i) != target.stride(i)) {
      return false;
    }
  }
  return true;
}

// Whether NumPy or a Python buffer may show a tensor's memory. PyTorch fixes
// the size of such a storage, but also that of pinned memory, and of the shared
// memory in which a DataLoader's workers send their batches.
bool MayBeExported(py::handle tensor, bool pinned) {
  const c10::Storage& storage = Unpack(tensor).storage();
  if (pinned) return storage.allocator() == nullptr;
  return !storage.resizable() && !tensor.attr("is_shared")().cast<bool>();
}

}  // namespace

// A CPU tensor of a batch. It shares the storage and the version counter of the
// caller's tensor, and holds one reference to each.
class Upload::Source {
 public:
  explicit Source(const at::TensorBase& tensor)
      : alias_(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
            tensor.unsafeGetTensorImpl()->version_counter(),
            /*allow_tensor_metadata_change=*/false)),
        version_(HasVersion() ? counter().current_version() : 0) {}

  const at::TensorBase& tensor() const { return alias_; }
  const c10::Storage& storage() const { return alias_.storage(); }

  // Inference tensors have no version.
  bool HasVersion() const { return counter().enabled(); }
  bool Changed() const {
    return HasVersion() && counter().current_version() != version_;
  }

 private:
  const c10::VariableVersion& counter() const {
    return alias_.unsafeGetTensorImpl()->version_counter();
  }

  at::TensorBase alias_;
  uint32_t version_;
};

Upload::Upload(std::shared_ptr<Uploader> uploader, std::span<const Part> parts)
    : uploader_(std::move(uploader)), stream_(runtime().CurrentStream()) {
  std::vector<TensorHandle> handles;
  std::vector<FerryUploadPart> pairs;
  std::vector<FerryStream*> writers;
  handles.reserve(2 * parts.size());
  pairs.reserve(parts.size());
  targets_.reserve(parts.size());
  watched_.reserve(parts.size());
  for (const Part& part : parts) {
    const at::TensorBase& fresh = Unpack(part.target);
    if (fresh.numel() == 0) continue;
    const py::object dense = Dense(part);
    const at::TensorBase& given = Unpack(dense);
    auto source = std::make_shared<const Source>(given);
    const bool pinned = runtime().IsPinned(given);
    const bool as_it_is = pinned && !IsBetterStaged(given);
    if (as_it_is) AddWriters(given, writers);
    handles.push_back(AsBytes(runtime(), given,
                              as_it_is ? FERRY_PINNED : FERRY_PAGEABLE, nullptr,
                              source));
    pairs.push_back({.source = handles.back().get()});
    handles.push_back(AsBytes(runtime(), fresh, FERRY_DEVICE, stream_,
                              std::make_shared<c10::Storage>(fresh.storage())));
    pairs.back().target = handles.back().get();
    targets_.push_back(part.target);
    if (uploader_->from_workers) {
      // A worker may reuse its shared memory, which has no allocator.
      must_read_ |= given.storage().allocator() == nullptr;
      continue;
    }
    const at::TensorBase& base = given.is_view() ? given._base() : given;
    watched_.push_back({.source = std::move(source),
                        .target = part.target,
                        .given = WeakTensor(given.getIntrusivePtr()),
                        .base = WeakTensor(base.getIntrusivePtr()),
                        .exported = MayBeExported(dense, pinned)});
  }
  FerryUpload* upload = nullptr;
  AwaitInterruptibly([&](int64_t timeout) {
    return FerryUploaderStart(uploader_->handle.get(), pairs.data(),
                              pairs.size(), stream_, writers.data(),
                              writers.size(), timeout, &upload);
  });
  upload_.reset(upload, GilFreeDeleter<FerryUploadDestroy>());
}

void Upload::LetGo() {
  if (std::exchange(let_go_, true)) return;
  const auto storage_of = [](const Watched& each) {
    return each.source->storage().unsafeGetStorageImpl();
  };
  std::ranges::sort(watched_, {}, storage_of);
  std::erase_if(uploader_->sources, [](const auto& entry) {
    return entry.second.use_count() == 1;
  });
  std::vector<Watched> reachable;
  for (auto first = watched_.begin(); first != watched_.end();) {
    const auto last = std::ranges::upper_bound(
        first, watched_.end(), storage_of(*first), {}, storage_of);
    if (Examine({first, last})) {
      std::move(first, last, std::back_inserter(reachable));
    }
    first = last;
  }
  watched_ = std::move(reachable);
  for (const Watched& each : watched_)
    uploader_->sources.emplace(storage_of(each), each.source);
}

// Returns whether the trainer can reach the storage.
bool Upload::Examine(std::span<const Watched> on_one_storage) {
  const c10::Storage& storage = on_one_storage.front().source->storage();
  // A Python object for the storage, once made, holds a reference for good, and
  // is held by the storage in turn.
  PyObject* object = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj();
  const size_t ferrys =
      on_one_storage.size() +
      uploader_->sources.count(storage.unsafeGetStorageImpl());
  const size_t tensors =
      storage.use_count() - ferrys - (object == nullptr ? 0 : 1);
  const bool reachable =
      tensors > 0 || (object != nullptr && Py_REFCNT(object) > 1);
  // With no allocator it is foreign memory, such as a NumPy array's or another
  // process's.
  const bool foreign =
      storage.allocator() == nullptr || on_one_storage.front().exported;
  if (!reachable && !foreign) return false;
  must_read_ = true;

  const size_t earlier = aliases_.size();
  for (const Watched& each : on_one_storage) {
    writes_are_unseen_ |=
        each.exported || (reachable && !each.source->HasVersion());
    for (const WeakTensor* weak : {&each.given, &each.base}) {
      const at::TensorBase alias = Lock(*weak);
      if (alias.defined() && alias.has_storage() &&
          alias.storage().is_alias_of(storage)) {
        aliases_.push_back(*weak);
      }
    }
  }
  const auto own = std::span(aliases_).subspan(earlier);
  std::ranges::sort(own, {}, &WeakTensor::_unsafe_get_target);
  const auto repeats =
      std::ranges::unique(own, {}, &WeakTensor::_unsafe_get_target);
  aliases_.erase(aliases_.end() - std::ssize(repeats), aliases_.end());
  writes_are_unseen_ |= aliases_.size() - earlier != tensors;
  return reachable;
}

void Upload::BeforeStep() {
  LetGo();
  const bool may_write =
      !watched_.empty() && uploader_->steps_write_sources.value_or(true);
  uploader_->unguardable = writes_are_unseen_;
  if (may_write || writes_are_unseen_) Read();
  if (may_write && !uploader_->steps_write_sources && !hash_) {
    hash_ = HashOfSources();
  }
  if (must_read_ && !watched_.empty() && !guard_) Guard();
  step_ran_ = true;
}

void Upload::Guard() {
  WriteGuard& guard = guard_.emplace([upload = upload_] {
    const WithoutGil release;
    Check(FerryUploadAwaitRead(upload.get(), FERRY_NO_TIMEOUT));
  });
  for (const Watched& each : watched_) guard.Add(each.source->storage());
  for (const WeakTensor& weak : aliases_) {
    if (const at::TensorBase alias = Lock(weak); alias.defined()) {
      guard.Add(alias);
    }
  }
}

void Upload::AwaitRead() {
  LetGo();
  if (step_ran_ && !watched_.empty()) {
    const bool written = (guard_ && guard_->tripped()) ||
                         std::ranges::any_of(watched_, [](const Watched& each) {
                           return each.source->Changed();
                         });
    std::optional<bool>& writes = uploader_->steps_write_sources;
    writes = written || writes.value_or(false) ||
             (hash_ && hash_ != HashOfSources());
    if (written && must_read_) torn_ = !MatchesSources();
  }
  Read();
  guard_.reset();
  aliases_.clear();
  watched_.clear();
}

bool Upload::HandOver() {
  AwaitRead();
  if (torn_) {
    throw Error(FERRY_INVALID_ARGUMENT,
                "a step wrote to a CPU tensor of the next batch while that "
                "was being uploaded; yield a copy of the tensor, or pass "
                "ahead=0");
  }
  FerryStream* consumer = OrderCurrentStream();
  if (consumer == stream_) return false;
  for (const py::object& target : targets_) {
    RecordAllocation(Unpack(target), FerryStreamNativeHandle(consumer));
  }
  return true;
}

// The source, or a copy of it that is laid out as the target is.
py::object Upload::Dense(const Part& part) const {
  const auto& [source, target] = part;
  if (HasBytesOf(Unpack(source), Unpack(target))) return source;
  AwaitWriters(runtime(), source);
  return py::module_::import("torch")
      .attr("empty_like")(target, py::arg("device") = "cpu")
      .attr("copy_")(source);
}

// Reading pinned memory before the step means waiting for the device to finish
// the step before. A short copy on the host lets the host run ahead instead.
bool Upload::IsBetterStaged(const at::TensorBase& pinned) const {
  constexpr size_t kShortCopy = size_t{1} << 20;
  return uploader_->unguardable && pinned.nbytes() <= kShortCopy &&
         runtime().StreamsUsing(pinned).empty();
}

void Upload::AddWriters(const at::TensorBase& source,
                        std::vector<FerryStream*>& writers) const {
  for (FerryStream* writer : runtime().StreamsUsing(source)) {
    if (writer != stream_ && std::ranges::count(writers, writer) == 0) {
      writers.push_back(writer);
    }
  }
}

void Upload::Read() {
  if (!must_read_) return;
  AwaitInterruptibly([this](int64_t timeout) {
    return FerryUploadAwaitRead(upload_.get(), timeout);
  });
  must_read_ = false;
}

FerryStream* Upload::OrderCurrentStream() {
  FerryStream* consumer = runtime().CurrentStream();
  AwaitInterruptibly([&](int64_t timeout) {
    return FerryUploadHandOver(upload_.get(), consumer, timeout);
  });
  return consumer;
}

size_t Upload::HashOfSources() const {
  const py::gil_scoped_release release;
  size_t hash = 0;
  for (const Watched& each : watched_) {
    const at::TensorBase& source = each.source->tensor();
    const std::string_view bytes(
        static_cast<const char*>(source.const_data_ptr()), source.nbytes());
    hash = c10::hash_combine(hash, std::hash<std::string_view>()(bytes));
  }
  return hash;
}

bool Upload::MatchesSources() {
  OrderCurrentStream();
  return std::ranges::all_of(watched_, [this](const Watched& each) {
    const at::TensorBase& source = each.source->tensor();
    const py::object uploaded = each.target.attr("cpu")();
    runtime().AwaitCopies(source);
    return std::memcmp(Unpack(uploaded).const_data_ptr(),
                       source.const_data_ptr(), source.nbytes()) == 0;
  });
}

}  // namespace ferry::pytorch
