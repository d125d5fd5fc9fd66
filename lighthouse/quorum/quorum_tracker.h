// A job's latest quorum, from its offers to its end: who is a member, asking them to end it,
// revoking it, and taking over one that an earlier lighthouse formed. formation.h decides on the
// next.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_QUORUM_TRACKER_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_QUORUM_TRACKER_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"

#include "lighthouse/quorum/context.h"
#include "lighthouse/quorum/formation.h"
#include "lighthouse/quorum/job_log.h"
#include "lighthouse/quorum/replica_table.h"
#include "lighthouse/quorum/selection.h"

namespace stayline::lighthouse {

// It keeps the replicas' marks of membership up to date, such as `member` and `healing`.
class QuorumTracker {
 public:
  QuorumTracker(ReplicaTable& replicas, JobLog& log) : replicas_(replicas), log_(log) {}

  bool exists() const { return latest_.has_value(); }
  // No member has left it yet.
  bool runs() const { return exists() && !latest_->ending; }
  // These two are for one that exists.
  QuorumId id() const { return latest_->id; }
  const std::set<ReplicaName>& names() const { return latest_->names; }
  // If it is an earlier lighthouse's: the members that have yet to reconnect.
  std::vector<std::string> Absent() const;

  // Gives the quorum of `decision` its id, and offers it. `departed` may explain a loss of steps.
  std::shared_ptr<const protocol::Quorum> Install(const Context& context, Decision decision,
                                                  const Departed& departed);
  // Fits in a replica that has just got its name. It may tell of a quorum to take over.
  void Resume(const Context& context, Replica& replica);
  // `replica` has said which version it has, and which quorum it is in.
  void OnStanding(const Context& context, Replica& replica, const std::optional<QuorumId>& claimed);
  // A member has moved state, so the others are to go on waiting.
  void OnProgress(const Context& context);
  void OnExit(const Context& context, const Replica& member, const protocol::Exit& exit);
  // It does not wait for an absent member that `is_gone`.
  void OnTick(const Context& context, absl::FunctionRef<bool(const ReplicaName&)> is_gone);
  void ExtendDeadline(absl::Time until);

  // Asks the members to end it, if `next` would have others, or if they have no leader and need
  // wait for none.
  void AskForChange(const Context& context, const Selection& next, bool leader_is_absent);
  // Revokes it, and goes on without `member`, which lives. `why` completes a sentence about that.
  void LeaveOut(const Context& context, Replica& member, const std::string& why);
  void Revoke(const Context& context, const std::string& reason);
  // The job has finished, or has been at another lighthouse.
  void Forget() { latest_.reset(); }

 private:
  struct Latest {
    QuorumId id;
    Version version;
    std::set<ReplicaName> names;
    bool for_finishing = false;
    bool for_trial = false;
    bool ending = false;
    std::optional<std::string> revocation;  // Why it was revoked.
    std::set<ReplicaName> absent;
    absl::Time absent_until;
    absl::Time progress_told_at = absl::InfinitePast();
  };

  void TakeOver(const Context& context, const Replica& witness);
  void LeaveOutLateMembers(const Context& context);

  ReplicaTable& replicas_;
  JobLog& log_;
  std::optional<Latest> latest_;
  uint64_t highest_counter_ = 0;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_QUORUM_TRACKER_H_
