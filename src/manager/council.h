// The decisions that a replica takes as a whole. Shard 0 takes them with its Membership, and the
// shard group gives every shard the same answer. The other shards keep rules of their own, with no
// link, which follow those answers.

#ifndef STAYLINE_MANAGER_COUNCIL_H_
#define STAYLINE_MANAGER_COUNCIL_H_

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "manager/gpu_watch.h"
#include "manager/membership.h"
#include "manager/open_step.h"
#include "manager/stop_signals.h"
#include "manager/watchdog.h"
#include "shards/shard_group.h"
#include "stayline/manager.h"

namespace stayline {

// The training threads of all shards make the same calls in the same order, except where it says
// "any thread". While a step is open, a Mender may stand in for one.
class Council final : shards::ShardGroup::Observer, Membership::Observer {
 public:
  // `options` are resolved. Only shard 0 has a link.
  Council(const ManagerOptions& options, protocol::Hello identity, shards::Connections connections,
          std::unique_ptr<client::Link> link);
  ~Council() override;

  // Waits for the lighthouse's first answer.
  absl::Status Convene(const ManagerOptions& options);
  absl::Status Describe(const protocol::Layout& layout, const protocol::Handles& handles);

  // Whether the slot is good for a step.
  absl::Status CheckSlot(const protocol::Intent& intent);
  // `failure` is why the last slot was no good, if it was not. `deadline` is that of shard 0, where
  // time on standby moves it.
  absl::StatusOr<protocol::QuorumSlot> AwaitQuorum(const protocol::Intent& intent,
                                                   const absl::Status& failure,
                                                   absl::Time& deadline);
  // A slot for one read-only step, in a quorum of this replica alone.
  absl::StatusOr<protocol::QuorumSlot> EnterAlone(const protocol::Intent& intent);
  absl::Status AwaitChange(absl::Duration timeout);
  void ExitQuorum(const absl::Status& reason);
  // Tells the lighthouse that the slot was given up, which a later request would do too.
  void Withdraw() { membership_.Withdraw(); }

  // Runs `stage` on each shard, and returns the most telling error. One that fails or throws
  // interrupts `quorum`, so that no sibling waits for its peers in vain.
  absl::Status Together(absl::string_view topic, std::optional<QuorumId> quorum,
                        absl::FunctionRef<absl::Status()> stage);

  // The failure of the step's contributions on some shard, if the step is `keepable` on all.
  // Otherwise OK: there is nothing to mend.
  absl::Status LossToMend(const absl::Status& own, bool keepable);

  // Shard 0 gives `exchange` one ballot for the whole replica, and gets all members' back. A vote
  // that fails is a verdict of no.
  using Exchange =
      absl::FunctionRef<absl::StatusOr<std::vector<protocol::Ballot>>(const protocol::Ballot&)>;
  protocol::Verdict Vote(const protocol::Intent& intent, const OpenStep::Result& own,
                         Exchange exchange);

  // What shard 0 says. False once the replica is over.
  bool Whether(absl::string_view topic, absl::FunctionRef<bool(protocol::MemberRules&)> question);

  // Hands the state over, and returns whether this replica is to save it. If so, ReportSave
  // follows.
  bool AwaitTurnToSave(bool finishing);
  void ReportSave(bool done) { membership_.ReportSave(done); }

  // From the first call on the stop signals drain the replica, unless the options forbid it.
  void WatchSignals();
  void StopWatchingSignals() { signals_.reset(); }

  // Has the replica leave, and Depart return `error`.
  void Stop(const absl::Status& error);
  // Takes the replica out of the job, and returns why it is out.
  absl::Status Depart(bool finished);

  // Any thread.
  // An interruption of `quorum` says more than the abort that it caused.
  absl::Status Explain(QuorumId quorum, const absl::Status& error) const;
  void Request(shards::Request request);
  shards::ShardGroup& shards() { return shards_; }
  absl::Duration heartbeat_timeout() const { return heartbeat_timeout_; }
  // Calls `function` on this shard's own rules.
  template <typename Function>
  auto With(const Function& function) {
    return membership_.With(function);
  }

 private:
  void OnRequest(shards::Request request) override;
  void OnShardProgress() override;
  void OnLoss(const absl::Status& loss) override;
  void OnRevoked(QuorumId quorum, const absl::Status& reason) override;
  void OnProgress() override { shards_.HearProgress(); }
  void OnKill() override { OnRequest(shards::Request::kKill); }
  void OnGpuHang(const absl::Status& error);

  absl::StatusOr<protocol::QuorumSlot> ShareSlot(
      absl::string_view topic, absl::FunctionRef<absl::StatusOr<protocol::QuorumSlot>()> take);
  shards::Note CastBallot(const protocol::Intent& intent, std::span<const shards::Note> notes,
                          Exchange exchange);

  const std::string name_;
  const bool drains_on_signals_;
  absl::Duration heartbeat_timeout_;

  shards::ShardGroup shards_;
  Membership membership_;
  std::optional<StopSignalWatch> signals_;
  Watchdog watchdog_;
  std::optional<GpuWatch> gpu_watch_;
  std::optional<std::stop_callback<std::function<void()>>> on_cancel_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_COUNCIL_H_
