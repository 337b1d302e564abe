#ifndef FERRY_RUNTIME_TORCH_RECORDING_OPERATORS_H_
#define FERRY_RUNTIME_TORCH_RECORDING_OPERATORS_H_

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace ferry::pytorch {

// What recording has to know about one of PyTorch's operators.
struct Operator {
  enum class Kind : uint8_t {
    kView,    // It writes nothing.
    kOpaque,  // It is never replayed.
    kPure,    // Its results follow from its arguments and the random state.
  };

  // Whether a call only calls other operators, which are recorded instead.
  bool Delegates(c10::DeviceType device) const;

  // Whether a pure operator is deterministic with these arguments.
  bool CanReplay(c10::ArrayRef<const c10::IValue> arguments) const;

  bool DrawsRandom(c10::ArrayRef<const c10::IValue> arguments) const;

  // Whether a call updates the arguments in `statistics`.
  bool UpdatesStatistics(c10::ArrayRef<const c10::IValue> arguments) const {
    return !statistics.empty() && (!training || arguments[*training].toBool());
  }

  Kind kind = Kind::kOpaque;
  std::string name;  // Without its namespace.
  uint64_t signature = 0;
  std::optional<c10::OperatorHandle> handle;

  std::vector<size_t> written;  // Arguments, by the schema.
  // A custom autograd.Function or operator may write to whatever it is given.
  // But it is given weights to read, unless it is a collective.
  bool may_write_any = false;
  bool spares_weights = false;
  // A pure operator that writes does so to its first argument.
  bool ignores_old_value = false;
  bool first_result_only = false;  // The others hold unwritten bytes.
  bool uses_math_settings = false;
  bool is_seeded = false;
  bool has_parts = true;  // It calls several other operators.

  // Places among the arguments.
  std::vector<size_t>
      statistics;  // Batch norm's, which no schema calls written.
  std::optional<size_t> training;
  std::optional<size_t> dropout;
  std::optional<size_t> generator;
  std::optional<size_t> transposed;
};

// An operator of ATen lives for good. Any other may be removed, so it is put
// into `other`, and is opaque.
const Operator& Classify(const at::RecordFunction& call, Operator& other);

// Stands for the process-wide settings that decide how matrix products and
// convolutions round.
uint64_t MathSettings();

}  // namespace ferry::pytorch

#endif  // FERRY_RUNTIME_TORCH_RECORDING_OPERATORS_H_
