// Shard 0's ReplicaMachine with a lock, the clocks and a link to the lighthouse. Any thread posts
// events to it. The thread that is in a call of the program's takes its actions.

#ifndef STAYLINE_MANAGER_MACHINE_DRIVER_H_
#define STAYLINE_MANAGER_MACHINE_DRIVER_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"

#include "base/mutex.h"
#include "client/link.h"
#include "protocol/replica_machine.h"

namespace stayline {

class MachineDriver final : client::LinkObserver {
 public:
  // Called on any thread that posts, with no lock held.
  class Observer {
   public:
    virtual ~Observer() = default;
    // The machine says that the quorum is over.
    virtual void OnRevoked(QuorumId quorum, const absl::Status& reason) = 0;
    // The lighthouse says that some replica is moving state.
    virtual void OnProgressElsewhere() = 0;
    virtual void OnKill() = 0;
    // The replica is late, and is to end now; or the job has finished without it.
    virtual void OnOverdue(const std::string& reason) = 0;
    virtual void OnLeftBehind() = 0;
    // As in Timing::Sample.
    virtual bool ReplicaWaits() = 0;
  };

  MachineDriver(const protocol::ReplicaMachine::Options& options,
                std::unique_ptr<client::Link> link, Observer& observer);

  void Start() { link_->Start(*this); }
  // Leaves the job, and ends the link's calls. No call is in progress.
  void Stop();

  // Gives the machine `report`, if there is one, and waits until it has actions. One thread at a
  // time.
  std::vector<protocol::Action> Advance(std::optional<protocol::Report> report);

  // Calls one of the machine's event methods.
  void Post(absl::FunctionRef<void(protocol::ReplicaMachine&)> event);

 private:
  const protocol::Hello& identity() const override { return identity_; }
  void OnConnected() override;
  void OnMessage(const protocol::Downward& message) override;
  void OnHeartbeatDue() override;
  void OnDisconnected(const absl::Status& reason) override;

  // Sending under the lock keeps the messages in the order of the state that they report. Returns
  // the effects that are left, for Apply.
  protocol::Effects SendMessages() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Apply(const protocol::Effects& effects) ABSL_LOCKS_EXCLUDED(mutex_);

  const protocol::Hello identity_;
  Observer& observer_;
  Mutex mutex_;
  CondVar posted_;
  protocol::ReplicaMachine machine_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<client::Link> link_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_MACHINE_DRIVER_H_
