// Says what happens to the job, once and in the user's words. It hears the same thing from each
// replica, in their events and their log lines, and from the lighthouse. The lines in which those
// speak of the protocol go to the log, and to the screen only with --verbose.

#ifndef STAYLINE_CLI_NARRATOR_H_
#define STAYLINE_CLI_NARRATOR_H_

#include <map>
#include <optional>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "cli/repeats.h"
#include "cli/slot.h"

#include "events/event.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::cli {

class Narrator {
 public:
  // `slots` outlive it. What is saved in `run_folder` at the finish is removed a moment later.
  Narrator(const Slots& slots, int min_replicas, std::string run_folder);

  void OnEvent(const Event& event);
  void OnStatus(const wire::LauncherReply& reply);
  // `what` is the sentence so far. This adds how the others fare.
  void OnDeath(const Slot& slot, const std::string& what, bool injected);
  void OnDrained(const Slot& slot);
  // Says what has been held back, in case that a death would explain it.
  void OnTick();

  // As the lighthouse last had them.
  const std::string& leader() const { return leader_; }
  int other_replicas() const { return other_replicas_; }
  // How many have trained and still run, but are said to be out of the job.
  int absent() const;
  // Whether the job has been held up for long enough to say so.
  bool waits() const { return waiting_.told; }

 private:
  // Something that is said only if it lasts.
  struct Condition {
    std::string text;
    absl::Time since;
    bool told = false;

    // Returns whether it is to be said now.
    bool Update(const std::string& now_text, absl::Duration patience);
  };

  void OnLogLine(const Event& event);
  void OnHeal(const Event& event);
  void OnAbort(const Event& event);
  void OnCheckpoint(const Event& event) const;
  void OnGone(const Slot& slot);
  std::string HowOthersFare(const Slot& gone) const;

  const Slots& slots_;
  const int min_replicas_;
  const std::string run_folder_;

  bool training_ = false;
  std::set<ReplicaName> gone_;  // Those that have been part of the job, and are not back.
  Repeats repeats_;

  QuorumId latest_retried_;
  std::string retry_;  // Held back.
  absl::Time retry_at_;
  absl::Time lost_one_at_ = absl::InfinitePast();

  std::string leader_;
  int other_replicas_ = 0;
  Condition waiting_;
  std::map<ReplicaName, Condition> absences_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_NARRATOR_H_
