// What a job says of itself: to replicas that wait, and to those who watch it. No decision depends
// on it.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_JOB_STATUS_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_JOB_STATUS_H_

#include <map>
#include <string>

#include "lighthouse/quorum/context.h"
#include "lighthouse/quorum/job_log.h"
#include "lighthouse/quorum/quorum_tracker.h"
#include "lighthouse/quorum/replica_table.h"

namespace stayline::lighthouse {

// Why replicas wait, as of the latest look at them.
struct Waits {
  std::string for_quorum;  // Empty if nobody is held up.
  std::map<SessionId, std::string> on_standby;
};

// Tells the log, and each replica that waits, when its reason has changed.
class WaitExplainer {
 public:
  // Only on ticks, so that the many short-lived reasons of a healthy change are not sent to all.
  void OnTick(const Context& context, const Waits& waits, ReplicaTable& replicas, JobLog& log);
  void OnQuorum() { logged_.clear(); }

 private:
  std::string logged_;
  absl::Time explain_at_ = absl::InfinitePast();
};

// Enters each replica's phase, and how the members have spent the time since the last call.
void UpdateHistory(ReplicaTable& replicas, const QuorumTracker& quorum, const Waits& waits,
                   absl::Time now, JobHistory& history);

struct JobView {
  const JobLog& log;
  const ReplicaTable& replicas;
  const QuorumTracker& quorum;
  const Waits& waits;
  Step step;
  bool finished = false;
  bool runs_elsewhere = false;  // Some replica uses another lighthouse.
};

protocol::JobStatus StatusOf(const JobView& job, absl::Time now);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_JOB_STATUS_H_
