// MemberRules with a lock and a link: where the training thread and the lighthouse meet.

#ifndef STAYLINE_MANAGER_MEMBERSHIP_H_
#define STAYLINE_MANAGER_MEMBERSHIP_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "client/link.h"
#include "protocol/member_rules.h"

namespace stayline {

// Thread-safe.
class Membership final : client::LinkObserver {
 public:
  // Called on the link's thread, with no lock held.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnRevoked(QuorumId quorum, const absl::Status& reason) = 0;
    virtual void OnProgress() = 0;
    virtual void OnKill() = 0;
  };

  // With no link, nothing is sent and the Await methods are not to be called.
  Membership(protocol::Hello identity, int max_vetoes, absl::Duration timeout,
             std::unique_ptr<client::Link> link);

  void Start(Observer& observer);
  // Leaves the job, and ends the calls to the observer.
  void Stop();

  // Waits for the lighthouse's first answer, and returns its heartbeat interval.
  absl::StatusOr<absl::Duration> AwaitWelcome(absl::Duration timeout);

  absl::Status Describe(protocol::Layout layout, std::vector<protocol::Handles> shards);

  // Asks for a quorum and waits for it. Fails at `deadline`, which stays the timeout away while the
  // replica is on standby or a member heals; or if the replica is out of the job, or free to go and
  // wants to; or if it has a step underway that cannot be kept.
  absl::StatusOr<protocol::QuorumSlot> AwaitQuorum(const protocol::Intent& intent,
                                                   absl::Time& deadline);

  absl::Status AwaitChange(absl::Duration timeout);

  // Gives up the slot. A replica that wanted to leave does so now, unless it must save first.
  void ExitQuorum(const std::string& reason, std::optional<protocol::FailureReport> failure);
  void Withdraw();
  void RequestLeave();
  void SetShrinkOnly(bool shrink_only);

  // Hands the state over, and returns whether this replica is to save it. If so, ReportSave
  // follows.
  bool AwaitTurnToSave(bool finishing);
  void ReportSave(bool done);

  // Leaves at once, whatever the training thread is doing.
  void Resign(const absl::Status& error);
  // Waits a moment for the lighthouse to take note, in case the process ends next. Returns why the
  // replica is out of the job.
  absl::Status Depart(bool finished);

  // Calls `function` on the rules, for their methods that send nothing.
  template <typename Function>
  auto With(const Function& function) {
    const MutexLock lock(mutex_);
    return function(rules_);
  }

 private:
  void OnConnected() override;
  void OnMessage(const protocol::Downward& message) override;
  void OnHeartbeatDue() override;
  void OnDisconnected(const absl::Status& reason) override;

  // Sending under the lock keeps the messages in the order of the state that they report.
  void Send(protocol::Upward message) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DepartIfFree() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void DepartLocked(bool finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitFarewell() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string WaitReason() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const absl::Duration timeout_;
  Observer* observer_ = nullptr;

  Mutex mutex_;
  CondVar changed_;
  protocol::MemberRules rules_ ABSL_GUARDED_BY(mutex_);
  bool streaming_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time progress_heard_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  std::optional<protocol::Welcome> welcome_ ABSL_GUARDED_BY(mutex_);  // The latest.
  // Why there is no lighthouse, from the end of one stream to the welcome on another.
  absl::Status outage_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<client::Link> link_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_MEMBERSHIP_H_
