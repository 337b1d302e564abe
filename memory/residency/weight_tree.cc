#include "ferry/memory/residency/weight_tree.h"

#include <malloc.h>

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "ferry/memory/base/mutex.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/device/device.h"
#include "ferry/memory/residency/weight_mover.h"
#include "ferry/memory/residency/weight_table.h"
#include "ferry/memory/tensor.h"
#include "ferry/memory/transfer_engine.h"

namespace ferry {
namespace {

using internal::PreparedMove;
using internal::WeightEntry;
using internal::WeightHome;
using internal::WeightHomes;
using internal::WeightPart;
using internal::WeightTable;
using Parts = std::vector<WeightPart>;

struct Replacement {
  WeightTable::Entries::value_type* entry;
  Parts parts;
};

absl::Status CheckPartNames(absl::string_view name,
                            absl::Span<const NamedTensor> parts) {
  std::set<absl::string_view> names;
  for (const NamedTensor& part : parts) names.insert(part.name);
  if (!parts.empty() && names.size() == parts.size() && !names.contains("")) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat("composite \"", name,
                   "\" needs one or more parts, each with a name of its own"));
}

absl::StatusOr<Parts> MakeParts(WeightTable& table,
                                absl::Span<const NamedTensor> tensors)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) {
  assert(!tensors.empty());
  Parts parts;
  for (const NamedTensor& named : tensors) {
    FERRY_ASSIGN_OR_RETURN(parts.emplace_back(),
                           table.MakePart(named.name, named.tensor));
  }
  return parts;
}

absl::Status AddEntry(WeightTable& table, absl::string_view name,
                      absl::Span<const NamedTensor> tensors, WeightKind kind) {
  if (name.empty() || name.front() == '.' || name.back() == '.' ||
      absl::StrContains(name, "..")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "\"", name, "\" is no name for a weight; write it like \"fc.weight\""));
  }
  const internal::MutexLock lock(&table.mutex);
  if (table.entries.contains(name)) {
    return absl::AlreadyExistsError(absl::StrCat(
        "there is already a weight \"", name, "\"; use Replace to change it"));
  }
  FERRY_ASSIGN_OR_RETURN(Parts parts, MakeParts(table, tensors));
  table.entries.emplace(
      name, WeightEntry{kind == WeightKind::kBuffer, std::move(parts)});
  return absl::OkStatus();
}

absl::StatusOr<Replacement> PlanReplacement(
    WeightTable& table, absl::string_view name,
    absl::Span<const NamedTensor> tensors)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) {
  const auto found = table.entries.find(name);
  if (found == table.entries.end()) return internal::NoSuchWeight(name);
  FERRY_ASSIGN_OR_RETURN(Parts parts, MakeParts(table, tensors));
  return Replacement{&*found, std::move(parts)};
}

bool AreTied(const Parts& a, const Parts& b) {
  return std::ranges::equal(a, b, [](const WeightPart& x, const WeightPart& y) {
    return x.name == y.name && x.TiedTo(y);
  });
}

// Gives each entry, and those tied to it, its new parts. Where tied entries are
// given different ones, the last wins.
absl::Status Apply(WeightTable& table,
                   absl::Span<const Replacement> replacements)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) {
  std::multimap<std::pair<const WeightHome*, size_t>, const Replacement*>
      by_view;
  const auto key = [](const Parts& parts) {
    return std::pair<const WeightHome*, size_t>(parts[0].home.get(),
                                                parts[0].offset);
  };
  for (const Replacement& replacement : replacements) {
    const auto& [name, entry] = *replacement.entry;
    for (const WeightPart& part : entry.parts) {
      if (part.home->state == WeightHome::State::kStreamed) {
        return internal::WeightIsStreamed(name);
      }
    }
    by_view.emplace(key(entry.parts), &replacement);
  }
  std::vector<std::pair<WeightEntry*, const Parts*>> changes;
  for (auto& [name, entry] : table.entries) {
    for (auto [it, end] = by_view.equal_range(key(entry.parts)); it != end;
         ++it) {
      if (AreTied(entry.parts, it->second->entry->second.parts)) {
        changes.emplace_back(&entry, &it->second->parts);
      }
    }
  }
  for (const auto& [entry, parts] : changes) entry->parts = *parts;
  table.Reindex();
  return absl::OkStatus();
}

absl::StatusOr<WeightHomes> HomesUnder(WeightTable& table,
                                       absl::string_view path)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) {
  FERRY_ASSIGN_OR_RETURN(const WeightTable::Selection selection,
                         table.Select(path));
  return table.HomesOf(selection);
}

absl::Status MoveHomes(WeightTable& table, absl::string_view path,
                       const WeightHomes& homes, MemorySpace space,
                       Stream* stream, bool blocking)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(table.mutex) {
  absl::StatusOr<PreparedMove> move =
      PreparedMove::Prepare(*table.engine, homes, space, stream, blocking);
  if (!move.ok()) {
    return Annotate(
        move.status(),
        absl::StrCat("no weight", path.empty() ? "" : " of \"", path,
                     path.empty() ? "" : "\"", " was moved to ",
                     MemorySpaceName(space), " memory"));
  }
  std::move(*move).Commit(table);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<WeightTree>> WeightTree::Create(
    TransferEngine& engine) {
  return std::unique_ptr<WeightTree>(
      new WeightTree(engine, std::make_shared<internal::ResidencyCounters>()));
}

WeightTree::WeightTree(TransferEngine& engine,
                       std::shared_ptr<internal::ResidencyCounters> counters)
    : table_(std::make_shared<WeightTable>()) {
  table_->engine = engine.shared_from_this();
  table_->counters = std::move(counters);
}

WeightTree::~WeightTree() = default;

absl::Status WeightTree::Add(absl::string_view name, Tensor tensor,
                             WeightKind kind) {
  return AddEntry(*table_, name, {{"", std::move(tensor)}}, kind);
}

absl::Status WeightTree::AddComposite(absl::string_view name,
                                      absl::Span<const NamedTensor> parts,
                                      WeightKind kind) {
  FERRY_RETURN_IF_ERROR(CheckPartNames(name, parts));
  return AddEntry(*table_, name, parts, kind);
}

absl::StatusOr<Tensor> WeightTree::Get(absl::string_view name,
                                       absl::string_view part) const {
  const internal::MutexLock lock(&table_->mutex);
  const auto found = table_->entries.find(name);
  if (found == table_->entries.end()) return internal::NoSuchWeight(name);
  const Parts& parts = found->second.parts;
  FERRY_ASSIGN_OR_RETURN(const size_t i, internal::FindPart(name, parts, part));
  const WeightHome& home = *parts[i].home;
  if (home.state == WeightHome::State::kStreamed) {
    return internal::WeightIsStreamed(name);
  }
  if (home.state == WeightHome::State::kFreed) {
    return absl::FailedPreconditionError(
        absl::StrCat("the storage of weight \"", name,
                     "\" has been freed; replace the weight before using it"));
  }
  return Tensor::View(home.storage, parts[i].layout, parts[i].offset);
}

absl::StatusOr<Tensor> WeightTree::GetResident(absl::string_view name,
                                               absl::string_view part) const {
  FERRY_ASSIGN_OR_RETURN(Tensor tensor, Get(name, part));
  if (tensor.space() == MemorySpace::kDevice) return tensor;
  return absl::FailedPreconditionError(absl::StrCat(
      "weight \"", name, "\" is not resident: it is in ",
      MemorySpaceName(tensor.space()), " memory; move it to the device first"));
}

absl::StatusOr<std::vector<WeightTree::Info>> WeightTree::List(
    absl::string_view path) const {
  const internal::MutexLock lock(&table_->mutex);
  FERRY_ASSIGN_OR_RETURN(const WeightTable::Selection selection,
                         table_->Select(path));
  std::vector<Info> infos;
  for (const auto* named : selection) {
    const WeightEntry& entry = named->second;
    Info& info = infos.emplace_back();
    info.name = named->first;
    info.kind = entry.is_buffer ? WeightKind::kBuffer : WeightKind::kParameter;
    for (const WeightPart& part : entry.parts) {
      info.bytes += part.layout.nbytes();
    }
    const WeightHome& home = *entry.parts[0].home;
    if (home.state == WeightHome::State::kHeld) {
      info.space = home.storage.space();
    }
  }
  return infos;
}

absl::Status WeightTree::Replace(absl::string_view name, Tensor tensor) {
  return ReplaceAll("", {{std::string(name), std::move(tensor)}});
}

absl::Status WeightTree::ReplaceComposite(absl::string_view name,
                                          absl::Span<const NamedTensor> parts) {
  FERRY_RETURN_IF_ERROR(CheckPartNames(name, parts));
  const internal::MutexLock lock(&table_->mutex);
  FERRY_ASSIGN_OR_RETURN(Replacement replacement,
                         PlanReplacement(*table_, name, parts));
  return Apply(*table_, {std::move(replacement)});
}

absl::Status WeightTree::ReplaceAll(absl::string_view path,
                                    absl::Span<const NamedTensor> values) {
  const internal::MutexLock lock(&table_->mutex);
  std::vector<Replacement> replacements;
  for (const NamedTensor& value : values) {
    const std::string name =
        absl::StrCat(path, path.empty() ? "" : ".", value.name);
    FERRY_ASSIGN_OR_RETURN(
        replacements.emplace_back(),
        PlanReplacement(*table_, name, {{"", value.tensor}}));
  }
  return Apply(*table_, replacements);
}

absl::Status WeightTree::Zero(absl::string_view path) {
  const internal::MutexLock lock(&table_->mutex);
  FERRY_ASSIGN_OR_RETURN(const WeightTable::Selection selection,
                         table_->Select(path));
  std::vector<Replacement> replacements;
  for (auto* named : selection) {
    Parts parts = named->second.parts;
    for (WeightPart& part : parts) {
      FERRY_ASSIGN_OR_RETURN(part.layout,
                             Layout::Contiguous(part.layout.dtype(), {0}));
      part.home = std::make_shared<WeightHome>();
      part.offset = 0;
    }
    replacements.push_back({named, std::move(parts)});
  }
  return Apply(*table_, replacements);
}

absl::Status WeightTree::Free(absl::string_view path) {
  FERRY_RETURN_IF_ERROR(table_->engine->device().health());
  {
    const internal::MutexLock lock(&table_->mutex);
    FERRY_ASSIGN_OR_RETURN(const WeightHomes homes, HomesUnder(*table_, path));
    for (const auto& home : homes) {
      *home = WeightHome{.state = WeightHome::State::kFreed};
    }
    table_->Reindex();
  }
  return Annotate(ReturnUnusedMemory(*table_->engine),
                  "the weights are freed, but their memory is still pooled");
}

absl::Status WeightTree::Move(absl::string_view path, MemorySpace space,
                              Stream& stream, const MoveOptions& options) {
  FERRY_RETURN_IF_ERROR(table_->engine->device().CheckStream(stream));
  FERRY_RETURN_IF_ERROR(stream.RefuseCapture("moving weights"));
  const internal::MutexLock lock(&table_->mutex);
  FERRY_ASSIGN_OR_RETURN(const WeightHomes homes, HomesUnder(*table_, path));
  return MoveHomes(*table_, path, homes, space, &stream, options.blocking);
}

absl::Status WeightTree::Pin(absl::string_view path) {
  const internal::MutexLock lock(&table_->mutex);
  FERRY_ASSIGN_OR_RETURN(WeightHomes homes, HomesUnder(*table_, path));
  std::erase_if(homes, [](const auto& home) {
    return home->storage.space() != MemorySpace::kPageable;
  });
  return MoveHomes(*table_, path, homes, MemorySpace::kPinned, nullptr, true);
}

absl::Status WeightTree::RecordStream(absl::string_view path, Stream& reader,
                                      CallSite site) {
  if (reader.device().OmitsWaitAt(site)) return absl::OkStatus();
  const internal::MutexLock lock(&table_->mutex);
  FERRY_ASSIGN_OR_RETURN(const WeightHomes homes, HomesUnder(*table_, path));
  FenceSet moves;
  for (const auto& home : homes) moves.Add(home->ready);
  FERRY_RETURN_IF_ERROR(reader.WaitFor(moves));
  for (const auto& home : homes) {
    // No stream can read pageable memory.
    if (home->storage.space() == MemorySpace::kPageable) continue;
    home->storage.RecordStream(reader);
  }
  return absl::OkStatus();
}

absl::Status WeightTree::Synchronize(CallSite site) {
  FenceSet moves;
  {
    const internal::MutexLock lock(&table_->mutex);
    for (const auto& [name, entry] : table_->entries) {
      for (const WeightPart& part : entry.parts) moves.Add(part.home->ready);
    }
  }
  return moves.Synchronize(site);
}

WeightTree::Stats WeightTree::stats() const { return table_->counters->Read(); }

absl::Status ReturnUnusedMemory(TransferEngine& engine) {
  // Frees are queued on streams that may be gone by now.
  FERRY_RETURN_IF_ERROR(engine.device().SynchronizeAll());
  FERRY_RETURN_IF_ERROR(engine.pinned_pool().Trim());
  FERRY_RETURN_IF_ERROR(engine.device().TrimMemory());
#ifdef __GLIBC__
  malloc_trim(0);
#endif
  return absl::OkStatus();
}

}  // namespace ferry
