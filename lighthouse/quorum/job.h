// One job at the lighthouse. It passes each event to the parts that know of it, and then looks
// whether a quorum can form:
//
//   ReplicaTable, admission.h   who is connected, and who has to go
//   PresenceTable               who could be, among replicas with a list of lighthouses
//   QuorumTracker, formation.h  the latest quorum, and the next
//   FaultTracker, FaultSearch   which replica, link or sample makes steps fail
//   Lateness                    which members hold the others up
//   Handovers, FinishedRuns     who saves before it ends, and which runs have ended
//   JobLog, job_status.h        what is said of it all

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_JOB_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_JOB_H_

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "lighthouse/quorum/admission.h"
#include "lighthouse/quorum/context.h"
#include "lighthouse/quorum/fault_search.h"
#include "lighthouse/quorum/fault_tracker.h"
#include "lighthouse/quorum/handover.h"
#include "lighthouse/quorum/job_log.h"
#include "lighthouse/quorum/job_status.h"
#include "lighthouse/quorum/lateness.h"
#include "lighthouse/quorum/presence_table.h"
#include "lighthouse/quorum/quorum_tracker.h"
#include "lighthouse/quorum/replica_table.h"

namespace stayline::lighthouse {

// For Rules alone.
class Job {
 public:
  // No quorum forms before `reconnect_until`.
  Job(std::string name, absl::Time reconnect_until);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  // The session's first message is a valid Hello.
  void OnMessage(const Context& context, SessionId session, const protocol::Upward& message);
  // The same, for a stream whose Hello has `presence`. `id` is this lighthouse's.
  void OnPresence(const Context& context, SessionId stream, const protocol::Upward& message,
                  uint64_t id);
  // For either kind. The effects may still name `session` afterwards.
  void OnDisconnect(const Context& context, SessionId session);
  void OnTick(const Context& context);
  // Returns the replicas that it has told.
  absl::StatusOr<std::vector<ReplicaName>> OnDismiss(const Context& context,
                                                     const protocol::DismissRequest& request);
  // The lighthouse itself was away, so the replicas' silence meant nothing.
  void ExtendDeadlines(const Context& context);

  protocol::JobStatus Status(absl::Time now) const;
  const JobHistory& history() const { return log_.history(); }
  bool Forgettable(absl::Time now) const {
    return replicas_.empty() && presences_.size() == 0 && now >= forget_at_;
  }

 private:
  struct Failure {
    ReplicaName reporter;
    int64_t step = 0;
    protocol::FailureReport report;
  };

  void OnHello(const Context& context, SessionId session, const protocol::Hello& hello);
  void GiveName(const Context& context, Replica& replica);
  void OnStanding(const Context& context, Replica& replica, const protocol::Heartbeat& standing);
  void OnHeartbeat(const Context& context, Replica& replica, const protocol::Heartbeat& beat);
  void OnReady(const Context& context, Replica& replica, const protocol::Ready& ready);
  void OnExit(const Context& context, const Replica& replica, const protocol::Exit& exit);
  void OnFailure(const Context& context, const Replica& reporter, protocol::FailureReport failure);
  void JudgeFailures(const Context& context);
  bool IsMember(const ReplicaName& name);
  void OnHandover(const Context& context, Replica& replica, const protocol::Handover& handover);
  void OnLeave(const Context& context, Replica& replica, const protocol::Leave& leave);
  void Finish(const Context& context, const Version& version);

  void Refuse(const Context& context, const std::vector<Refusal>& refusals);
  // `what` is said of the replica in the log. Its state may come back until `may_return_until`.
  void Remove(const Context& context, SessionId session, const std::string& what,
              absl::Time may_return_until, Phase phase = Phase::kFailed);

  // Those that have turned out to be dead, or to use another lighthouse.
  void RemoveDetached(const Context& context);
  void DealWithLateness(const Context& context);
  int MinReplicas(const Settings& settings) const;
  void Advance(const Context& context);
  // What formation.h says, once the last quorum's failure has been taken into account.
  Decision DecideOnQuorum(const Context& context, Situation& situation);

  JobLog log_;
  ReplicaTable replicas_;
  PresenceTable presences_;
  QuorumTracker quorum_;
  std::vector<Failure> failures_;  // Reported since the last Advance.
  FaultTracker faults_;
  FaultSearch search_;
  Lateness lateness_;
  Handovers handovers_;
  Waits waits_;
  WaitExplainer explainer_;

  absl::Time reconnect_until_;
  absl::Time forget_at_;
  Step known_step_;
  Departed departed_;
  std::set<Run> runs_;  // Those that have taken part since the job last finished.
  bool has_finished_ = false;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_JOB_H_
