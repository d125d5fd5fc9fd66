// The lighthouse without its I/O. Each method takes an event and the time, and returns what to do.
// All of its state is soft: replicas rebuild it by reconnecting.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_RULES_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_RULES_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "lighthouse/quorum/effects.h"
#include "lighthouse/quorum/job.h"
#include "lighthouse/quorum/settings.h"
#include "lighthouse/quorum/shard_rendezvous.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

class Rules {
 public:
  static constexpr size_t kMaxJobs = 4096;
  // How often to call OnTick.
  static constexpr absl::Duration kTick = absl::Milliseconds(20);

  Rules(Settings settings, std::function<uint64_t()> draw_nonce, absl::Time now);

  // Events of a session that is not connected, or that the rules have closed, are ignored.
  void OnConnect(SessionId session, absl::Time now);
  Effects OnMessage(SessionId session, const protocol::Upward& message, absl::Time now);
  Effects OnDisconnect(SessionId session, absl::Time now);
  Effects OnTick(absl::Time now);

  struct Dismissal {
    absl::StatusOr<std::vector<ReplicaName>> told;
    Effects effects;
  };
  Dismissal OnDismiss(const protocol::DismissRequest& request, absl::Time now);

  std::vector<protocol::JobStatus> Status(absl::Time now) const;
  // Of one job. One that is unknown has only its name.
  protocol::JobStatus Status(const std::string& job, absl::Time now) const;
  // Null if there is no such job.
  const JobHistory* HistoryOf(const std::string& job) const;

 private:
  struct Session {
    Job* job = nullptr;  // Null until it has said hello, and for one that only awaits its shards.
    bool awaits_shards = false;
    bool for_presence = false;
    absl::Time connected_at;
  };

  // Deals with a session's first message.
  absl::Status Admit(const Context& context, SessionId id, const protocol::Upward& message);
  void PassOn(const Context& context, SessionId id, const protocol::Upward& message);
  // Runs `handler`, and forgets the sessions that it closed.
  Effects Handle(absl::Time now, const std::function<void(const Context&)>& handler);

  const Settings settings_;
  const std::function<uint64_t()> draw_nonce_;
  const absl::Time started_at_;
  absl::Time ticked_at_;
  uint64_t id_ = 0;  // Drawn when a replica with a list of lighthouses first needs it.
  std::map<std::string, Job> jobs_;
  FinishedRuns finished_runs_;
  ShardRendezvous rendezvous_;
  std::map<SessionId, Session> sessions_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_RULES_H_
