// Decides which replica saves the job's state when those that hold it are about to go (G9).
//
// A replica that ends, or stops waiting for a quorum, hands over first. It is released once a
// quorum without it has gone on from its state, or another replica has saved that. Otherwise one
// replica at a time is told to save, so that the rest are still there if it fails or dies.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_HANDOVER_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_HANDOVER_H_

#include <optional>
#include <span>

#include "absl/time/time.h"

#include "lighthouse/quorum/effects.h"
#include "lighthouse/quorum/replica.h"
#include "lighthouse/quorum/settings.h"

namespace stayline::lighthouse {

class Handovers {
 public:
  struct Job {
    std::span<Replica* const> replicas;  // All that have their names.
    bool quorum_runs = false;
    int min_replicas = 1;
  };

  void OnSaved(Replica& replica, bool done);
  // The job has moved on, so earlier saves say nothing of what its members hold.
  void OnQuorum() { saved_.reset(); }

  // Answers the handovers that can be answered now, and tells the rest to go on waiting.
  void Answer(const Job& job, const Settings& settings, absl::Time now, Effects& effects) const;

 private:
  struct Save {
    Step step;
    ReplicaName saver;
  };

  // Who makes a save by `replica` needless, if anybody does.
  std::optional<ReplicaName> Successor(const Job& job, const Replica& replica) const;

  std::optional<Save> saved_;  // The furthest since the latest quorum formed.
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_HANDOVER_H_
