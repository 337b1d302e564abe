// One pass of Runtime.batches over its source.
//
// A small batch is on the step's critical path, and Python would take longer
// over it than the copy does. So a batch of plain tensors in plain containers
// runs no Python code. That also keeps Ctrl-C out: Python raises it only
// between bytecodes, and where this file asks.
//
// Note [Batches that wait unread]
// The trainer may run, and write to the source's memory, while a batch waits
// that no upload has read. If its upload could not start, its dense tensors are
// copied on the host. Borrowed leaves, which move by their own `to`, cannot be
// copied: the trainer may have meant either value, as when they are trained. So
// they are compared with a snapshot, and the batch is refused if they differ.
// As that is slow, an epoch that has met such leaves takes no more batches
// early.

#include "ferry/runtime/c_api/batches.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstddef>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "ferry/runtime/torch/bindings/batch_upload.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/staging.h"

namespace ferry::pytorch {
namespace {

// Deeper batches go to Python, which also reports one that contains itself.
constexpr int kMaxPlainDepth = 16;

bool IsAtom(PyObject* object) {
  return object == Py_None || PyBool_Check(object) ||
         PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
         PyUnicode_CheckExact(object) || PyBytes_CheckExact(object);
}

bool IsDenseData(py::handle object) {
  if (!IsExactlyTensor(object)) return false;
  const at::TensorBase& tensor = Unpack(object);
  return tensor.is_cpu() && IsPlain(tensor) && !tensor.requires_grad() &&
         !IsParameter(tensor);
}

// Whether it has only dense CPU tensors, numbers and strings, in lists, tuples
// and dicts with such keys. No subclass counts.
bool IsPlainBatch(py::handle batch, int depth = 0) {
  PyObject* object = batch.ptr();
  if (depth > kMaxPlainDepth) return false;
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object)) {
    PyObject** items = PySequence_Fast_ITEMS(object);
    return std::all_of(
        items, items + PySequence_Fast_GET_SIZE(object),
        [&](PyObject* item) { return IsPlainBatch(item, depth + 1); });
  }
  if (PyDict_CheckExact(object)) {
    for (const auto [key, item] : py::reinterpret_borrow<py::dict>(batch)) {
      if (!IsAtom(key.ptr()) || !IsPlainBatch(item, depth + 1)) return false;
    }
    return true;
  }
  return IsAtom(object) || IsDenseData(batch);
}

// A copy of a plain batch with fresh tensors on `device`, which it adds to
// `parts`.
py::object RebuildPlainBatch(py::handle batch, c10::Device device,
                             std::vector<Upload::Part>& parts) {
  auto object = py::reinterpret_borrow<py::object>(batch);
  if (IsAtom(batch.ptr())) return object;
  if (PyDict_CheckExact(batch.ptr())) {
    py::dict result;
    for (const auto [key, item] : py::dict(object)) {
      result[key] = RebuildPlainBatch(item, device, parts);
    }
    return result;
  }
  if (PyList_CheckExact(batch.ptr()) || PyTuple_CheckExact(batch.ptr())) {
    py::list result;
    for (const py::handle item : batch) {
      result.append(RebuildPlainBatch(item, device, parts));
    }
    if (PyList_CheckExact(batch.ptr())) return result;
    return py::tuple(result);
  }
  const at::Tensor source(Unpack(batch));
  const at::TensorOptions options = source.options().device(device);
  py::object target = ToPython(source.is_contiguous() && source.dim() < 4
                                   ? at::empty(source.sizes(), options)
                                   : at::empty_like(source, options));
  parts.push_back({std::move(object), target});
  return target;
}

// The exception that is being handled, as Python would see it.
py::error_already_set CurrentError() {
  RaiseCurrentException();
  return {};
}

// Tells a lack of memory or a graph capture from a fault of the batch itself.
bool MaySucceedLater(const py::error_already_set& error) {
  const py::module_ errors = py::module_::import("ferry.errors");
  return (error.matches(errors.attr("Error")) ||
          error.matches(
              py::module_::import("torch").attr("OutOfMemoryError"))) &&
         !error.matches(errors.attr("InvalidArgumentError"));
}

// ferry._C.Epoch. Thread-safe. After any exception it can go on.
class Epoch {
 public:
  // `rebuild` makes a ferry._staging.rebuilt_batch.RebuiltBatch of any batch
  // that is not plain. `set_aside` is that module's function.
  Epoch(RuntimePtr runtime, py::object source, size_t ahead, bool from_workers,
        py::object rebuild, py::object set_aside)
      : runtime_(std::move(runtime)),
        from_workers_(from_workers),
        ahead_(ahead),
        source_(std::move(source)),
        rebuild_(std::move(rebuild)),
        set_aside_(std::move(set_aside)) {}

  bool finished() const { return !source_ && pending_.empty(); }

  // Returns the next batch, ready for the current stream, or null at the end.
  py::object Next() {
    const std::unique_lock lock = AwaitTurn();
    const HostScope time = CountHostTime(runtime_->get(), FERRY_HOST_BATCHES);
    if (!pending_.empty()) RefuseIfChanged(EntryPtr(pending_.back()));
    while (Advance()) {
    }
    if (pending_.empty()) {
      Close();
      return {};
    }
    const EntryPtr first = pending_.front();
    const EntryPtr last = pending_.back();
    if (first->error) {
      Remove(first);
      PyErr_SetObject(py::type::handle_of(first->error).ptr(),
                      first->error.ptr());
      throw py::error_already_set();
    }
    if (last != first) {
      SetAside(*last);
      if (last->upload) last->upload->BeforeStep();
    }
    py::object batch;
    try {
      batch = HandOver(*first);
    } catch (const std::exception&) {
      Fail(first, CurrentError());
    }
    Remove(first);
    return batch;
  }

  // Drops the source's iterator, and the batches that were taken early.
  void Close() {
    const std::unique_lock lock = AwaitTurn();
    // Their destructors may run Python code, which finds the epoch closed.
    const auto uploader = std::move(uploader_);
    const auto pending = std::exchange(pending_, {});
    const py::object source = std::move(source_);
  }

  void AwaitIdle() const {
    const std::shared_ptr<Uploader> uploader = uploader_;
    if (uploader == nullptr) return;
    const py::gil_scoped_release release;
    FerryUploaderAwaitIdle(uploader->handle.get());
  }

  // For Python's garbage collector.
  int Traverse(visitproc visit, void* arg) const {
    Py_VISIT(source_.ptr());
    for (const EntryPtr& entry : pending_) {
      Py_VISIT(entry->taken.ptr());
      Py_VISIT(entry->error.ptr());
      Py_VISIT(entry->batch.ptr());
      Py_VISIT(entry->snapshot.ptr());
    }
    return 0;
  }

 private:
  // It has a batch that has been taken but not started, an error, or
  // an upload. Only the last entry can be other than an upload.
  struct Entry {
    py::object taken;
    py::object error;
    // What the upload fills: the batch if it is plain, or else a RebuiltBatch.
    py::object batch;
    std::unique_ptr<Upload> upload;
    // Of the borrowed leaves, once the batch has been set aside.
    py::object snapshot;
    bool plain = true;
    // Whether the batch still shows memory that its source may overwrite.
    bool borrows = false;
  };
  // The source or a signal handler may close the epoch in the middle of a call.
  using EntryPtr = std::shared_ptr<Entry>;

  std::unique_lock<std::recursive_mutex> AwaitTurn() {
    std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) {
      const py::gil_scoped_release release;
      lock.lock();
    }
    return lock;
  }

  // Takes one step towards having `ahead` batches beyond the next. Returns
  // false if it cannot.
  bool Advance() {
    if (!pending_.empty()) {
      const EntryPtr last = pending_.back();
      if (last->error) return false;
      if (last->taken) return TryStart(last);
      last->upload->LetGo();
      if (last->borrows || pending_.size() > ahead_) return false;
      last->upload->AwaitRead();
    }
    if (!source_) return false;
    Take();
    return true;
  }

  void Take() {
    const py::object source = source_;
    auto entry = std::make_shared<Entry>();
    {
      const HostScope time = CountHostTime(runtime_->get(), FERRY_HOST_DATA);
      entry->taken =
          py::reinterpret_steal<py::object>(PyIter_Next(source.ptr()));
    }
    if (PyErr_Occurred() != nullptr) {
      Defer(*entry, py::error_already_set());
    } else if (!entry->taken) {
      source_ = {};
    }
    if (source_) pending_.push_back(std::move(entry));
  }

  bool TryStart(const EntryPtr& entry) {
    try {
      Start(*entry);
      return true;
    } catch (const std::exception&) {
      const py::error_already_set error = CurrentError();
      // It is tried again in its turn, after the batches before it.
      if (pending_.size() > 1 && error.matches(PyExc_Exception)) return false;
      Fail(entry, error);
    }
  }

  void Start(Entry& entry) {
    if (uploader_ == nullptr) {
      uploader_ = std::make_shared<Uploader>(runtime_, from_workers_);
    }
    const std::shared_ptr<Uploader> uploader = uploader_;
    std::vector<Upload::Part> parts;
    py::object batch;
    entry.plain = IsPlainBatch(entry.taken);
    if (entry.plain) {
      batch = RebuildPlainBatch(entry.taken, runtime_->device(), parts);
    } else {
      const py::list pairs;
      batch = rebuild_(entry.taken, pairs);
      entry.borrows = batch.attr("borrows").cast<bool>();
      if (entry.borrows && !from_workers_) ahead_ = 0;
      for (const py::handle pair : pairs) {
        const auto tensors = pair.cast<py::tuple>();
        parts.push_back({tensors[0], tensors[1]});
      }
    }
    entry.upload = std::make_unique<Upload>(uploader, parts);
    entry.batch = std::move(batch);
    entry.taken = {};
  }

  // See Note [Batches that wait unread].
  void SetAside(Entry& entry) {
    if (entry.error || entry.snapshot) return;
    try {
      if (entry.taken) {
        const py::tuple aside = set_aside_(entry.taken);
        entry.snapshot = aside[1];
        entry.taken = aside[0];
      } else if (entry.borrows && !from_workers_) {
        entry.snapshot = entry.batch.attr("snapshot")();
      }
    } catch (const py::error_already_set& error) {
      Defer(entry, error);
    }
  }

  static void RefuseIfChanged(const EntryPtr& entry) {
    if (entry->error || !entry->snapshot) return;
    try {
      entry->snapshot.attr("require_unchanged")();
    } catch (const py::error_already_set& error) {
      if (MaySucceedLater(error)) throw;
      Defer(*entry, error);
    }
  }

  // Keeps `error` for the entry's turn, unless it is an interrupt.
  static void Defer(Entry& entry, const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw error;
    entry.error = error.value();
    if (error.trace()) {
      PyException_SetTraceback(entry.error.ptr(), error.trace().ptr());
    }
  }

  static py::object HandOver(Entry& entry) {
    // A leaf's `to` may change the leaf, and then fail.
    entry.snapshot = {};
    const bool other_stream = entry.upload->HandOver();
    if (entry.plain) return entry.batch;
    return entry.batch.attr("hand_over")(other_stream);
  }

  // Throws `error`, and drops the entry if it would only fail again.
  [[noreturn]] void Fail(const EntryPtr& entry,
                         const py::error_already_set& error) {
    if (error.matches(PyExc_Exception) && !MaySucceedLater(error)) {
      Remove(entry);
    } else {
      SetAside(*entry);
    }
    throw error;
  }

  void Remove(const EntryPtr& entry) { std::erase(pending_, entry); }

  const RuntimePtr runtime_;
  const bool from_workers_;

  // Keeps other threads out while a call has released the GIL.
  std::recursive_mutex mutex_;
  size_t ahead_;
  std::shared_ptr<Uploader> uploader_;
  std::deque<EntryPtr> pending_;
  py::object source_;  // Null once it has ended.
  const py::object rebuild_;
  const py::object set_aside_;
};

// Null until __init__ has run.
Epoch* EpochOf(PyObject* self) {
  const auto held =
      reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder();
  return held.holder_constructed() ? held.value_ptr<Epoch>() : nullptr;
}

// An epoch can be part of a cycle, as when its source is a method of its owner.
void MakeCollectable(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    const Epoch* epoch = EpochOf(self);
    return epoch == nullptr ? 0 : epoch->Traverse(visit, arg);
  };
  type.tp_clear = [](PyObject* self) {
    if (Epoch* epoch = EpochOf(self)) epoch->Close();
    return 0;
  };
}

py::object NextBatch(Epoch& epoch) {
  py::object batch = epoch.Next();
  if (!batch) throw py::stop_iteration();
  return batch;
}

}  // namespace

void BindBatches(py::module_& module) {
  py::class_<Epoch>(module, "Epoch", py::custom_type_setup(MakeCollectable))
      .def(py::init<RuntimePtr, py::object, size_t, bool, py::object,
                    py::object>())
      .def("__next__", &NextBatch)
      .def("finished", &Epoch::finished)
      .def("close", &Epoch::Close)
      .def("await_idle", &Epoch::AwaitIdle);
}

}  // namespace ferry::pytorch
