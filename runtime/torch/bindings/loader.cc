#include "ferry/runtime/c_api/loader.h"

#include <pybind11/pybind11.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "ferry/runtime/c_api/slots.h"
#include "ferry/runtime/torch/bindings/bridge.h"
#include "ferry/runtime/torch/bindings/staging.h"

namespace ferry::pytorch {
namespace {

class TokenSource {
 public:
  TokenSource(const py::list& patterns, const std::string& format,
              uint32_t vocab_size) {
    std::vector<const char*> pointers;
    for (const py::handle pattern : patterns) {
      char* text = nullptr;
      if (PyBytes_AsStringAndSize(pattern.ptr(), &text, nullptr) != 0) {
        throw py::error_already_set();
      }
      pointers.push_back(text);
    }
    FerryTokenSource* source = nullptr;
    CheckWithoutGil([&] {
      return FerryTokenSourceOpen(pointers.data(), pointers.size(),
                                  CString(format), vocab_size, &source);
    });
    source_.reset(source);
  }

  const FerryTokenSource* get() const { return source_.get(); }

  py::list shards() const {
    py::list result;
    for (size_t i = 0; i < FerryTokenSourceShardCount(get()); ++i) {
      const FerryTokenShard shard = FerryTokenSourceShard(get(), i);
      result.append(py::make_tuple(py::bytes(shard.path), shard.format,
                                   ToPython(ToTorchDType(shard.dtype)),
                                   shard.tokens));
    }
    return result;
  }

  // `out` is a new, one-dimensional int32 tensor on the CPU.
  void Read(uint64_t start, py::handle out) const {
    const FerryTensorInfo info = Describe(Unpack(out));
    CheckWithoutGil([&] {
      return FerryTokenSourceRead(get(), start, info.layout.shape[0],
                                  static_cast<int32_t*>(info.base));
    });
  }

 private:
  Handle<FerryTokenSource, FerryTokenSourceDestroy> source_;
};

// `context` is a tuple of the staging and a callable, which takes a Slot and an
// index and returns None or an error's text.
FerryError* Derive(void* context, FerrySlot* lent, uint64_t index) {
  const py::gil_scoped_acquire gil;
  const auto pair =
      py::reinterpret_borrow<py::tuple>(static_cast<PyObject*>(context));
  const auto slot = std::make_shared<Slot>(pair[0], lent);
  FerryError* error = nullptr;
  try {
    const py::object failure = pair[1](slot, index);
    if (!failure.is_none()) {
      error =
          FerryErrorCreate(FERRY_ABORTED, failure.cast<std::string>().c_str());
    }
  } catch (const std::exception& exception) {
    error = FerryErrorCreate(FERRY_ABORTED, exception.what());
  }
  slot->Release();
  return error;
}

FerryBatchSize ToBatchSize(const py::tuple& size) {
  return {size[0].cast<size_t>(), size[1].cast<size_t>(),
          size[2].cast<size_t>()};
}

// Sets `value` unless the option is None, and says whether it did.
template <typename T>
bool ReadOption(const py::dict& options, const char* name, T& value) {
  const py::object given = options[name];
  if (given.is_none()) return false;
  try {
    value = given.cast<T>();
  } catch (const py::cast_error&) {
    throw Error(FERRY_INVALID_ARGUMENT,
                std::string(name) + " cannot be " +
                    py::repr(given).cast<std::string>());
  }
  return true;
}

class Loader {
 public:
  Loader(py::object staging, const TokenSource& source, const py::tuple& size,
         const py::dict& given)
      : staging_(std::move(staging)) {
    auto& ring = staging_.cast<Staging&>();
    FerryLoaderOptions options = FerryLoaderDefaults(ring.runtime().get());
    options.batch_size = ToBatchSize(size);
    if (given["document_aligned"].cast<bool>()) {
      options.rule = FERRY_DOCUMENT_ALIGNED;
    }
    options.has_bos_token = ReadOption(given, "bos_token", options.bos_token);
    ReadOption(given, "merge_excess_documents", options.merge_excess_documents);
    ReadOption(given, "rank", options.rank);
    ReadOption(given, "world_size", options.world_size);
    options.shuffle = ReadOption(given, "shuffle_seed", options.shuffle_seed);
    ReadOption(given, "shuffle_block", options.shuffle_block);
    ReadOption(given, "epochs", options.epochs);
    ReadOption(given, "prefetch", options.prefetch);
    std::string cursor;
    if (ReadOption(given, "cursor", cursor)) {
      options.cursor = cursor.data();
      options.cursor_size = cursor.size();
    }
    if (const py::object derive = given["derive"]; !derive.is_none()) {
      options.derive = Derive;
      options.derive_owner = OwnObject(py::make_tuple(staging_, derive));
    }
    FerryLoader* loader = nullptr;
    CheckWithoutGil([&] {
      return FerryLoaderCreate(ring.get(), source.get(), &options, &loader);
    });
    loader_.reset(loader, GilFreeDeleter<FerryLoaderDestroy>());
  }

  // (device tensors, host tensors, index, epoch), or None at the end.
  py::object Next(py::handle into) {
    auto& ring = staging_.cast<Staging&>();
    const HostScope scope =
        CountHostTime(ring.runtime().get(), FERRY_HOST_BATCHES);
    FerryStream* stream = ring.runtime().CurrentStream();
    const Destinations destinations = ring.ReadDestinations(into, stream);
    FerryTokenBatch batch = {};
    bool ended = false;
    const auto next = [&](FerryLoader* loader) -> FerryError* {
      if (!FerryLoaderWaitReady(loader, kSignalIntervalNs)) return nullptr;
      FerryError* error =
          FerryLoaderNext(loader, stream, destinations.list.data(),
                          destinations.list.size(), &batch);
      ended = FerryErrorCode(error) == FERRY_OUT_OF_RANGE;
      if (ended) FerryErrorDestroy(std::exchange(error, nullptr));
      return error;
    };
    for (Call(next); batch.device == nullptr; Call(next)) {
      if (ended) return py::none();
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
    const BatchHandle device(batch.device);
    const BatchHandle host(batch.host);
    return py::make_tuple(ring.ToTuple(batch.device), ring.ToTuple(batch.host),
                          batch.index, batch.epoch);
  }

  py::tuple batch_size() const {
    const FerryBatchSize size = FerryLoaderBatchSize(Get().get());
    return py::make_tuple(size.tokens, size.sequence_length,
                          size.cum_seqlens_rows);
  }

  void SetBatchSize(const py::tuple& given) {
    const FerryBatchSize size = ToBatchSize(given);
    Call([&](FerryLoader* l) { return FerryLoaderSetBatchSize(l, &size); });
  }

  py::bytes cursor() const { return {Take(FerryLoaderCursor(Get().get()))}; }

  void Seek(const std::string& cursor) {
    Call([&](FerryLoader* loader) {
      return FerryLoaderSeek(loader, cursor.data(), cursor.size());
    });
  }

  py::tuple stats() const {
    const FerryLoaderStats stats = FerryLoaderGetStats(Get().get());
    return py::make_tuple(stats.batches, stats.tokens, stats.starvations,
                          stats.starved_ns);
  }

  void Close() { loader_.reset(); }

 private:
  std::shared_ptr<FerryLoader> Get() const {
    if (loader_ == nullptr) {
      throw Error(FERRY_FAILED_PRECONDITION, "the loader has been closed");
    }
    return loader_;
  }

  // A loader serves one thread at a time, and another may close it meanwhile.
  template <typename Body>
  void Call(const Body& body) {
    const std::shared_ptr<FerryLoader> loader = Get();
    CheckWithoutGil([&] {
      const std::scoped_lock lock(mutex_);
      return body(loader.get());
    });
  }

  py::object staging_;
  std::mutex mutex_;
  std::shared_ptr<FerryLoader> loader_;
};

}  // namespace

void BindLoader(py::module_& module) {
  py::class_<TokenSource>(module, "TokenSource")
      .def(py::init<const py::list&, const std::string&, uint32_t>())
      .def("shards", &TokenSource::shards)
      .def("read", &TokenSource::Read);
  py::class_<Loader>(module, "Loader")
      .def(py::init<py::object, const TokenSource&, const py::tuple&,
                    const py::dict&>())
      .def("next", &Loader::Next)
      .def("batch_size", &Loader::batch_size)
      .def("set_batch_size", &Loader::SetBatchSize)
      .def("cursor", &Loader::cursor)
      .def("seek", &Loader::Seek)
      .def("stats", &Loader::stats)
      .def("close", &Loader::Close);
}

}  // namespace ferry::pytorch
