// Finds out why quorums keep failing between members that all live, from what they report.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_FAULT_TRACKER_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_FAULT_TRACKER_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"

#include "lighthouse/quorum/settings.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// Two replicas that should not be in one quorum; or, if they are the same, one that should be in
// none.
struct Fault {
  ReplicaName first;
  ReplicaName second;
  std::string reason;
};

// One failure proves nothing. A second, with no step in between, makes a Fault of what it names.
// Failures that name nobody make a Fault of each member in turn, until the rest get on. A Fault
// lapses so that the replica gets another try, and lasts twice as long each time that it comes
// back.
class FaultTracker {
 public:
  struct Report {
    const ReplicaName& reporter;
    int64_t step;
    const protocol::FailureReport& failure;
    const std::set<ReplicaName>& members;
  };

  void OnFailure(const Report& report, absl::Time now, const Settings& settings);
  // Makes a Fault of the replica, on other evidence.
  void Bench(const ReplicaName& name, std::string reason, absl::Time now,
             const Settings& settings) {
    RecordFault({name, name}, std::move(reason), now, settings);
  }
  // The replica's process is gone, and the next one starts afresh.
  void Forget(const ReplicaName& name);

  std::vector<Fault> Faults(absl::Time now) const;

 private:
  using Pair = std::pair<ReplicaName, ReplicaName>;  // In order.

  struct Record {
    std::string reason;
    absl::Duration length;
    absl::Time until = absl::InfinitePast();
  };

  void RecordFault(const Pair& pair, std::string reason, absl::Time now, const Settings& settings);
  void SuspectNext(const std::set<ReplicaName>& members, absl::Time now, const Settings& settings);

  std::map<Pair, Record> records_;
  QuorumId last_failed_;
  int64_t failed_at_step_ = -1;
  int failures_ = 0;     // Quorums in a row, at that step.
  int unexplained_ = 0;  // Those at the end that named nobody.
  std::optional<ReplicaName> suspect_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_FAULT_TRACKER_H_
