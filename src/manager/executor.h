// Carries out the actions of protocol/actions.h on one shard, with real sockets, files and hooks.
// It holds what lasts from one action to the next, and decides nothing.

#ifndef STAYLINE_MANAGER_EXECUTOR_H_
#define STAYLINE_MANAGER_EXECUTOR_H_

#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status.h"

#include "heal/restoration.h"
#include "manager/checkpoint_store.h"
#include "manager/endpoints.h"
#include "manager/program_state.h"
#include "manager/quorum_session.h"
#include "manager/reporter.h"
#include "manager/snapshotter.h"
#include "protocol/actions.h"
#include "shards/shard_group.h"

namespace stayline {

// For the thread that is in a call, and between calls for the one that makes the next.
class Executor {
 public:
  // What is opened before the Manager connects.
  struct Resources {
    Endpoints endpoints;
    CheckpointStore checkpoints;
    Reporter reporter;
  };

  Executor(Resources resources, ProgramState& program, shards::ShardGroup& shards, int shard,
           absl::Duration timeout);

  // Returns the action's result, if it has one. An exception from a hook becomes an error there, so
  // that all shards complete the call alike; EndCall then throws it again.
  std::optional<protocol::Report> Execute(const protocol::SharedAction& action);
  std::optional<protocol::Report> Execute(const protocol::ShardZeroAction& action);
  void EndCall();

  const Resources& resources() const { return resources_; }
  // Null while the shard is in no quorum.
  QuorumSession* session() { return session_.has_value() ? &*session_ : nullptr; }
  protocol::SnapshotWish WishForSnapshot() { return snapshots_.Wish(); }
  void set_slack(absl::Duration slack) { slack_ = slack; }
  // How long a live member may take to get as far as this one.
  absl::Duration peer_timeout() const { return timeout_ + slack_; }
  // For the operations and the vote of a step in the present quorum.
  absl::Duration step_timeout() const;

 private:
  using Done = protocol::result::Done;

  template <typename Kind>
  std::optional<protocol::Report> Guard(const Kind& action);
  // Interrupts the quorum at a failure, so that no sibling waits for its peers in vain.
  absl::Status InQuorum(const absl::Status& result);

  void Take(const protocol::action::Return& /*action*/) {}  // The driver acts on it.
  Done Take(const protocol::action::Connect& action);
  Done Take(const protocol::action::Serve& action);
  void Take(const protocol::action::EndHealing& action);
  void Take(const protocol::action::BreakOff& action);
  void Take(const protocol::action::BeginFinish& action);
  void Take(const protocol::action::Disconnect& action);
  protocol::result::Digest Take(const protocol::action::HashState& action);
  Done Take(const protocol::action::CompareState& action);
  Done Take(const protocol::action::OpenPeers& action);
  Done Take(const protocol::action::OpenCheckpoint& action);
  Done Take(const protocol::action::Restore& action);
  void Take(const protocol::action::UseJobFolder& action);
  protocol::result::Snapshot Take(const protocol::action::BeginSnapshot& action);
  protocol::result::Digest Take(const protocol::action::AwaitSnapshot& action);
  void Take(const protocol::action::KeepSnapshot& action);
  protocol::result::Write Take(const protocol::action::AwaitWrite& action);
  void Take(const protocol::action::PublishDraft& action);
  void Take(const protocol::action::RemoveBefore& action);
  void Take(const protocol::action::EndWrite& action);
  void Take(const protocol::action::Release& action);
  protocol::result::Ballots Take(const protocol::action::ExchangeBallots& action);
  protocol::result::Checkpoints Take(const protocol::action::ListCheckpoints& action);
  protocol::result::Samples Take(const protocol::action::DescribeSamples& action);
  void Take(const protocol::action::MarkCheckpoint& action);
  void Take(const protocol::action::MarkEnded& action);
  void Take(const protocol::action::RemoveRunFolder& action);
  void Take(const auto& for_reporter) { resources_.reporter.Take(for_reporter); }

  Resources resources_;
  ProgramState& program_;
  shards::ShardGroup& shards_;
  const int shard_;
  const absl::Duration timeout_;
  const checkpoint::OnProgress on_progress_;
  absl::Duration slack_;
  std::exception_ptr from_hook_;

  std::optional<QuorumSession> session_;
  std::unique_ptr<heal::Source> source_;  // From a BreakOff.
  heal::Progress heal_progress_;          // Lasts through the quorums of one call.
  std::unique_ptr<heal::Restoration> restoration_;
  Snapshotter snapshots_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_EXECUTOR_H_
