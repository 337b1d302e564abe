#include "ferry/loader/batching/batch_cutter.h"

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/types/span.h"
#include "ferry/loader/batch_plan.h"
#include "ferry/loader/batching/permutation.h"
#include "ferry/loader/formats/shard_reader.h"
#include "ferry/loader/token_source.h"
#include "ferry/memory/base/status_macros.h"

namespace ferry::internal {
namespace {

using Tokens = absl::Span<const int32_t>;

constexpr size_t kWindowTokens = 16384;

// The position of the first `token`, or the count.
size_t Find(Tokens tokens, int32_t token) {
  // A group is searched without a branch, so that it vectorises.
  constexpr size_t kGroup = 32;
  const int32_t* data = tokens.data();
  size_t at = 0;
  for (; at + kGroup <= tokens.size(); at += kGroup) {
    int hits = 0;
    for (size_t i = 0; i < kGroup; ++i) hits += data[at + i] == token;
    if (hits != 0) break;
  }
  while (at < tokens.size() && data[at] != token) ++at;
  return at;
}

// The order in which an epoch goes through `length` places of a shard: whole
// blocks shuffled, and then the rest.
class BlockOrder {
 public:
  struct Run {
    uint64_t start;
    uint64_t size;
  };

  // If `block` is 0, nothing is shuffled.
  BlockOrder(uint64_t length, uint64_t block, uint64_t key)
      : length_(length),
        block_(block),
        blocks_(block == 0 ? 0 : length / block),
        key_(key) {}

  uint64_t length() const { return length_; }

  // Where `offset` lies in the file, and how much of its block is left.
  Run At(uint64_t offset) const {
    if (offset >= blocks_ * block_) return {offset, length_ - offset};
    const uint64_t within = offset % block_;
    return {Permute(offset / block_, blocks_, key_) * block_ + within,
            block_ - within};
  }

 private:
  uint64_t length_;
  uint64_t block_;
  uint64_t blocks_;
  uint64_t key_;
};

}  // namespace

void TokenBuffer::Write(size_t at, Tokens tokens) const {
  if (wide) {
    std::copy(tokens.begin(), tokens.end(), static_cast<int64_t*>(data) + at);
  } else {
    std::copy(tokens.begin(), tokens.end(), static_cast<int32_t*>(data) + at);
  }
}

// One try at cutting a batch from the shard that is open.
class BatchCutter::Attempt {
 public:
  Attempt(BatchCutter& cutter, const BatchPlan& plan, const BatchSize& size,
          const BatchBuffers& out, const BlockOrder& order, uint64_t offset)
      : cutter_(cutter),
        shard_(cutter.reader_->shard()),
        plan_(plan),
        size_(size),
        out_(out),
        order_(order),
        offset_(offset) {}

  // False if the shard ends first.
  absl::StatusOr<bool> Cut() {
    FERRY_ASSIGN_OR_RETURN(const bool whole,
                           plan_.rule == BatchRule::kContiguous
                               ? CutContiguous()
                               : CutDocuments());
    if (whole && plan_.bos_token) FERRY_RETURN_IF_ERROR(FinishCumSeqlens());
    return whole;
  }

  uint64_t offset() const { return offset_; }

 private:
  absl::StatusOr<bool> CutContiguous() {
    const uint64_t step = uint64_t{size_.tokens} * plan_.world_size;
    if (offset_ + step > order_.length()) return false;
    const uint64_t first = offset_ + uint64_t{size_.tokens} * plan_.rank;
    for (size_t done = 0; done < size_.tokens;) {
      const BlockOrder::Run run = order_.At(first + done);
      const size_t count =
          std::min<uint64_t>({run.size, size_.tokens - done, kWindowTokens});
      // One token more, so that a block's last input has its true target.
      cutter_.window_size_ = 0;
      FERRY_ASSIGN_OR_RETURN(const Tokens tokens,
                             cutter_.Peek(run.start, count + 1));
      const Tokens inputs = tokens.first(count);
      out_.inputs.Write(done, inputs);
      out_.targets.Write(done, tokens.subspan(1));
      for (size_t at = 0; plan_.bos_token && at < count; ++at) {
        at += Find(inputs.subspan(at), *plan_.bos_token);
        if (at < count) StartDocument(done + at);
      }
      done += count;
    }
    offset_ += step;
    return true;
  }

  // Every rank goes through the spans of all ranks, to know where its own are.
  absl::StatusOr<bool> CutDocuments() {
    for (int rank = 0; rank < plan_.world_size; ++rank) {
      for (size_t taken = 0; taken <= size_.tokens;) {
        FERRY_ASSIGN_OR_RETURN(const bool found, SkipToDocument());
        if (!found) return false;
        FERRY_ASSIGN_OR_RETURN(const size_t length,
                               TakeSpan(taken, rank == plan_.rank));
        taken += length;
      }
    }
    return true;
  }

  // A document belongs to the block that has its BOS token.
  absl::StatusOr<bool> SkipToDocument() {
    while (offset_ < order_.length()) {
      const BlockOrder::Run run = order_.At(offset_);
      FERRY_ASSIGN_OR_RETURN(Tokens tokens, PeekAhead(run.start, run.size));
      const size_t skipped = Find(tokens, *plan_.bos_token);
      offset_ += skipped;
      if (skipped < tokens.size()) return true;
    }
    return false;
  }

  // Takes the span at `offset_`, as tokens `at` and on of a rank's N + 1.
  absl::StatusOr<size_t> TakeSpan(size_t at, bool ours) {
    const BlockOrder::Run run = order_.At(offset_);
    size_t limit =
        std::min<uint64_t>(size_.tokens + 1 - at, shard_.tokens - run.start);
    if (size_.sequence_length != 0) {
      limit = std::min(limit, size_.sequence_length);
    }
    if (ours) StartDocument(at);
    size_t length = 0;
    while (length < limit) {
      FERRY_ASSIGN_OR_RETURN(const Tokens tokens,
                             PeekAhead(run.start + length, limit - length));
      const size_t own_bos = length == 0 ? 1 : 0;
      const size_t count =
          own_bos + Find(tokens.subspan(own_bos), *plan_.bos_token);
      if (ours) WriteSpan(at + length, tokens.first(count));
      length += count;
      if (count < tokens.size()) break;
    }
    offset_ += std::min<uint64_t>(length, run.size);
    return length;
  }

  // From 1 to `limit` tokens at `start`.
  absl::StatusOr<Tokens> PeekAhead(uint64_t start, uint64_t limit) {
    FERRY_ASSIGN_OR_RETURN(
        const Tokens tokens,
        cutter_.Peek(start,
                     std::min<uint64_t>(kWindowTokens, shard_.tokens - start)));
    return tokens.subspan(0, limit);
  }

  // Inputs are the first N of the N + 1 tokens, and targets the last N.
  void WriteSpan(size_t at, Tokens tokens) const {
    if (at == 0) {
      out_.targets.Write(0, tokens.subspan(1));
    } else {
      out_.targets.Write(at - 1, tokens);
    }
    out_.inputs.Write(at, tokens.subspan(0, size_.tokens - at));
  }

  void StartDocument(size_t at) {
    if (at == 0 || at >= size_.tokens) return;
    if (documents_ < out_.cum_seqlens.size()) {
      out_.cum_seqlens[documents_] = static_cast<int32_t>(at);
    }
    ++documents_;
  }

  absl::Status FinishCumSeqlens() const {
    const absl::Span<int32_t> rows = out_.cum_seqlens;
    if (documents_ >= rows.size() && !plan_.merge_excess_documents) {
      return absl::ResourceExhaustedError(absl::StrCat(
          shard_.path, ": a batch has ", documents_, " documents, which take ",
          documents_ + 1, " rows of cum_seqlens, but it has ", rows.size(),
          "; give it more rows, or set merge_excess_documents"));
    }
    rows[0] = 0;
    std::fill(rows.begin() + std::min(documents_, rows.size() - 1), rows.end(),
              static_cast<int32_t>(size_.tokens));
    return absl::OkStatus();
  }

  BatchCutter& cutter_;
  const TokenShard& shard_;
  const BatchPlan& plan_;
  const BatchSize& size_;
  const BatchBuffers& out_;
  const BlockOrder& order_;
  uint64_t offset_;
  size_t documents_ = 1;
};

BatchCutter::BatchCutter(std::shared_ptr<const TokenSource> source,
                         uint64_t epochs)
    : source_(std::move(source)), epochs_(epochs), window_(kWindowTokens + 1) {}

absl::StatusOr<std::optional<BatchPosition>> BatchCutter::Cut(
    const BatchPlan& plan, const BatchSize& size, const BatchPosition& from,
    const BatchBuffers& out) {
  assert(!plan.shuffle_seed || plan.shuffle_block > 0);
  assert(!plan.bos_token || out.cum_seqlens.size() >= 2);
  const absl::Span<const TokenShard> shards = source_->shards();
  const bool contiguous = plan.rule == BatchRule::kContiguous;
  BatchPosition at = from;
  bool whole_epoch = false;
  while (epochs_ == 0 || at.epoch < epochs_) {
    whole_epoch |= at.shard == 0 && at.offset == 0;
    const uint64_t key = Mix(Mix(0, plan.shuffle_seed.value_or(0)), at.epoch);
    const uint64_t index =
        plan.shuffle_seed ? Permute(at.shard, shards.size(), key) : at.shard;
    FERRY_RETURN_IF_ERROR(OpenShard(shards[index]));
    // A shard's last token is a target, and never an input.
    const BlockOrder order(shards[index].tokens - (contiguous ? 1 : 0),
                           plan.shuffle_block, Mix(key, index));
    Attempt attempt(*this, plan, size, out, order, at.offset);
    FERRY_ASSIGN_OR_RETURN(const bool whole, attempt.Cut());
    if (whole) {
      at.offset = attempt.offset();
      ++at.batches;
      return at;
    }
    at.offset = 0;
    if (++at.shard < shards.size()) continue;
    if (whole_epoch) {
      return absl::InvalidArgumentError(absl::StrCat(
          source_->name(), ": no shard is long enough for a batch of ",
          size.tokens, " + 1 tokens on each of ", plan.world_size, " ranks",
          contiguous ? "; use a smaller batch or more data"
                     : absl::StrCat(", in documents that start with token ",
                                    *plan.bos_token,
                                    "; check bos_token and the batch size")));
    }
    at.shard = 0;
    ++at.epoch;
  }
  return std::nullopt;
}

absl::Status BatchCutter::OpenShard(const TokenShard& shard) {
  if (reader_ && &reader_->shard() == &shard) return absl::OkStatus();
  window_size_ = 0;
  FERRY_ASSIGN_OR_RETURN(reader_,
                         ShardReader::Open(shard, source_->vocab_size()));
  return absl::OkStatus();
}

absl::StatusOr<Tokens> BatchCutter::Peek(uint64_t start, size_t count) {
  if (start < window_start_ || start - window_start_ >= window_size_) {
    window_size_ = 0;
    FERRY_RETURN_IF_ERROR(
        reader_->Read(start, absl::MakeSpan(window_.data(), count)));
    window_start_ = start;
    window_size_ = count;
  }
  return Tokens(window_.data(), window_size_).subspan(start - window_start_);
}

}  // namespace ferry::internal
