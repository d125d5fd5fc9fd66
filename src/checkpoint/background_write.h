// Writes one shard's checkpoint on a thread of its own, through the stages of protocol::WriteStage.
// No call touches the disk, so one that hangs holds up only that thread.

#ifndef STAYLINE_CHECKPOINT_BACKGROUND_WRITE_H_
#define STAYLINE_CHECKPOINT_BACKGROUND_WRITE_H_

#include <memory>
#include <thread>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "checkpoint/folder.h"
#include "checkpoint/spool.h"
#include "protocol/actions.h"

namespace stayline::checkpoint {

// For one thread at a time.
class BackgroundWrite {
 public:
  // As in action::BeginSnapshot, but with no `parts` for one file. With some, the spool must have a
  // copy, and a `part` above 0 is all that is written.
  struct Options {
    Version version;
    int older_kept = 0;
    int part = 0;
    int parts = 0;
    absl::Status obstacle = {};  // If there is one, the write fails with it and touches no disk.
  };

  BackgroundWrite(Folder folder, const Options& options, std::shared_ptr<Spool> bytes);
  BackgroundWrite(const BackgroundWrite&) = delete;
  BackgroundWrite& operator=(const BackgroundWrite&) = delete;
  // Completes what it has been told to do, and removes a draft that is not to be published. A
  // thread whose disk has stalled is abandoned.
  ~BackgroundWrite();

  // As the actions of these names. `on_progress` is called now and then while the disk moves.
  protocol::result::Write Await(
      const protocol::action::AwaitWrite& await, const OnProgress& on_progress = [] {}) const;
  // The snapshot has been kept. No part is written before.
  void Confirm();
  void Publish();
  void RemoveBefore(const Version& oldest_kept);
  // `reason` becomes its result, unless it has been told to remove the older checkpoints.
  void Cancel(const absl::Status& reason);

  // Whether the destructor has nothing to wait for.
  bool ended() const;
  // Whether its thread has been waiting for that folder's disk for a long time.
  bool IsStuckIn(const Folder& folder) const;

 private:
  class Writer;

  const std::shared_ptr<Writer> writer_;
  std::thread thread_;
};

}  // namespace stayline::checkpoint

#endif  // STAYLINE_CHECKPOINT_BACKGROUND_WRITE_H_
