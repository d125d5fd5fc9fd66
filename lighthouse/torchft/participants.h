// The quorums of a torchft job, by torchft's rules. Like Stayline's own rules it has no I/O.

#ifndef STAYLINE_LIGHTHOUSE_TORCHFT_PARTICIPANTS_H_
#define STAYLINE_LIGHTHOUSE_TORCHFT_PARTICIPANTS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "lighthouse/quorum/job_history.h"
#include "lighthouse/quorum/settings.h"
#include "protocol/messages.h"
#include "stayline/wire/torchft.pb.h"

namespace stayline::lighthouse::torchft {

class Participants {
 public:
  struct Outcome {
    std::optional<::torchft::Roll> quorum;  // Its members' calls are to be answered.
    std::vector<std::string> dead;
    std::vector<std::string> log;
  };

  // The ids of quorums rise from `first_id`.
  Participants(Settings settings, int64_t first_id, absl::Time now);

  absl::Status OnHeartbeat(const std::string& id, absl::Time now);
  absl::Status OnCall(const ::torchft::Member& caller, absl::Time now);
  // For after each call, and at each tick.
  Outcome Advance(absl::Time now);

  // Null unless the replica lives, and has asked for a quorum.
  const ::torchft::Member* Find(const std::string& id) const;
  protocol::JobStatus Status(absl::Time now) const;
  size_t size() const { return replicas_.size(); }
  const JobHistory& history() const { return history_; }

 private:
  struct Replica {
    absl::Time heard_at;
    absl::Time expires_at;
    std::optional<::torchft::Member> member;  // As of its last call.
    std::optional<absl::Time> calling_since;
    bool healing = false;
  };
  using Ids = std::vector<std::string>;

  void DropSilent(absl::Time now, Outcome& outcome);
  Ids Candidates() const;
  // Empty if `candidates` may form a quorum.
  std::string ReasonToWait(const Ids& candidates, absl::Time now) const;
  void Form(const Ids& members, absl::Time now, Outcome& outcome);
  void UpdateHistory(absl::Time now);
  Phase PhaseOf(const std::string& id, const Replica& replica) const;
  bool intact() const;

  const Settings settings_;
  std::map<std::string, Replica> replicas_;
  int64_t id_;
  std::set<std::string> members_;  // Of the last quorum.
  int64_t step_ = 0;
  std::string waiting_;
  absl::Time advanced_at_;
  JobHistory history_;
};

}  // namespace stayline::lighthouse::torchft

#endif  // STAYLINE_LIGHTHOUSE_TORCHFT_PARTICIPANTS_H_
