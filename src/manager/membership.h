// MemberRules with a lock and a link: where the training thread and the lighthouse meet.

#ifndef STAYLINE_MANAGER_MEMBERSHIP_H_
#define STAYLINE_MANAGER_MEMBERSHIP_H_

#include <memory>
#include <stop_token>
#include <string>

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
  struct Admission {
    protocol::Seat seat;
    // Stopped, on the link's thread, when the quorum is revoked.
    std::stop_token revoked;
  };

  Membership(protocol::Hello identity, protocol::Handles handles,
             std::unique_ptr<client::Link> link);
  ~Membership() override;

  // Waits for the lighthouse's first answer.
  absl::Status AwaitWelcome(absl::Duration timeout);

  void Describe(protocol::Layout layout);

  // Asks for a quorum and waits for it. Fails at `deadline`, or if the replica is out of the job.
  absl::StatusOr<Admission> AwaitQuorum(const protocol::Intent& intent, absl::Time deadline);

  absl::Status AwaitChange(absl::Duration timeout);

  // Gives up the seat. A replica that wanted to leave does so now.
  void Vacate(const std::string& reason);
  // Tells the lighthouse that the seat was given up, which a later request would do too.
  void Withdraw();
  void RequestLeave();
  // Waits a moment for the lighthouse to take note, in case the process ends next.
  void Depart(bool finished);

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
  void DepartLocked(bool finished) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitFarewell() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string WaitReason() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;

  Mutex mutex_;
  CondVar changed_;
  protocol::MemberRules rules_ ABSL_GUARDED_BY(mutex_);
  std::stop_source revoke_ ABSL_GUARDED_BY(mutex_);
  bool streaming_ ABSL_GUARDED_BY(mutex_) = false;
  bool welcomed_ ABSL_GUARDED_BY(mutex_) = false;  // Ever.
  // Why there is no lighthouse, from the end of one stream to the welcome on another.
  absl::Status outage_ ABSL_GUARDED_BY(mutex_);

  // Last, so that its threads have ended before the rest is destroyed.
  const std::unique_ptr<client::Link> link_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_MEMBERSHIP_H_
