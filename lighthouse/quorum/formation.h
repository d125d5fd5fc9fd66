// Decides whether a job's replicas form a quorum now, and which.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_FORMATION_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_FORMATION_H_

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"

#include "lighthouse/quorum/replica.h"
#include "lighthouse/quorum/selection.h"
#include "lighthouse/quorum/settings.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// The furthest step of any replica that has gone since the latest quorum formed.
struct Departed {
  Step step;
  std::string name;
  absl::Time may_return_until = absl::InfinitePast();
};

struct Situation {
  std::vector<const Replica*> replicas;  // All that have their names, in the order of those.
  std::vector<std::string> absent;       // Members that a restarted lighthouse still expects.
  std::vector<std::string> elsewhere;    // Replicas that are present, with no session here.
  Departed departed;
  Policy policy;
  bool just_started = false;
  bool has_standbys = false;  // The replicas have a list of lighthouses.
  const Replica* absent_leader = nullptr;
  std::function<bool(Step)> may_keep = [](Step) { return true; };
  absl::Time now;
};

struct Decision {
  std::optional<protocol::Quorum> quorum;  // Without its id.
  std::vector<const Replica*> chosen;      // Its members, and those that only sit it out.
  // Why there is none; empty if nobody wants one. It does not change with the time alone.
  std::string waiting;
  // The replicas that ask to keep a step or to go on healing and cannot, and why. Decide again
  // without their requests.
  std::vector<std::pair<const Replica*, std::string>> declined;
};

Decision Decide(const Situation& situation, const Settings& settings);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_FORMATION_H_
