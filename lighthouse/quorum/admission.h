// Which of a job's replicas have to go: those that it refuses, and those that an operator
// dismisses.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_ADMISSION_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_ADMISSION_H_

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "lighthouse/quorum/replica_table.h"
#include "lighthouse/quorum/settings.h"

namespace stayline::lighthouse {

struct Refusal {
  SessionId session;
  absl::Status reason;
};

absl::Status NameTaken(const std::string& job, const Replica& replica);

// Those that wait for a name whose owner has been heard from since.
std::vector<Refusal> Duplicates(ReplicaTable& replicas, const std::string& job,
                                const Settings& settings);
// Joiners whose state or settings are not the job's.
std::vector<Refusal> Misfits(const ReplicaTable& replicas);
// If all that hold a state wait for that of replica 0, that one may have lost its own in a heal
// that broke off. Only a restart gives it one.
std::vector<Refusal> Stateless(const ReplicaTable& replicas);

// The replicas that `request` means. It is an error if a drain would lose the state of `step`.
absl::StatusOr<std::vector<ReplicaName>> Dismissed(ReplicaTable& replicas, Step step,
                                                   const protocol::DismissRequest& request);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_ADMISSION_H_
