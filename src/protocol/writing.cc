#include "protocol/writing.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_format.h"

#include "base/status.h"

namespace stayline::protocol {

Writing::Writing(Sequence& sequence, int shard_count, absl::Duration timeout)
    : sequence_(sequence),
      shard_count_(shard_count),
      timeout_(std::max(timeout, absl::Minutes(1))) {}

void Writing::OnBegun(const action::BeginSnapshot& snapshot) {
  write_ = {snapshot.version, *snapshot.to_folder, snapshot.older_kept};
  reported_stall_ = false;
}

// A single shard has nobody to wait for, so its checkpoint is durable without a further call.
void Writing::Confirm() {
  if (shard_count_ == 1) sequence_.Do(action::PublishDraft{});
}

void Writing::Cancel() {
  sequence_.Do(action::EndWrite{});
  write_.reset();
}

void Writing::Advance(const Wait& wait, const Then<std::optional<Write>>& then) {
  if (!write_.has_value()) return then(std::nullopt);
  const action::AwaitWrite await = {
      .stage = static_cast<WriteStage>(static_cast<int>(write_->stage) + 1),
      .longest = std::max(wait.longest - write_->waited, absl::ZeroDuration()),
      .patience = std::min(wait.patience, reported_stall_ ? timeout_ : kStalledAfter)};
  sequence_.Run(await, [=, this, start = sequence_.now()](const result::Write& write) {
    write_->path = write.path;
    write_->busy = write.busy;
    write_->waited += std::min(sequence_.now() - start, await.longest);
    if (!write.status.ok()) return then(Fail(write.status));
    if (write.stage >= await.stage) {
      write_->stage = await.stage;
      OnStage(write);
      if (await.stage < wait.enough) return Advance(wait, then);
      return then(std::exchange(write_, std::nullopt));
    }
    if (write.idle >= timeout_) {
      return then(Fail(Error(kDeadline, write.path, ": the disk has not answered for ",
                             absl::FormatDuration(timeout_))));
    }
    if (write.idle >= kStalledAfter && !std::exchange(reported_stall_, true)) {
      sequence_.Log(LogLevel::kWarning, "the disk has stalled, and step ",
                    write_->version.step.value(), " is still being saved to ", write.path);
    }
    const bool waits_on = write_->waited < wait.longest && write.idle < wait.patience;
    waits_on ? Advance(wait, then) : then(std::nullopt);
  });
}

void Writing::OnStage(const result::Write& reached) {
  const Version& version = write_->version;
  if (write_->stage == WriteStage::kDrafted && shard_count_ > 1) {
    sequence_.Do(action::PublishDraft{});
  } else if (write_->stage == WriteStage::kPublished) {
    const Event event = {.kind = Event::Kind::kCheckpoint,
                         .step = version.step,
                         .quorum = version.committed_by,
                         .reason = absl::StrFormat(
                             "saved step %d to %s in %.1f ms", version.step.value(), reached.path,
                             absl::ToDoubleMilliseconds(reached.published_after)),
                         .file = reached.path};
    sequence_.Do(action::Record{event, true});
    if (write_->folder != Folder::kAside) {
      sequence_.Do(action::MarkCheckpoint{version.step, write_->folder});
    }
  } else if (write_->stage == WriteStage::kVerified) {
    // An older checkpoint counts only once all shards have read it through.
    Version oldest_kept;
    if (std::ssize(reached.whole) == write_->older_kept) {
      oldest_kept = reached.whole.empty() ? version : reached.whole.back();
    }
    sequence_.Do(action::RemoveBefore{oldest_kept});
  }
}

Writing::Write Writing::Fail(const absl::Status& status) {
  Write over = *write_;
  if (over.stage < WriteStage::kPublished) over.status = status;
  Cancel();
  return over;
}

}  // namespace stayline::protocol
