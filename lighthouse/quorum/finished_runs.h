// The runs that have finished, so that a replica which is restarted afterwards is told so and does
// not train again from step 0. They outlast their jobs at the lighthouse, but not the lighthouse.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_FINISHED_RUNS_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_FINISHED_RUNS_H_

#include <compare>
#include <cstddef>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"

#include "protocol/messages.h"

namespace stayline::lighthouse {

// A run is known by its id. One that has none is known by each of its replicas' names, which a
// restart keeps. But a replica with checkpoints resumes at the last step, so it is let in again,
// and may train the job for longer.
struct Run {
  static Run Of(const protocol::Hello& hello);

  std::string job;
  std::string id;
  std::string replica;

  friend auto operator<=>(const Run&, const Run&) = default;
};

class FinishedRuns {
 public:
  // Beyond this many the oldest are forgotten.
  static constexpr size_t kCapacity = 65536;

  // Until `any_name_until`, a run with no id also takes in replicas under new names: by default a
  // name has the process id in it.
  void Add(const Run& run, const Version& version, absl::Time any_name_until);
  // The version at which `run` finished.
  std::optional<Version> Find(const Run& run, absl::Time now) const;

 private:
  struct Mark {
    Version version;
    absl::Time until;
  };

  void Put(const Run& run, const Mark& mark);

  std::map<Run, Mark> marks_;
  std::deque<Run> by_age_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_FINISHED_RUNS_H_
