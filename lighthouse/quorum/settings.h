// What is the same for all jobs of a lighthouse. flags.h fills it in.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_SETTINGS_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_SETTINGS_H_

#include <string>

#include "absl/time/time.h"

#include "protocol/messages.h"

namespace stayline::lighthouse {

struct Settings {
  // No job trains with fewer replicas. A job may ask for more.
  int min_replicas = 1;
  // How long replicas that are ready wait for a live one that is not.
  absl::Duration join_timeout = absl::Seconds(60);
  // A replica that is silent for this long is dead.
  absl::Duration heartbeat_timeout = absl::Seconds(2);
  // A member is left out for being late only once the others have waited at least this long.
  absl::Duration least_patience = absl::Milliseconds(1500);

  // How long a job is shown once its replicas are gone.
  absl::Duration memory = absl::Minutes(10);
  // For a lighthouse that knows all who can call it: once this many replicas of a job have, there
  // is no earlier lighthouse's replica left to wait for. 0 if unknown.
  int all_replicas = 0;
  // No job may have this name, for an adapter shows its replicas under it.
  std::string reserved_job;

  absl::Duration heartbeat_interval() const {
    return heartbeat_timeout / protocol::kHeartbeatsPerTimeout;
  }
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_SETTINGS_H_
