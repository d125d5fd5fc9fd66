#include "manager/snapshotter.h"

#include <fcntl.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory_limit.h"
#include "base/status.h"
#include "checkpoint/layout.h"
#include "protocol/writing.h"

namespace stayline {

using checkpoint::Spool;
using protocol::SnapshotWish;

// A snapshot's memory has this part of its size to spare, for the headers and for metadata that
// grows.
constexpr uint64_t kHeadroom = 256;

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
  constexpr absl::Duration kMostAboveTheGuess = absl::Milliseconds(20);
  last_cost_ = std::min(cost, kMostGrowth * last_cost_.value_or(cost));
  const absl::Duration charged =
      prepaid_.has_value() ? std::min(*last_cost_, *prepaid_ + kMostAboveTheGuess) : *last_cost_;
  // Checkpoints are taken whatever they cost, and their debt does not pile up.
  credit_ = std::min(credit_, std::max(credit_, absl::ZeroDuration()) - charged);
  if (prepaid_.has_value()) credit_ += std::min(charged, *std::exchange(prepaid_, std::nullopt));
}

Snapshotter::Snapshotter(heal::StateCapture& capture, CheckpointStore& checkpoints,
                         checkpoint::OnProgress on_progress)
    : capture_(capture), checkpoints_(checkpoints), on_progress_(std::move(on_progress)) {}

SnapshotWish Snapshotter::Wish() {
  const absl::Time now = SteadyNow();
  const absl::Duration time = now - std::exchange(wished_at_, now).value_or(now);
  if (!budget_.Earn(time, reading_ != nullptr)) return SnapshotWish::kNotYet;
  // With no launcher it wants one only to learn how much memory its saves are going to need.
  const bool wanted =
      checkpoints_.store_id() != 0 || (!knows_size_ && checkpoints_.has_job_folder());
  return wanted ? SnapshotWish::kWanted : SnapshotWish::kIndifferent;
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
  const bool first = !std::exchange(knows_size_, true);
  if (!action.to_memory) own_copy_.reset();
  if (action.optional && !budget_.Affords(bytes)) {
    if (first && action.to_memory) AllocateAhead(bytes);
    return absl::OkStatus();
  }
  if (action.hashes) {
    ASSIGN_OR_RETURN(const std::vector<heal::StateCapture::Entry> entries, capture_.Replicated());
    for (const auto& [piece, entry] : entries) work.to_hash.push_back(entry->buffer);
  }
  RETURN_IF_ERROR(PrepareCopy(action, work));
  // A small state is read sooner than a thread would start.
  const uint64_t size = work.spool != nullptr ? work.spool->size() : bytes;
  reading_ = std::make_unique<SnapshotReading>(std::move(work), size >= Spool::kWindowBytes);
  return action.at_once ? AwaitReading(protocol::Writing::kStalledAfter).status : absl::OkStatus();
}

absl::Status Snapshotter::PrepareCopy(const protocol::action::BeginSnapshot& action,
                                      SnapshotReading::Work& work) {
  checkpoint::BackgroundWrite::Options write = {
      action.version, action.older_kept, action.part,
      checkpoint::PartsFor(work.snapshot.Buffers(), action.parts)};
  const bool saves = action.to_folder.has_value();
  const bool helps = write.part > 0 && write.part < write.parts && !checkpoints_.is_writing();
  const bool to_store = action.to_memory && checkpoints_.store_id() != 0;
  if (!to_store && !saves && !helps) return absl::OkStatus();

  ASSIGN_OR_RETURN(checkpoint::Encoder encoder,
                   checkpoint::Encoder::For(checkpoints_.owner(), work.snapshot));
  const uint64_t size = encoder.size();
  const bool large = size >= Spool::kWindowBytes;
  if (to_store) ClaimMemory(action.version, size);
  std::optional<checkpoint::Extent> copy;
  if (in_memory_.has_value()) {
    copy = in_memory_->bytes;
  } else if ((saves || helps) && large && !action.streams) {
    copy = OwnCopy(size, !to_store && action.to_folder == protocol::Folder::kJob);
  }
  if (!copy.has_value() && !saves) return absl::OkStatus();

  work.encoder = std::move(encoder);
  work.spool = std::make_shared<Spool>(size, copy);
  writes_ = saves || helps;
  streams_ = large && !copy.has_value();
  if (streams_) write.parts = 0;
  const protocol::Folder folder = action.to_folder.value_or(protocol::Folder::kJob);
  // Each thread that is stuck holds a snapshot's memory. One that is streamed holds none.
  if (writes_ && !action.streams && checkpoints_.IsStuck(folder)) {
    write.obstacle = Error(kDeadline, "the disk of ", checkpoints_.Get(folder).path().native(),
                           " is still stalled");
  }
  if (writes_) checkpoints_.BeginWrite(folder, write, work.spool);
  return absl::OkStatus();
}

// So that the first copies fit into a step, as later ones do.
void Snapshotter::AllocateAhead(uint64_t bytes) {
  if (bytes < Spool::kWindowBytes) return;
  const uint64_t size = bytes + (bytes / kHeadroom);
  std::vector<checkpoint::Extent> places;
  if (checkpoints_.store_id() != 0) {
    places = checkpoints_.Reserve(size);
  } else if (OwnCopy(bytes, true).has_value()) {
    // With a count of its own, so that the copy is not taken to be in use.
    places = {{std::make_shared<Fd>(fcntl(own_copy_->file->get(), F_DUPFD_CLOEXEC, 0)), 0,
               own_copy_->size}};
  }
  allocator_ = std::jthread([places = std::move(places)](const std::stop_token& stop) {
    for (const checkpoint::Extent& place : places) place.Allocate(stop);
  });
}

std::optional<checkpoint::Extent> Snapshotter::OwnCopy(uint64_t size, bool keeps) {
  if (own_copy_.has_value() && own_copy_->size >= size && own_copy_->file.use_count() == 1) {
    return own_copy_->Slice(0, size);
  }
  own_copy_.reset();
  const std::optional<checkpoint::Extent> copy = checkpoint::AllocateCopy(
      size + (size / kHeadroom), checkpoints_.owner().shard_count, AvailableMemory());
  if (keeps) own_copy_ = copy;
  return copy.has_value() ? std::optional(copy->Slice(0, size)) : std::nullopt;
}

void Snapshotter::ClaimMemory(const Version& version, uint64_t size) {
  constexpr absl::Duration kTryAgainAfter = absl::Minutes(10);
  const auto claimed = checkpoints_.Claim(version, size);
  if (claimed.ok()) in_memory_ = *claimed;
  if (claimed.status().code() != kExhausted) return;
  budget_.Suspend(kTryAgainAfter);
  if (std::exchange(reported_shortage_, true)) return;
  LogWarning("no snapshots are kept in memory, as ", claimed.status().message(),
             "; if all replicas die, the job goes back to its last checkpoint");
}

protocol::result::Digest Snapshotter::Await(absl::Duration patience) {
  const absl::Time start = SteadyNow();
  const SnapshotReading::Result& result = AwaitReading(patience);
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

void Snapshotter::Clear() {
  allocator_ = {};
  own_copy_.reset();
  checkpoints_.ClearStore();
}

void Snapshotter::Drop() {
  if (std::exchange(writes_, false)) checkpoints_.EndWrite();
  streams_ = false;
  reading_ = nullptr;
  in_memory_.reset();
}

}  // namespace stayline
