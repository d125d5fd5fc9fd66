// The part of a ReplicaMachine that talks to the lighthouse: it sends what MemberRules return while
// there is a stream, and has the waits for the lighthouse's answers. It also ends quorums, which
// every other part does through it.

#ifndef STAYLINE_PROTOCOL_MEMBERSHIP_H_
#define STAYLINE_PROTOCOL_MEMBERSHIP_H_

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "protocol/member_rules.h"
#include "protocol/sequence.h"

namespace stayline::protocol {

class Membership {
 public:
  Membership(Sequence& sequence, MemberRules& rules) : sequence_(sequence), rules_(rules) {}

  // Events, as in ReplicaMachine.
  void OnConnected();
  void OnMessage(const Downward& message, absl::Time now);
  void OnDisconnected(const absl::Status& reason);
  void OnRequest(const Request& request);
  void OnInterruption(QuorumId quorum, const absl::Status& reason);
  void OnLoss(const absl::Status& loss);

  // It is dropped if there is no stream; the rules say all again on the next. But a Leave always
  // goes to the link, which it ends.
  void Send(Upward message);

  // These hold from the welcome on.
  absl::Duration heartbeat_timeout() const;
  // When the lighthouse last said that some replica is moving state.
  absl::Time progress_heard_at() const { return progress_heard_at_; }
  std::string WhyNoQuorum() const;

  // The present quorum, for which the rules have a slot.
  const Quorum& quorum() const { return *rules_.slot()->quorum; }
  // Whether the slot is good for a step.
  absl::Status CheckSlot(const Intent& intent) const;
  // Gives up the slot, if there is one. A replica that wanted to leave does so now, unless it must
  // save first.
  void ExitQuorum(const absl::Status& reason);
  // The same where members may be waiting for this one to connect, and it may never ask again.
  void Withdraw(const absl::Status& reason);
  // Whether a quorum of several has failed since the last call.
  bool TakeLostPeer() { return std::exchange(lost_peer_, false); }

  // Slows down a replica whose quorums keep failing, so that it does not flood the others.
  void CountAttempt(bool succeeded);
  void BackOff(const Then<>& then);

  void AwaitWelcome(absl::Duration timeout, const Then<absl::Status>& then);
  void AwaitChange(absl::Duration timeout, const Then<absl::Status>& then);
  // Hands the state over, and says whether this replica is to save it. If so, ReportSave follows.
  void AwaitTurnToSave(bool finishing, const Then<bool>& then);
  void ReportSave(bool done) { Send(rules_.OnSave(done)); }

  // Records that the job stops, and has the replica leave with `reason`.
  void AnnounceStop(Step step, QuorumId quorum, const absl::Status& reason);
  // Takes the replica out of the job, and waits a moment for the lighthouse to take note, in case
  // the process ends next. Gives the reason why it is out.
  void Depart(bool finished, const Then<absl::Status>& then);
  bool departed() const { return departed_; }

 private:
  const std::string& name() const { return rules_.name().text; }
  // Calls `then` with whether `done` came to hold before `deadline` did.
  void Await(const std::function<bool()>& done, const std::function<absl::Time()>& deadline,
             const Then<bool>& then);
  void LeaveIfFree();
  void Leave(bool finished);

  Sequence& sequence_;
  MemberRules& rules_;

  bool streaming_ = false;
  std::optional<Welcome> welcome_;  // The latest.
  bool was_offered_ = false;        // Any quorum, ever.
  // Why there is no lighthouse, from the end of one stream to the welcome on another.
  absl::Status outage_;
  absl::Time progress_heard_at_ = absl::InfinitePast();

  absl::Status interruption_;  // Of the present quorum.
  bool lost_peer_ = false;
  int failures_in_a_row_ = 0;
  bool backed_off_ = false;  // Since the last of them.
  bool departed_ = false;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_MEMBERSHIP_H_
