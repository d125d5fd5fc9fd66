// A shard's connections in one quorum, and the watches on them. It carries out the machine's
// actions that involve the other members. An interruption of the quorum ends whatever it waits for.

#ifndef STAYLINE_MANAGER_QUORUM_SESSION_H_
#define STAYLINE_MANAGER_QUORUM_SESSION_H_

#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "group/communicator.h"
#include "heal/pull.h"
#include "heal/source.h"
#include "manager/endpoints.h"
#include "manager/heal_watchdog.h"
#include "manager/link_watch.h"
#include "manager/liveness.h"
#include "protocol/actions.h"
#include "shards/shard_group.h"

namespace stayline {

// For one thread at a time.
class QuorumSession {
 public:
  struct Options {
    int shard = 0;
    absl::Duration timeout;
    absl::Duration heartbeat_timeout;
  };

  QuorumSession(Endpoints& endpoints, shards::ShardGroup& shards, protocol::QuorumSlot slot,
                const Options& options);
  // Closes the connections, which tells the other members if they do not know yet.
  ~QuorumSession();

  QuorumId id() const { return quorum_.id; }
  const Version& version() const { return quorum_.version; }
  const std::stop_token& interrupted() const { return interrupted_; }
  // An interruption of the quorum says more than the abort that it has caused.
  absl::Status Explain(const absl::Status& error) const;

  absl::Status Connect();
  Communicator& votes() { return *votes_; }
  // The one place that knows how a vote travels.
  protocol::result::Ballots Exchange(const protocol::action::ExchangeBallots& own,
                                     absl::Duration timeout);

  // Whether members heal during the coming step. Then its operations have no timeout, and
  // WatchHealing bounds the time for which the shard is `waiting`.
  bool healing() const { return !healers_.empty(); }
  void WatchHealing(absl::Duration timeout, std::function<bool()> waiting);
  void Serve(heal::Snapshot snapshot);
  heal::PullOptions PullFrom(const std::vector<Rank>& sources) const;
  // What serves joiners, if anything does, so that it can outlast the session.
  std::unique_ptr<heal::Source> TakeSource();
  void EndHealing();

 private:
  void WatchLiveness();
  ConfigureOptions OptionsFor(std::string protocol::Handles::* handle) const;

  Endpoints& endpoints_;
  shards::ShardGroup& shards_;
  const protocol::QuorumSlot slot_;
  const protocol::Quorum& quorum_;
  const Options options_;
  const std::stop_token interrupted_;
  std::vector<std::string> healers_;  // Until the first vote.

  // Every shard has these connections, for the audit and the watch. Shard 0 votes on them.
  std::unique_ptr<Communicator> votes_;
  LinkWatch link_watch_;
  std::optional<LivenessWatch> liveness_watch_;
  std::optional<std::stop_callback<std::function<void()>>> abort_on_interruption_;
  std::unique_ptr<heal::Source> source_;
  std::optional<HealWatchdog> heal_watchdog_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_QUORUM_SESSION_H_
