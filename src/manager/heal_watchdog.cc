#include "manager/heal_watchdog.h"

#include <algorithm>
#include <utility>

#include "base/sleep.h"
#include "base/status.h"

namespace stayline {

HealWatchdog::HealWatchdog(shards::ShardGroup& shards, QuorumId quorum, absl::Duration timeout,
                           std::string healers, std::function<bool()> waiting)
    : thread_([&shards, quorum, timeout, healers = std::move(healers),
               waiting = std::move(waiting)](const std::stop_token& stop) {
        for (absl::Time idle_at = SteadyNow(); SleepFor(timeout / 16, stop);) {
          if (!waiting()) idle_at = SteadyNow();
          if (SteadyNow() < std::max(idle_at, shards.last_progress()) + timeout) continue;
          shards.Interrupt(quorum,
                           Error(kDeadline, "timed out after ", absl::FormatDuration(timeout),
                                 " in the step that heals ", healers));
          return;
        }
      }) {}

}  // namespace stayline
