// One of a QuorumSession's watches, on a thread of its own.

#ifndef STAYLINE_MANAGER_HEAL_WATCHDOG_H_
#define STAYLINE_MANAGER_HEAL_WATCHDOG_H_

#include <functional>
#include <string>
#include <thread>

#include "absl/time/time.h"

#include "shards/shard_group.h"
#include "stayline/ids.h"

namespace stayline {

// The timeout of a step in which a member heals. That may take any time, so the step's operations
// have no deadline of their own. Instead this interrupts the quorum, with kDeadline, once the shard
// has been `waiting` for the whole of `timeout` while no state has moved.
class HealWatchdog {
 public:
  HealWatchdog(shards::ShardGroup& shards, QuorumId quorum, absl::Duration timeout,
               std::string healers, std::function<bool()> waiting);

 private:
  std::jthread thread_;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_HEAL_WATCHDOG_H_
