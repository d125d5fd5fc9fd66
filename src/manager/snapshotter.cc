#include "manager/snapshotter.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory_limit.h"
#include "base/status.h"
#include "checkpoint/layout.h"
#include "protocol/writing.h"

namespace stayline {

using checkpoint::Spool;
using protocol::SnapshotWish;

bool SnapshotBudget::Earn(absl::Duration time, bool under_way) {
  // What goes unused is not saved up for many snapshots in a row.
  credit_ = std::min(credit_, kShare * time) + (kShare * time);
  return credit_ >=
         (under_way ? last_cost_.value_or(absl::InfiniteDuration()) : absl::ZeroDuration());
}

bool SnapshotBudget::Affords(uint64_t bytes) {
  // New memory is slow to fill.
  constexpr double kBytesPerSecond = 1e9;
  if (!last_cost_.has_value() && !prepaid_.has_value()) {
    prepaid_ = absl::Seconds(static_cast<double>(bytes) / kBytesPerSecond);
    credit_ -= *prepaid_;
  }
  return credit_ >= absl::ZeroDuration();
}

void SnapshotBudget::Spend(absl::Duration cost) {
  // One that a busy machine has held up is no reason to go without for long.
  constexpr int kMostGrowth = 2;
  last_cost_ = std::min(cost, kMostGrowth * last_cost_.value_or(cost));
  // Checkpoints are taken whatever they cost, and their debt does not pile up.
  credit_ = std::min(credit_, std::max(credit_, absl::ZeroDuration()) - *last_cost_);
  if (prepaid_.has_value())
    credit_ += std::min(*last_cost_, *std::exchange(prepaid_, std::nullopt));
}

Snapshotter::Snapshotter(heal::StateCapture& capture, CheckpointStore& checkpoints,
                         checkpoint::OnProgress on_progress)
    : capture_(capture), checkpoints_(checkpoints), on_progress_(std::move(on_progress)) {}

SnapshotWish Snapshotter::Wish() {
  const absl::Time now = SteadyNow();
  const absl::Duration time = now - std::exchange(wished_at_, now).value_or(now);
  if (!budget_.Earn(time, reading_ != nullptr)) return SnapshotWish::kNotYet;
  return checkpoints_.store_id() != 0 ? SnapshotWish::kWanted : SnapshotWish::kIndifferent;
}

protocol::result::Snapshot Snapshotter::Begin(const protocol::action::BeginSnapshot& action) {
  const absl::Time start = SteadyNow();
  const absl::Status status = Prepare(action);
  pause_ = SteadyNow() - start;
  return {status, reading_ != nullptr, in_memory_.has_value()};
}

absl::Status Snapshotter::Prepare(const protocol::action::BeginSnapshot& action) {
  SnapshotReading::Work work;
  ASSIGN_OR_RETURN(work.snapshot, capture_.Whole(action.version));
  const size_t bytes = work.snapshot.bytes();
  if (action.optional && !budget_.Affords(bytes)) return absl::OkStatus();
  if (action.hashes) {
    ASSIGN_OR_RETURN(const std::vector<heal::StateCapture::Entry> entries, capture_.Replicated());
    for (const auto& [piece, entry] : entries) work.to_hash.push_back(entry->buffer);
  }
  RETURN_IF_ERROR(PrepareCopy(action, work));
  // A small state is read sooner than a thread would start.
  const uint64_t size = work.spool != nullptr ? work.spool->size() : bytes;
  reading_ = std::make_unique<SnapshotReading>(std::move(work), size >= Spool::kWindowBytes);
  return changes_in_steps_ ? AwaitReading(protocol::Writing::kStalledAfter).status
                           : absl::OkStatus();
}

absl::Status Snapshotter::PrepareCopy(const protocol::action::BeginSnapshot& action,
                                      SnapshotReading::Work& work) {
  checkpoint::BackgroundWrite::Options write = {
      action.version, action.older_kept, action.part,
      checkpoint::PartsFor(work.snapshot.Buffers(), action.parts)};
  const bool saves = action.to_folder.has_value();
  const bool helps = write.part > 0 && write.part < write.parts && !checkpoints_.is_writing();
  if (!action.to_memory && !saves && !helps) return absl::OkStatus();

  ASSIGN_OR_RETURN(checkpoint::Encoder encoder,
                   checkpoint::Encoder::For(checkpoints_.owner(), work.snapshot));
  const uint64_t size = encoder.size();
  const bool large = size >= Spool::kWindowBytes;
  if (action.to_memory) ClaimMemory(action.version, size);
  std::optional<checkpoint::Extent> copy;
  if (in_memory_.has_value()) {
    copy = in_memory_->bytes;
  } else if ((saves || helps) && large && !action.streams) {
    copy = checkpoint::AllocateCopy(size, checkpoints_.owner().shard_count, AvailableMemory());
  }
  if (!copy.has_value() && !saves) return absl::OkStatus();

  work.encoder = std::move(encoder);
  work.spool = std::make_shared<Spool>(size, copy);
  writes_ = saves || helps;
  streams_ = large && !copy.has_value();
  if (streams_) write.parts = 0;
  if (writes_) {
    checkpoints_.BeginWrite(action.to_folder.value_or(protocol::Folder::kJob), write, work.spool);
  }
  return absl::OkStatus();
}

void Snapshotter::ClaimMemory(const Version& version, uint64_t size) {
  constexpr absl::Duration kTryAgainAfter = absl::Minutes(10);
  absl::StatusOr<checkpoint::SnapshotStore::Snapshot> claimed = checkpoints_.Claim(version, size);
  if (claimed.ok()) in_memory_ = *std::move(claimed);
  if (claimed.status().code() != kExhausted) return;
  budget_.Suspend(kTryAgainAfter);
  if (std::exchange(reported_shortage_, true)) return;
  LogWarning("no snapshots are kept in memory, as ", claimed.status().message(),
             "; if all replicas die, the job goes back to its last checkpoint");
}

protocol::result::Digest Snapshotter::Await(absl::Duration patience) {
  const absl::Time start = SteadyNow();
  const SnapshotReading::Result& result = AwaitReading(patience);
  changes_in_steps_ |= result.state_changed;
  budget_.Spend(pause_ + (SteadyNow() - start) + result.processor_time);
  return {result.status, result.digest};
}

const SnapshotReading::Result& Snapshotter::AwaitReading(absl::Duration patience) {
  constexpr absl::Duration kTick = absl::Milliseconds(50);
  absl::Time moved_at = SteadyNow();
  for (uint64_t read = reading_->bytes_read();;) {
    if (const SnapshotReading::Result* result = reading_->Await(kTick)) return *result;
    if (std::exchange(read, reading_->bytes_read()) != read) {
      moved_at = SteadyNow();
      on_progress_();
    } else if (streams_ && SteadyNow() - moved_at >= patience) {
      checkpoints_.write().Cancel(Error(kDeadline, "the disk has stalled"));
    }
  }
}

void Snapshotter::Keep() {
  if (in_memory_.has_value()) checkpoints_.Seal(*in_memory_);
  if (std::exchange(writes_, false)) checkpoints_.write().Confirm();
  Drop();
}

void Snapshotter::Drop() {
  if (std::exchange(writes_, false)) checkpoints_.EndWrite();
  streams_ = false;
  reading_ = nullptr;
  in_memory_.reset();
}

}  // namespace stayline
