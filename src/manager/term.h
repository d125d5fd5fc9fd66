// A shard's time in one quorum: connecting, healing or serving, and voting.

#ifndef STAYLINE_MANAGER_TERM_H_
#define STAYLINE_MANAGER_TERM_H_

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "group/communicator.h"
#include "heal/source.h"
#include "manager/auditor.h"
#include "manager/council.h"
#include "manager/equipment.h"
#include "manager/heal_watchdog.h"
#include "manager/link_watch.h"
#include "manager/liveness.h"

namespace stayline {

// For the training thread only. An interruption of the quorum ends whatever it waits for.
class Term {
 public:
  Term(Equipment& equipment, Council& council, protocol::QuorumSlot slot, int shard);
  // Closes the connections, which tells the other members if they do not know yet.
  ~Term();

  // Connects to the other members. Then heals if this replica is behind, or else starts to serve
  // those that are.
  absl::Status Begin();

  // Whether members heal during the coming step. Then its operations have no `timeout`, and
  // Oversee bounds the time for which the shard is `waiting`.
  bool healing() const { return !healers_.empty(); }
  absl::Duration timeout() const;
  void Oversee(std::function<bool()> waiting);

  // Exchanges and counts ballots. Serving ends here whatever the result, for the program may change
  // its state next.
  protocol::Verdict Vote(const protocol::Intent& intent, OpenStep::Result own);
  // The same with the audit, for a step that has come to its end. That may take a second vote. If
  // members differ, the verdict's reason says in what.
  protocol::Verdict AuditAndVote(const protocol::Intent& intent, OpenStep::Result own,
                                 Auditor& auditor);

  // What serves joiners, if anything does, so that it can outlast the term.
  std::unique_ptr<heal::Source> TakeSource();

  QuorumId id() const { return quorum_.id; }
  const std::stop_token& interrupted() const { return interrupted_; }
  const protocol::Quorum& quorum() const { return quorum_; }
  bool healed() const { return !slot_.self().holds; }

 private:
  void WatchLiveness();
  absl::Status Connect();
  absl::Status Heal();
  absl::Status Serve();
  // Has all shards call `hash`, and puts the digest into `own`; or else the failure.
  void Audit(OpenStep::Result& own, absl::FunctionRef<absl::StatusOr<uint64_t>()> hash);
  absl::StatusOr<std::vector<protocol::Ballot>> Exchange(const protocol::Ballot& ballot);

  ConfigureOptions OptionsFor(std::string protocol::Handles::* handle) const;
  Event EventOf(Event::Kind kind, std::string reason = "") const;

  Equipment& equipment_;
  Council& council_;
  const protocol::QuorumSlot slot_;
  const protocol::Quorum& quorum_;
  const int shard_;
  const std::stop_token interrupted_;
  std::vector<std::string> healers_;  // Until the first vote.

  // Every shard has these connections, for the audit and the watch. Shard 0 votes on them.
  std::unique_ptr<Communicator> votes_;
  LinkWatch link_watch_;
  std::optional<LivenessWatch> liveness_watch_;
  std::optional<std::stop_callback<std::function<void()>>> abort_on_interruption_;
  std::unique_ptr<heal::Source> source_;
  std::optional<HealWatchdog> patience_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_TERM_H_
