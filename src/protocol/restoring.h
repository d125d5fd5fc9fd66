// The part of a ReplicaMachine that replaces the replica's state: by that of the quorum's holders,
// which is healing, or by the newest checkpoint that is whole on all shards, which is resuming.

#ifndef STAYLINE_PROTOCOL_RESTORING_H_
#define STAYLINE_PROTOCOL_RESTORING_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "protocol/member_rules.h"
#include "protocol/sequence.h"
#include "protocol/timing.h"

namespace stayline::protocol {

class Restoring {
 public:
  enum class Origin : uint8_t { kNone, kPeers, kCheckpoint };

  Restoring(Sequence& sequence, MemberRules& rules, Timing& timing,
            std::function<uint64_t()> draw_nonce)
      : sequence_(sequence), rules_(rules), timing_(timing), draw_nonce_(std::move(draw_nonce)) {}

  // For a replica that is connected to a quorum whose version it does not hold.
  void Heal(const Then<absl::Status>& then);

  // Whether a folder may have something newer than what the quorum of the slot would start from.
  void LookForNewer(const Then<absl::StatusOr<bool>>& then);
  // Loads the newest such checkpoint, and says whether there was one. The replica has no slot.
  void Resume(std::shared_ptr<const Quorum> quorum, Then<absl::StatusOr<bool>> then);
  // Its healing has broken off midway, and with no state it can found no quorum. One that is
  // damaged does not count, for it knows that its peers hold a sound state.
  bool is_stateless() const { return !rules_.version().has_value() && !rules_.damaged(); }
  // Resume, for such a replica.
  void ResumeWithNoQuorum(const Then<absl::StatusOr<bool>>& then);

  // What has replaced the state most recently, since the last call.
  Origin TakeOrigin() { return std::exchange(origin_, Origin::kNone); }

 private:
  struct Candidate {
    Version version;
    Folder folder = Folder::kJob;

    friend auto operator<=>(const Candidate&, const Candidate&) = default;
  };

  // Takes what has been opened through `stage` and those after it.
  void Restore(action::Restore::Stage stage, bool copy_first, const Then<absl::Status>& then);
  void OnHealed(const std::optional<Version>& before, const std::vector<Rank>& sources,
                uint64_t bytes, absl::Duration time);

  // The newest past `step` that shard 0 has a file of, and has not found wanting.
  std::optional<Candidate> Newest(const result::Checkpoints& found, Step step) const;
  void TryNextCheckpoint();
  void OnOpened(const Candidate& candidate, const result::Done& opened);
  void OnNoneLeft();
  void ReportRollback(Step to);
  void Finish(const absl::StatusOr<bool>& resumed);

  Sequence& sequence_;
  MemberRules& rules_;
  Timing& timing_;
  const std::function<uint64_t()> draw_nonce_;
  Origin origin_ = Origin::kNone;
  std::set<Candidate> rejected_;

  // The Resume in progress.
  std::shared_ptr<const Quorum> quorum_;
  Step furthest_;  // That the job is known to have come.
  absl::Status damage_;
  Then<absl::StatusOr<bool>> then_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_RESTORING_H_
