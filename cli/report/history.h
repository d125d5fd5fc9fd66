// What `stayline report` keeps of a run's events: a record for each quorum and each fault, each
// replica's changes of state, and a sample of the commits. So its size does not depend on the
// number of steps.
//
// Only each replica's own events have to be in order. Logs may be read one after another, whichever
// hosts and times they cover.

#ifndef STAYLINE_CLI_REPORT_HISTORY_H_
#define STAYLINE_CLI_REPORT_HISTORY_H_

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "events/event.h"

namespace stayline::cli::report {

using Seconds = double;  // As a time, since 1970.

struct Interval {
  Seconds begin = 0;
  Seconds end = 0;
};

// By `time`, the job had committed so many steps.
struct Progress {
  Seconds time = 0;
  int64_t steps = 0;
};

// At most `limit` points, spread evenly over time: the latest of each slot. Slots widen as needed.
class ProgressSample {
 public:
  explicit ProgressSample(size_t limit) : limit_(limit) {}

  void Add(Progress point);
  std::vector<Progress> points() const;

 private:
  void Put(Progress point);

  size_t limit_;
  Seconds slot_ = 0.001;
  std::map<int64_t, Progress> by_slot_;
};

struct Fault {
  enum class Kind : uint8_t {
    kDeath,
    // A replica stopped taking part, and no launcher has recorded why. The analysis decides whether
    // that was a fault, as it is none if the whole job stopped there.
    kDropout,
    kNonFinite,
    kDamage,
    kBadSample,
    kStop,
    kFailedStep,  // These two are listed only when nothing else explains them.
    kRollback,
  };

  Kind kind = Kind::kDeath;
  Seconds time = 0;
  int64_t step = 0;
  std::string replica;  // Empty if it is the whole job's.
  std::string cause;
  std::optional<QuorumId> quorum;  // The one that it has struck.

  // The replica's next commit.
  struct Return {
    Seconds time;
    QuorumId quorum;
  };
  std::optional<Return> back;
};

struct QuorumRecord {
  Seconds formed = std::numeric_limits<Seconds>::infinity();
  std::optional<Progress> first_commit;
  std::optional<Progress> last_commit;
  bool resumed = false;                 // From a checkpoint or a snapshot.
  std::map<Fault::Kind, Fault> faults;  // Every member reports these; this is the earliest report.
};

// page/timeline.js has these in the same order.
enum class ReplicaState : uint8_t { kAbsent, kWaiting, kHealing, kTraining, kDown };

struct StateChange {
  Seconds time;
  ReplicaState state;
};

struct History {
  std::set<std::string> jobs;     // Only launchers record the name.
  std::vector<Interval> running;  // One for each run of a launcher, or for a log that has none.
  std::map<QuorumId, QuorumRecord> quorums;
  std::vector<Fault> faults;  // Those of single replicas.
  std::map<std::string, std::vector<StateChange>> replicas;
  ProgressSample commits{1500};
  ProgressSample checkpoints{300};

  bool has_launcher = false;
  std::optional<Event> ending;  // The latest `end`.
};

// Adds the events of one log to a History.
class HistoryWriter {
 public:
  explicit HistoryWriter(History& history) : history_(history) {}

  void Add(const Event& event);
  // At the end of the log, or of one run in it.
  void Finish();

 private:
  // One replica, since its latest start.
  struct Replica {
    std::optional<QuorumId> quorum;  // The latest that it has joined.
    Seconds ready = 0;               // When it did, or had healed there.
    struct Commit {
      Progress progress;
      QuorumId quorum;
    };
    std::optional<Commit> latest_commit;  // Empty unless it is training.
    bool ended = false;
    std::vector<size_t> absent_for;  // Indices of the faults from which it has not come back.
  };

  void OnReplicaEvent(const Event& event, Seconds time);
  void OnCommit(const Event& event, Seconds time, Replica& replica);
  void OnHeal(const Event& event, Seconds time, Replica& replica);
  void OnEnded(const Event& event, Seconds time, Replica& replica);
  void AddQuorumFault(Fault::Kind kind, const Event& event, Seconds time);
  // If the replica was training, that is over since its last commit.
  void StopTraining(const std::string& name, Replica& replica, bool is_explained);
  void Mark(const std::string& name, Seconds time, ReplicaState state);

  History& history_;
  std::optional<Interval> running_;
  std::map<std::string, Replica> replicas_;
};

}  // namespace stayline::cli::report

#endif  // STAYLINE_CLI_REPORT_HISTORY_H_
