// One entry of a job's ReplicaTable. The job's parts write it, and formation.h reads it.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_REPLICA_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_REPLICA_H_

#include <cstdint>
#include <optional>
#include <string>

#include "absl/time/time.h"

#include "lighthouse/quorum/effects.h"
#include "lighthouse/quorum/job_history.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// What the lighthouse knows of a connected replica.
struct Replica {
  // What it has been asked to do about the present quorum; later values imply earlier ones.
  enum class Asked : uint8_t { kNothing, kNotToFinish, kToChange };

  // A request to be told whether to save.
  struct Handover {
    absl::Time since;
    absl::Time progress_at;  // When it was last told to wait; or once `saving`, last wrote.
    protocol::Handover::Reason reason = {};
    bool saving = false;
  };

  // From when a quorum has gone on without it, though it lived, until it asks for one.
  struct Late {
    absl::Time since;
    bool leads = false;
    bool told_to_end = false;
  };

  const std::string& name() const { return hello.replica.text; }
  // -1 without a version, so that any version is ahead.
  int64_t step() const { return version.has_value() ? version->step.value() : -1; }
  bool incumbent() const { return member || sits_out; }
  // Whether the state of `at` lives on in this replica. A member's heartbeats lag behind its steps.
  bool CarriesOn(int64_t at) const { return stays() && (member || step() >= at); }
  bool stays() const { return !leaving && !handover.has_value() && !late.has_value(); }
  bool awaits_first() const { return ready.has_value() && ready->awaits_first; }
  bool underway() const { return ready.has_value() && ready->intent.underway; }

  SessionId session;
  protocol::Hello hello;
  std::optional<protocol::Layout> layout;
  std::optional<Version> version;

  absl::Time connected_at;
  absl::Time heard_at;
  absl::Time expires_at;

  // Its stream has ended, but it is still present, and so may be on its way back or to another
  // lighthouse. It keeps its place until its presence ends or `expires_at` comes.
  bool detached = false;
  bool has_name = false;  // Otherwise it waits for an earlier owner of its name to go.
  bool member = false;    // Of the latest quorum.
  bool sits_out = false;  // It would be, had that not been formed for a single step.
  bool healing = false;   // It has yet to report the latest quorum's version.
  bool leads = false;     // The latest quorum.
  bool leaving = false;
  std::optional<Handover> handover;
  bool has_tried = false;  // To save, since the latest quorum formed.
  bool shrink_only = false;
  uint64_t progress = 0;
  protocol::Pace pace;
  std::optional<Late> late;
  bool leader_away = false;  // In the quorum that it says it is in.
  // Set when another member has timed out waiting for it; that one need not wait all over again.
  absl::Time awaited_until = absl::InfiniteFuture();
  Asked asked = Asked::kNothing;

  uint64_t sequence = 0;
  std::optional<protocol::Ready> ready;
  // When it first asked for its next quorum. Giving up and asking again does not restart the clock.
  absl::Time ready_at = absl::InfiniteFuture();
  protocol::Waiting told;      // Why it waits, as far as it knows.
  std::optional<Phase> phase;  // As far as the history knows.
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_REPLICA_H_
