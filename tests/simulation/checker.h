// Watches a simulation from outside, and throws Violation when a guarantee is broken. It shares no
// code with the rules.

#ifndef STAYLINE_TESTS_SIMULATION_CHECKER_H_
#define STAYLINE_TESTS_SIMULATION_CHECKER_H_

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "protocol/messages.h"
#include "sampler/sample_assigner.h"

namespace stayline::simulation {

// Its text begins with the guarantee's number.
struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline constexpr int kSamples = 23;
inline constexpr int kBadSample = 11;
inline constexpr uint64_t kStateBytes = 8 << 10;

// What a replica trains.
struct Model {
  uint64_t weights = 0;
  SampleAssigner assigner;
  uint64_t seen = 0;  // A bit for each sample that this epoch has used so far.
  // Not 0 once a bit has flipped, in the byte of this number modulo kStateBytes. Only the audit
  // sees it, and sees nothing else: it would hide the loss of the other safeguards.
  uint64_t damage = 0;
  Step step = {};
};

// What a member puts into a step's reduction.
struct Gradient {
  uint64_t from_weights = 0;
  uint64_t samples = 0;  // A bit for each.
  uint64_t nan_at = 0;   // Where it has a NaN, if not 0.
};

// A step or a vote: its quorum, and how many that had before.
using Round = std::pair<QuorumId, int>;

class Checker {
 public:
  // A member begins to send its gradient.
  void OnSent(const Round& round) { ++senders_[round]; }
  size_t senders(const Round& round) { return senders_[round]; }
  // A member has finished its collectives, and has not vetoed.
  void OnFinishedWork(const Round& round, const ReplicaName& member);
  // A member votes, with a state that has `damage`.
  void OnBallot(const Round& vote, uint64_t damage) { damage_[vote].insert(damage); }
  // The state that the members had in this vote goes to a joiner or to the disk, or is the last.
  void OnTrusted(const Round& vote, const char* what);
  // `member` commits. `gradients` are those of all members, and its state is still the old one.
  void OnCommit(const Round& round, const protocol::Quorum& quorum,
                const std::vector<Gradient>& gradients, const Model& model);
  // A replica claims `version`.
  void OnVersion(const Version& version, const Model& model);
  static void OnHeal(const std::optional<Version>& from, const Version& to);
  // `heard` is the step that the lighthouse was last told by a replica which is connected.
  static void OnQuorum(const protocol::Quorum& quorum, int64_t heard);
  // A step that has committed must have had this many samples, whoever was lost in it.
  static void OnWholeBatch(const std::vector<Gradient>& gradients, int64_t size);
  // Returns `seen` after a step on `gradients`.
  static uint64_t CountSamples(uint64_t seen, const std::vector<Gradient>& gradients,
                               const Position& position, bool epoch_ended);

  // The furthest that a life has got; its departure in good order; and a checkpoint.
  void OnHeld(const void* life, Step step);
  void OnDeparture(const void* life, Step step, bool others_were_to_stay);
  void OnSaved(Step step) { saved_ = std::max(saved_, step); }
  void OnPruned(Step left) const;
  void OnFinish(Step step) const;

 private:
  std::map<Round, size_t> senders_;
  std::map<Version, std::pair<uint64_t, Position>> states_;
  std::map<const void*, Step> held_;  // By the lives that have not departed in good order.
  Step saved_;
  std::map<Round, std::set<ReplicaName>> finished_;
  std::map<Round, std::set<uint64_t>> damage_;
};

}  // namespace stayline::simulation

#endif  // STAYLINE_TESTS_SIMULATION_CHECKER_H_
