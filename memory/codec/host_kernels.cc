#include "ferry/memory/codec/host_kernels.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ferry/memory/base/status_macros.h"
#include "ferry/memory/codec/format.h"
#include "ferry/memory/codec/host_record.h"
#include "ferry/memory/codec/job.h"

namespace ferry::internal::codec {
namespace {

// The words of a tile's records.
using Tile = std::array<Words, 2>;
using Floats = std::array<uint32_t, kWords>;

// Calls `copy(coded, done, count)` for the one or two pieces of the `size`
// compressed bytes from `offset`.
template <typename AnyJob, typename Copy>
void ForEachPiece(const AnyJob& job, uint64_t offset, size_t size, Copy copy) {
  const size_t first =
      offset < job.capacity ? std::min(size, job.capacity - offset) : 0;
  if (first > 0) copy(job.primary + offset, 0, first);
  if (first < size) {
    copy(job.overflow + (offset + first - job.capacity), first, size - first);
  }
}

// A short last tile is filled with zeros.
void LoadTile(Kind kind, const std::byte* plain, size_t size, Tile& tile) {
  if (kind != Kind::kFloat32) {
    if (size < sizeof(Words)) tile[0].fill(0);
    std::memcpy(tile[0].data(), plain, size);
    return;
  }
  Floats floats = {};
  std::memcpy(floats.data(), plain, size);
  for (size_t i = 0; i < kWords; ++i) {
    tile[0][i] = static_cast<uint16_t>(floats[i] >> 16);
    tile[1][i] = static_cast<uint16_t>(floats[i]);
  }
}

void StoreTile(Kind kind, const Tile& tile, std::byte* plain, size_t size) {
  if (kind != Kind::kFloat32) {
    std::memcpy(plain, tile[0].data(), size);
    return;
  }
  Floats floats;
  for (size_t i = 0; i < kWords; ++i) {
    floats[i] = uint32_t{tile[0][i]} << 16 | tile[1][i];
  }
  std::memcpy(plain, floats.data(), size);
}

constexpr uint64_t EntryAt(uint64_t record) {
  return sizeof(Header) + record * sizeof(uint64_t);
}

// `start` and `end` bound the records among the compressed bytes.
absl::Status ReadRecord(const DecodeJob& job, uint64_t number, uint64_t start,
                        uint64_t end, Words& words) {
  uint64_t bits = 0;
  std::memcpy(&bits, job.primary + EntryAt(number), sizeof(bits));
  const Entry entry = Entry::Unpack(bits);
  if ((bits & Entry::kReservedBits) != 0 || entry.size > kRawBytes) {
    return absl::DataLossError("its entry is not valid");
  }
  if (start + entry.offset + entry.size > end) {
    return absl::DataLossError("it lies past the compressed size");
  }
  Record record;
  ForEachPiece(job, start + entry.offset, entry.size,
               [&](const std::byte* coded, size_t done, size_t count) {
                 std::memcpy(&record[done], coded, count);
               });
  return DecodeRecord(job.kind, entry, record, words);
}

}  // namespace

uint64_t RunOnHost(const EncodeJob& job) {
  const uint32_t parts = RecordsInTile(job.kind);
  const uint64_t start = RecordsStart(RecordCount(job.kind, job.plain_size));
  const uint64_t tile_bytes = uint64_t{parts} * kRawBytes;
  std::memset(job.primary, 0, start);
  uint64_t used = 0;
  Tile tile;
  Record record;
  for (uint64_t at = 0; at < job.plain_size; at += tile_bytes) {
    LoadTile(job.kind, job.plain + at,
             std::min(tile_bytes, job.plain_size - at), tile);
    for (uint32_t part = 0; part < parts; ++part) {
      Entry entry = EncodeRecord(job.kind, part == 1, tile[part], record);
      entry.offset = used;
      used += entry.size;
      ForEachPiece(job, start + entry.offset, entry.size,
                   [&](std::byte* coded, size_t done, size_t count) {
                     std::memcpy(coded, &record[done], count);
                   });
      const uint64_t bits = entry.Pack();
      std::memcpy(job.primary + EntryAt(at / kRawBytes + part), &bits,
                  sizeof(bits));
    }
  }
  const Header header = {.kind = job.kind,
                         .plain_size = job.plain_size,
                         .coded_size = start + used};
  std::memcpy(job.primary, &header, sizeof(header));
  return header.coded_size;
}

absl::Status RunOnHost(const DecodeJob& job) {
  const uint32_t parts = RecordsInTile(job.kind);
  const uint64_t start = RecordsStart(RecordCount(job.kind, job.plain_size));
  const uint64_t tile_bytes = uint64_t{parts} * kRawBytes;
  Header header;
  std::memcpy(&header, job.primary, sizeof(header));
  if (header.magic != kMagic || header.kind != job.kind ||
      header.plain_size != job.plain_size) {
    return absl::DataLossError(
        absl::StrCat("these are not compressed data for ", job.plain_size,
                     " bytes of this dtype; decode with what was encoded"));
  }
  if (header.coded_size > job.capacity + job.overflow_size) {
    return absl::DataLossError(absl::StrCat(
        "the compressed size is ", header.coded_size, " bytes, but only ",
        job.capacity + job.overflow_size, " were given; pass the spill too"));
  }
  Tile tile;
  for (uint64_t at = 0; at < job.plain_size; at += tile_bytes) {
    for (uint32_t part = 0; part < parts; ++part) {
      const uint64_t number = at / kRawBytes + part;
      const absl::Status status =
          ReadRecord(job, number, start, header.coded_size, tile[part]);
      if (!status.ok()) {
        return Annotate(
            status, absl::StrCat("compressed record ", number, " is damaged"));
      }
    }
    StoreTile(job.kind, tile, job.plain + at,
              std::min(tile_bytes, job.plain_size - at));
  }
  return absl::OkStatus();
}

}  // namespace ferry::internal::codec
