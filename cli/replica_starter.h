// Starts a slot's next incarnation: with which variables, warm or cold, and with or without the
// user's terminal.

#ifndef STAYLINE_CLI_REPLICA_STARTER_H_
#define STAYLINE_CLI_REPLICA_STARTER_H_

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "cli/fork_server.h"
#include "cli/slot.h"
#include "cli/supervisor.h"

namespace stayline::cli {

class ReplicaStarter {
 public:
  // The arguments outlive it, and it outlives the processes. Replicas write events to `event_pipe`.
  ReplicaStarter(const SupervisorOptions& options, Console& console, int event_pipe);
  absl::Status Open();

  absl::Status Start(Slot& slot, const Slots& slots);

  ForkServer& fork_server() { return *fork_server_; }
  // Has the fork server started, once it is clear that the program is one that it can serve.
  void PrepareForRestarts(const Slots& slots);
  // A fork whose imports would have gone otherwise is killed, and that is not counted as a death.
  // But one that has trained may be the last to hold the state.
  void RedoMismatched(Slots& slots, bool stopping);

 private:
  Variables CommonVariables(int replicas) const;

  const SupervisorOptions& options_;
  Console& console_;
  const int event_pipe_;
  const Streams streams_of_first_;
  ShownOutput shown_;
  std::unique_ptr<ForkServer> fork_server_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_REPLICA_STARTER_H_
