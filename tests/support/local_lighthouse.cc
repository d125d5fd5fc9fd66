#include "tests/support/local_lighthouse.h"

#include <utility>

#include "manager/create.h"
#include "stayline/process_group_wrapper.h"
#include "tests/support/matchers.h"

namespace stayline::test {

LocalLighthouse::LocalLighthouse(int replicas, absl::Duration least_patience)
    : lighthouse_(std::make_shared<InProcessLighthouse>(
          lighthouse::Settings{.join_timeout = absl::Hours(1),
                               .heartbeat_timeout = absl::Hours(1),
                               .least_patience = least_patience,
                               .all_replicas = replicas})) {}

std::unique_ptr<Manager> LocalLighthouse::Join(const std::string& name, ManagerOptions options,
                                               std::shared_ptr<ProcessGroup> group) {
  options.lighthouse = "127.0.0.1:1";
  options.replica = name;
  options.timeout = std::min(options.timeout, kPatience);
  options.connect_timeout = kPatience;
  if (group == nullptr) group = Must(ProcessGroupWrapper::Create());
  return Must(CreateManager(std::move(group), options, [this](const client::Endpoint&) {
    return InProcessLighthouse::Connect(lighthouse_);
  }));
}

std::string LocalLighthouse::StateOf(const std::string& name) {
  for (const protocol::JobStatus& job : lighthouse_->Status()) {
    for (const protocol::ReplicaStatus& replica : job.replicas) {
      if (replica.name.text == name) return replica.state;
    }
  }
  return "";
}

void LocalLighthouse::AwaitWaiting(const std::string& name) {
  Eventually(name + " to ask for a quorum", [&] {
    const std::string state = StateOf(name);
    return state == "waiting" || state == "standby";
  });
}

}  // namespace stayline::test
