#ifndef STAYLINE_MANAGER_EQUIPMENT_H_
#define STAYLINE_MANAGER_EQUIPMENT_H_

#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"

#include "backends/host/connector.h"
#include "checkpoint/folder.h"
#include "events/event_log.h"
#include "events/status_page.h"
#include "heal/registry.h"
#include "manager/liveness.h"
#include "net/listener.h"
#include "protocol/messages.h"
#include "stayline/process_group.h"

namespace stayline {

// What a shard keeps from one quorum to the next.
struct Equipment {
  std::shared_ptr<ProcessGroup> group;
  // Votes do not use `group`, where a swallowed error would read as yes.
  host::Connector votes;
  net::Listener heal_listener;
  std::optional<LivenessFutex> liveness;
  EventLog events;
  StatusPage page;
  // Where checkpoints go: the folder that the job was given, and the run's own.
  checkpoint::Owner owner;
  std::optional<checkpoint::Folder> job_folder;
  std::optional<checkpoint::Folder> run_folder;
  absl::Duration timeout;
  heal::Registry registry = {};
  absl::Duration slack = {};

  // How long a live member may take to get as far as this one.
  absl::Duration patience() const { return timeout + slack; }

  std::vector<const checkpoint::Folder*> folders() const {
    std::vector<const checkpoint::Folder*> all;
    for (const auto* folder : {&job_folder, &run_folder}) {
      if (folder->has_value()) all.push_back(&**folder);
    }
    return all;
  }

  protocol::Handles handles() const {
    return {group->handle(), votes.handle(), heal_listener.handle(),
            liveness ? liveness->handle() : ""};
  }
};

}  // namespace stayline

#endif  // STAYLINE_MANAGER_EQUIPMENT_H_
