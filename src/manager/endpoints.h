// What a shard keeps from one quorum to the next, so that its peers can reach it.

#ifndef STAYLINE_MANAGER_ENDPOINTS_H_
#define STAYLINE_MANAGER_ENDPOINTS_H_

#include <memory>
#include <optional>

#include "backends/host/link_pool.h"
#include "manager/liveness.h"
#include "net/listener.h"
#include "protocol/messages.h"
#include "stayline/process_group.h"

namespace stayline {

struct Endpoints {
  protocol::Handles handles() const {
    return {group->handle(), votes->handle(), heal.handle(), liveness ? liveness->handle() : ""};
  }

  std::shared_ptr<ProcessGroup> group;
  // Votes do not use `group`, where a swallowed error would read as yes.
  std::unique_ptr<host::LinkPool> votes;
  net::Listener heal;
  std::optional<LivenessFutex> liveness;
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_ENDPOINTS_H_
