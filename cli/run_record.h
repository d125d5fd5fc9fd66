// What the launcher learns from its replicas' events: who holds the state, and the summary. Of
// steps that take less than a millisecond it hears only some.

#ifndef STAYLINE_CLI_RUN_RECORD_H_
#define STAYLINE_CLI_RUN_RECORD_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"

#include "events/event.h"

namespace stayline::cli {

// One line of the summary.
std::string SummaryLine(absl::string_view label, absl::string_view value);

// The median and the longest of a series, in bounded memory however many weeks it goes on.
class Durations {
 public:
  void Add(absl::Duration time);
  std::string Spread() const;

 private:
  static constexpr size_t kMostKept = size_t{1} << 16;

  std::vector<absl::Duration> sample_;  // Every `stride_`th.
  int64_t count_ = 0;
  int64_t stride_ = 1;
  absl::Duration longest_;
};

class RunRecord {
 public:
  void OnEvent(const Event& event);
  // A fault. `time` is on the events' clock. An injected one is told twice: as the signal goes out,
  // for the survivors may recover before the process is seen to end; and then as a death.
  void OnKill(const ReplicaName& replica, absl::Time time);
  void OnDeath(const ReplicaName& replica, absl::Time time, bool injected);
  void OnCleanExit(const ReplicaName& replica) { incarnations_.erase(replica); }

  // Whether a replica has been in a quorum.
  bool began() const { return began_; }
  // The event with which the members stopped the job, for a fault that a restart would not cure.
  const std::optional<Event>& stop() const { return stop_; }
  // Whether the replica, since it was started, has been one of those members.
  bool KnowsOfStop(const ReplicaName& replica) const;
  // Whether the replica lives and holds the job's newest state.
  bool Holds(const ReplicaName& replica) const;
  // Whether some other live replica holds the job's newest state.
  bool CanSpare(const ReplicaName& replica) const;

  int faults() const { return faults_; }
  // The lines of the summary that count and time things.
  std::string Figures() const;

 private:
  // A replica since its last start.
  struct Incarnation {
    QuorumId quorum;
    // That of its last commit, unless a step has failed since.
    std::optional<QuorumId> committing_in;
    absl::Time heard_at;
    // The first commit of a later quorum, which it is not in.
    std::optional<absl::Time> left_behind_at;
  };

  // A death from which the survivors have not yet recovered.
  struct Outage {
    absl::Time since;
    QuorumId quorum;
  };

  void OnCommit(const Event& event);
  void BeginOutage(const ReplicaName& replica, absl::Time time);

  std::map<ReplicaName, Incarnation> incarnations_;
  std::map<ReplicaName, absl::Time> died_at_;  // Until the replica commits again.
  std::vector<Outage> outages_;
  QuorumId latest_aborted_;
  std::optional<Event> latest_commit_;
  bool began_ = false;
  std::optional<Event> stop_;

  int faults_ = 0;
  int injected_ = 0;
  int retried_ = 0;
  int rollbacks_ = 0;
  std::string last_rollback_;
  std::set<std::pair<Step, std::string>> skips_;
  std::string unused_;
  QuorumId latest_rollback_;
  int non_finite_ = 0;
  QuorumId latest_non_finite_;
  int damaged_ = 0;
  QuorumId latest_damaged_;
  Durations step_times_;
  Durations recoveries_;
  Durations rejoins_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RUN_RECORD_H_
