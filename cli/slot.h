// A replica as its launcher knows it, through all of its incarnations. The supervisor owns the
// slots, and lends them to the parts that decide on restarts, kills and scaling.

#ifndef STAYLINE_CLI_SLOT_H_
#define STAYLINE_CLI_SLOT_H_

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/time/time.h"
#include "cli/replica_process.h"
#include "cli/restart_policy.h"

#include "events/status_page.h"
#include "stayline/ids.h"

namespace stayline::cli {

struct Slot {
  // What its deaths have been like.
  struct Failures {
    RestartPolicy policy = {};
    absl::Time since = {};  // When the first of its fruitless incarnations began.
    // The exception that ended its last incarnation, and the step.
    std::pair<std::string, int64_t> bug = {};
    int deaths_by_bug = 0;
    bool given_up = false;
  };

  int index = 0;
  ReplicaName name;
  StatusPage page;
  std::unique_ptr<ReplicaProcess> process = {};
  int starts = 0;
  int64_t commits_before = 0;  // Those of earlier incarnations.
  // If --kill_every has ended the process, on the events' clock.
  std::optional<absl::Time> killed_at = {};
  // Of the next incarnation, if one is due. It does not begin before the present one is over.
  absl::Time start_at = absl::InfiniteFuture();
  bool start_cold = false;   // For the next incarnation. One that runs has been killed for that.
  bool scaled_away = false;  // Its process, if it still has one, has been asked to leave.
  Failures failures = {};

  bool due() const { return start_at != absl::InfiniteFuture(); }
  bool active() const { return process != nullptr || due(); }
  // Whether it runs and is to go on, or is to be started.
  bool wanted() const { return due() || (process != nullptr && !scaled_away); }
  bool has_trained() const { return process != nullptr && page->commits > commits_before; }
  bool past_finish() const { return page->stage >= StatusPage::Stage::kFinished; }
};

// A process refers to its slot's page, which must stay in place when more are added.
using Slots = std::deque<Slot>;

// The most steps that any has held.
inline int64_t Furthest(const Slots& slots) {
  int64_t step = 0;
  for (const Slot& slot : slots) step = std::max<int64_t>(step, slot.page->held);
  return step;
}

// The page that names the newest checkpoint.
inline const StatusPage& LastSaver(const Slots& slots) {
  const auto by_save = [](const Slot& slot) { return slot.page->saved_step.load(); };
  return std::ranges::max_element(slots, {}, by_save)->page;
}

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SLOT_H_
