// The part of a ReplicaMachine that takes one checkpoint, which the shards write in the background,
// through its stages. No shard publishes its file before all have written theirs, and none removes
// an older one before all have published. So whenever one dies, the newest complete checkpoint
// stays complete.

#ifndef STAYLINE_PROTOCOL_WRITING_H_
#define STAYLINE_PROTOCOL_WRITING_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "protocol/sequence.h"

namespace stayline::protocol {

class Writing {
 public:
  struct Write {
    Version version;
    Folder folder = Folder::kJob;
    int older_kept = 0;
    WriteStage stage = WriteStage::kWriting;  // That all shards have reached.
    absl::Status status = {};
    std::string path = {};
    absl::Duration busy = {};    // As in result::Write.
    absl::Duration waited = {};  // For it, by the replica.
  };

  // How long to wait: for one write at most `longest` in all, and not for a disk that has been idle
  // for `patience`.
  struct Wait {
    absl::Duration longest = absl::InfiniteDuration();
    absl::Duration patience = absl::InfiniteDuration();
    WriteStage enough = WriteStage::kOver;  // The shards see to the rest, as far as they may.
  };

  // A disk that has been idle for this long is reported.
  static constexpr absl::Duration kStalledAfter = absl::Seconds(5);

  // A write fails once its disk has been idle for `timeout`, or a minute if that is longer.
  Writing(Sequence& sequence, int shard_count, absl::Duration timeout);

  absl::Duration timeout() const { return timeout_; }
  // Null if none is under way.
  const Write* current() const { return write_.has_value() ? &*write_ : nullptr; }

  // The shards have begun the write that `snapshot` asks for. Confirm or Cancel comes next.
  void OnBegun(const action::BeginSnapshot& snapshot);
  // The snapshot is sound.
  void Confirm();
  void Cancel();
  // Gives the write if it is over then, with an error unless it has been published.
  void Advance(const Wait& wait, const Then<std::optional<Write>>& then);

 private:
  void OnStage(const result::Write& reached);
  Write Fail(const absl::Status& status);

  Sequence& sequence_;
  const int shard_count_;
  const absl::Duration timeout_;
  std::optional<Write> write_;
  bool reported_stall_ = false;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_WRITING_H_
