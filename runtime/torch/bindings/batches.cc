#include "ferry/runtime/c_api/batches.h"

#include <ATen/core/TensorBase.h>
#include <c10/util/hash.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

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

// A CPU tensor of a batch. It shares the storage and the version counter of the
// caller's tensor, and holds one reference to each.
class Source {
 public:
  explicit Source(const at::TensorBase& tensor)
      : alias_(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(
            tensor.unsafeGetTensorImpl()->version_counter(),
            /*allow_tensor_metadata_change=*/false)),
        version_(counter().enabled() ? counter().current_version() : 0) {}

  const at::TensorBase& tensor() const { return alias_; }

  // Whether nothing else can reach the bytes. A storage with no allocator is a
  // view of foreign memory, such as a NumPy array's or another process's.
  bool IsPrivate() const {
    return alias_.storage().use_count() == 1 &&
           alias_.storage().allocator() != nullptr;
  }

  // Whether another tensor can write the bytes, and if so whether Changed would
  // tell. Inference tensors have no version.
  bool HasAliases() const {
    if (HasVersion()) return !counter().unique();
    const c10::StorageImpl& storage = *alias_.storage().unsafeGetStorageImpl();
    const size_t own = storage.pyobj_slot()->load_pyobj() == nullptr ? 1 : 2;
    return alias_.storage().use_count() > own;
  }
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

// Whether NumPy or a Python buffer may show the memory of a pageable tensor.
// PyTorch fixes the size of such a storage, as it does for the shared memory in
// which a DataLoader's workers send their batches.
bool MayBeExported(py::handle tensor) {
  return !Unpack(tensor).storage().resizable() &&
         !tensor.attr("is_shared")().cast<bool>();
}

// ferry._C.Uploader.
class Uploader {
 public:
  explicit Uploader(RuntimePtr runtime)
      : runtime_(std::move(runtime)),
        uploader_(FerryUploaderCreate(runtime_->get())) {}

  void AwaitIdle() const {
    const py::gil_scoped_release release;
    FerryUploaderAwaitIdle(uploader_.get());
  }

 private:
  friend class Upload;

  RuntimePtr runtime_;
  Component<FerryUploader, FerryUploaderDestroy> uploader_;
  // See Note [Reading beside the step]. Unset until a step has been seen.
  std::optional<bool> steps_write_sources_;
};

// ferry._C.Upload. Every call may be interrupted and repeated.
//
// Note [Reading beside the step]
// A batch that is taken early is read while the trainer runs its step, and the
// step may itself write to the source's tensors. So a batch that others can
// reach is read before the step, until one step has left its versions and its
// bytes alone, and for good once a step has not. If a later step raises a
// version after all, the upload is compared with the tensor, and refused if
// they differ. Where no write leaves a trace in a version, the batch is always
// read before the step.
class Upload {
 public:
  // Each of `targets` is a dense device tensor with the shape and the dtype of
  // its source, and was allocated on the current stream.
  Upload(std::shared_ptr<Uploader> uploader, const py::list& sources,
         const py::list& targets)
      : uploader_(std::move(uploader)), stream_(runtime().CurrentStream()) {
    std::vector<TensorHandle> handles;
    std::vector<FerryUploadPart> parts;
    std::vector<FerryStream*> writers;
    for (size_t i = 0; i < sources.size(); ++i) {
      const py::object target = targets[i];
      const at::TensorBase& fresh = Unpack(target);
      if (fresh.numel() == 0) continue;
      const py::object dense = Dense(sources[i], target);
      auto source = std::make_shared<const Source>(Unpack(dense));
      const bool pinned = runtime().IsPinned(source->tensor());
      if (pinned) AddWriters(source->tensor(), writers);
      handles.push_back(AsBytes(runtime(), source->tensor(),
                                pinned ? FERRY_PINNED : FERRY_PAGEABLE, nullptr,
                                source));
      parts.push_back({.source = handles.back().get()});
      handles.push_back(
          AsBytes(runtime(), fresh, FERRY_DEVICE, stream_,
                  std::make_shared<c10::Storage>(fresh.storage())));
      parts.back().target = handles.back().get();
      watched_.push_back(
          {std::move(source), target, !pinned && MayBeExported(dense)});
    }
    FerryUpload* upload = nullptr;
    AwaitInterruptibly([&](int64_t timeout) {
      return FerryUploaderStart(uploader_->uploader_.get(), parts.data(),
                                parts.size(), stream_, writers.data(),
                                writers.size(), timeout, &upload);
    });
    upload_.reset(upload);
  }

  // Finds out who else holds the sources, once the caller has dropped them.
  // Those that need no watching are left to the uploader, whose thread then
  // bears the cost of freeing them.
  void LetGo() {
    if (std::exchange(let_go_, true)) return;
    must_read_ = std::ranges::any_of(watched_, [](const Watched& each) {
      return !each.source->IsPrivate();
    });
    writes_are_unseen_ = std::ranges::any_of(watched_, [](const Watched& each) {
      const Source& source = *each.source;
      return (each.exported && !source.IsPrivate()) ||
             (source.HasAliases() && !source.HasVersion());
    });
    std::erase_if(watched_, [](const Watched& each) {
      return !each.source->HasAliases();
    });
  }

  // Called before the trainer runs a step with this upload still pending.
  void BeforeStep() {
    LetGo();
    const bool may_write =
        !watched_.empty() && uploader_->steps_write_sources_.value_or(true);
    if (may_write || writes_are_unseen_) Read();
    if (may_write && !uploader_->steps_write_sources_ && !hash_) {
      hash_ = HashOfSources();
    }
    step_ran_ = true;
  }

  // Blocks until the sources may be overwritten.
  void AwaitRead() {
    LetGo();
    if (step_ran_ && !watched_.empty()) {
      const bool changed = std::ranges::any_of(
          watched_, [](const Watched& each) { return each.source->Changed(); });
      std::optional<bool>& writes = uploader_->steps_write_sources_;
      writes = changed || writes.value_or(false) ||
               (hash_ && hash_ != HashOfSources());
      if (changed && must_read_) torn_ = !MatchesSources();
    }
    Read();
    watched_.clear();
  }

  // Lets the current stream use the targets. Returns whether that is another
  // stream than the one they were allocated on.
  bool HandOver() {
    AwaitRead();
    if (torn_) {
      throw Error(FERRY_INVALID_ARGUMENT,
                  "a step wrote to a CPU tensor of the next batch while that "
                  "was being uploaded; yield a copy of the tensor, or pass "
                  "ahead=0");
    }
    return OrderCurrentStream() != stream_;
  }

 private:
  struct Watched {
    std::shared_ptr<const Source> source;
    py::object target;
    bool exported;  // See MayBeExported.
  };

  TorchRuntime& runtime() const { return *uploader_->runtime_; }

  // `source`, or a copy of it that is laid out as `target` is.
  py::object Dense(py::object source, const py::object& target) const {
    if (HasBytesOf(Unpack(source), Unpack(target))) return source;
    AwaitWriters(runtime(), source);
    return py::module_::import("torch")
        .attr("empty_like")(target, py::arg("device") = "cpu")
        .attr("copy_")(source);
  }

  void AddWriters(const at::TensorBase& source,
                  std::vector<FerryStream*>& writers) const {
    for (FerryStream* writer : runtime().StreamsUsing(source)) {
      if (writer != stream_ && std::ranges::count(writers, writer) == 0) {
        writers.push_back(writer);
      }
    }
  }

  void Read() {
    if (!must_read_) return;
    AwaitInterruptibly([this](int64_t timeout) {
      return FerryUploadAwaitRead(upload_.get(), timeout);
    });
    must_read_ = false;
  }

  FerryStream* OrderCurrentStream() {
    FerryStream* consumer = runtime().CurrentStream();
    AwaitInterruptibly([&](int64_t timeout) {
      return FerryUploadHandOver(upload_.get(), consumer, timeout);
    });
    return consumer;
  }

  // A write through `.data`, NumPy or a pointer shows only in the bytes.
  size_t HashOfSources() const {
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

  bool MatchesSources() {
    OrderCurrentStream();
    return std::ranges::all_of(watched_, [this](const Watched& each) {
      if (!each.source->Changed()) return true;
      const at::TensorBase& source = each.source->tensor();
      const py::object uploaded = each.target.attr("cpu")();
      runtime().AwaitCopies(source);
      return std::memcmp(Unpack(uploaded).const_data_ptr(),
                         source.const_data_ptr(), source.nbytes()) == 0;
    });
  }

  std::shared_ptr<Uploader> uploader_;
  FerryStream* stream_;
  std::vector<Watched> watched_;
  Component<FerryUpload, FerryUploadDestroy> upload_;
  std::optional<size_t> hash_;  // From before the first step.
  bool let_go_ = false;
  bool must_read_ = true;  // Whether the sources' holders have yet to wait.
  bool writes_are_unseen_ = false;
  bool step_ran_ = false;
  bool torn_ = false;
};

}  // namespace

void BindBatches(py::module_& module) {
  py::class_<Uploader, std::shared_ptr<Uploader>>(module, "Uploader")
      .def(py::init<RuntimePtr>())
      .def("await_idle", &Uploader::AwaitIdle);
  py::class_<Upload>(module, "Upload")
      .def(py::init<std::shared_ptr<Uploader>, const py::list&,
                    const py::list&>())
      .def("let_go", &Upload::LetGo)
      .def("before_step", &Upload::BeforeStep)
      .def("await_read", &Upload::AwaitRead)
      .def("hand_over", &Upload::HandOver);
}

}  // namespace ferry::pytorch
