// The shards of one replica, acting as one. Shard 0 gathers their reports for its ReplicaMachine
// and sends them its actions, so they cannot take different branches. They also share the
// interruption of a quorum, and the loss of any of them. With a single shard nothing is sent, and
// no thread runs.

#ifndef STAYLINE_SHARDS_SHARD_GROUP_H_
#define STAYLINE_SHARDS_SHARD_GROUP_H_

#include <deque>
#include <map>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "protocol/actions.h"
#include "protocol/reports.h"
#include "shards/transport.h"
#include "stayline/ids.h"

namespace stayline::shards {

class ShardGroup final : ShardTransport::Observer {
 public:
  // Called on any thread, with no lock held.
  class Observer {
   public:
    virtual ~Observer() = default;
    // On shard 0: a sibling has forwarded this.
    virtual void OnRequest(const protocol::Request& request) = 0;
    // On shard 0: some shard has moved state.
    virtual void OnShardProgress() = 0;
    // Once for a quorum, before its token is stopped.
    virtual void OnInterruption(QuorumId quorum, const absl::Status& reason) = 0;
    // Once, if a shard dies, freezes, hangs or strays. The replica is over.
    virtual void OnLoss(const absl::Status& loss) = 0;
    virtual void OnKill() = 0;
    // On a sibling: shard 0 has forwarded this.
    virtual void OnOverdue(const std::string& reason) = 0;
    // Whether this shard's program is in a call, or has an operation pending.
    virtual bool ProgramWaits() = 0;
  };

  // A shard may keep the others waiting for `timeout`, not counting time in which state moves.
  ShardGroup(ReplicaName replica, int shard, Connections connections, absl::Duration timeout);

  void Start(Observer& observer);
  void Stop() { transport_.Stop(); }

  bool alone() const { return transport_.size() == 0; }
  absl::Status loss() const;

  // For the thread that is in a call. The only error is the loss.
  //
  // On shard 0: waits for a report from each sibling, and combines them with its own.
  absl::StatusOr<protocol::Report> Gather(protocol::Report own);
  void Broadcast(const protocol::SharedAction& action);
  // On a sibling. `call` is the one in progress.
  void Send(const protocol::Report& report);
  absl::StatusOr<protocol::SharedAction> AwaitAction(const protocol::Report& call);

  // The rest is for any thread.
  //
  // Those waits have no deadline while the training thread `computes`, as they do not hold it up.
  void SetComputing(bool computes);
  // From a sibling to shard 0.
  void Forward(const protocol::Request& request);
  // From shard 0 to all siblings.
  void ForwardKill();
  void ForwardOverdue(const std::string& reason);
  // On shard 0: what the siblings' last heartbeats have all said of their programs.
  bool siblings_wait() const;
  // Ends the replica, on all shards.
  void Lose(const absl::Status& cause);

  // Stops the token of `quorum` on all shards, also if they have yet to ask for it. So does a loss.
  void Interrupt(QuorumId quorum, const absl::Status& reason) { Halt(quorum, reason, true); }
  // Once for each quorum, when this shard enters it.
  std::stop_token Watch(QuorumId quorum);
  absl::Status interruption(QuorumId quorum) const;

  // This shard has moved state; or the lighthouse says that another replica has.
  void NoteProgress();
  void HearProgress();
  absl::Time last_progress() const;

 private:
  void OnMessage(size_t peer, const std::string& bytes) override;
  void OnHeartbeatDue() override;
  void OnLost(size_t peer, const absl::Status& cause) override;

  // Takes the next from `queue`, which comes from `peer`, unless the replica ends first.
  template <typename Content>
  absl::StatusOr<Content> Take(std::deque<Content>& queue, size_t peer, absl::Time begun,
                               const protocol::Report& call) ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status End(const absl::Status& cause);
  void NoteEnd(const protocol::SharedAction& action) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Halt(QuorumId quorum, const absl::Status& reason, bool tell);
  bool is_first() const { return shard_ == 0; }
  int ShardAt(size_t peer) const { return is_first() ? static_cast<int>(peer) + 1 : 0; }

  const ReplicaName replica_;
  const int shard_;
  const absl::Duration timeout_;
  Observer* observer_ = nullptr;

  mutable Mutex mutex_;
  CondVar received_;
  // The queues in these two are under the lock too.
  std::vector<std::deque<protocol::Report>> reports_;  // By peer.
  std::deque<protocol::SharedAction> actions_;
  std::vector<bool> waits_ ABSL_GUARDED_BY(mutex_);  // By peer.
  absl::Status loss_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);  // The loss, or the dismissal in the last Return.
  bool computing_ ABSL_GUARDED_BY(mutex_) = false;
  bool deciding_ ABSL_GUARDED_BY(mutex_) = false;
  bool progress_to_tell_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time last_excuse_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  QuorumId watched_ ABSL_GUARDED_BY(mutex_);
  std::stop_source interrupt_ ABSL_GUARDED_BY(mutex_);
  // Also of the quorum before and the one after, in which other shards may be.
  std::map<QuorumId, absl::Status> interruptions_ ABSL_GUARDED_BY(mutex_);

  ShardTransport transport_;
};

}  // namespace stayline::shards

#endif  // STAYLINE_SHARDS_SHARD_GROUP_H_
