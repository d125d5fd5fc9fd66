// Warm restarts. Nearly all of a Python replica's start is imports, so the launcher keeps one
// process that has done them, and has it fork each replacement. Its code is in warm/, and is built
// into the launcher. For the supervisor's thread.
//
// A request is three of the launcher's descriptors, 1 if the fork is to keep the server's standard
// input or else 0, and the replica's variables, each ended by a NUL, and one more NUL. The server
// and its forks report in lines, with tabs between the fields:
//   ready                            the imports are done
//   forked PID                       answers a request; the launcher is that process's parent
//   stale                            answers a request; packages have been installed or removed
//   differs REPLICA REASON SETTINGS  a fork's program would have imported something else than the
//                                    server has; SETTINGS, in JSON, would put that right

#ifndef STAYLINE_CLI_FORK_SERVER_H_
#define STAYLINE_CLI_FORK_SERVER_H_

#include <poll.h>
#include <sys/types.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/child.h"
#include "cli/pipe.h"

#include "stayline/ids.h"

namespace stayline::cli {

class ForkServer {
 public:
  // `variables` are those that all replicas have in common. No process is started yet. Only if
  // the server `has_input`, which is the launcher's, can a fork have that.
  static absl::StatusOr<std::unique_ptr<ForkServer>> Create(std::vector<std::string> command,
                                                            Variables variables, bool has_input);
  ForkServer(const ForkServer&) = delete;
  ForkServer& operator=(const ForkServer&) = delete;

  // Starts the server if none runs and this process of a replica is a Python that has loaded
  // PyTorch. So other programs never pay for one.
  void StartIfUsefulFor(pid_t process);

  // As Child::Spawn would start the command. Null if it has to be started cold.
  std::unique_ptr<Child> Fork(const Variables& variables, Streams streams);

  // As those of ReplicaProcess. `OnPolled` must get what the last `Watch` has added.
  void Watch(std::vector<pollfd>& fds) const;
  void OnPolled(std::span<const pollfd>& polled);

  // The replicas that have found, since the last call, that they need a cold start. Each waits a
  // few seconds to be killed, and then goes on as it is.
  std::vector<ReplicaName> TakeMismatched() { return std::exchange(mismatched_, {}); }

 private:
  struct Server {
    Pipe requests;
    std::unique_ptr<Child> child;
    LineReader out;
    LineReader err;
    bool ready = false;
  };

  ForkServer(std::vector<std::string> command, Variables variables, bool has_input, Pipe reports);

  absl::Status Start(const std::string& python);
  absl::StatusOr<pid_t> Request(const Variables& variables, const Child::Ends& ends,
                                Streams streams);
  void OnReport(absl::string_view line);
  void OnExit();
  // Ends the server. Unless that is `for_good`, another may follow.
  void Stop(absl::string_view reason, bool for_good);

  const std::vector<std::string> command_;
  const Variables variables_;
  const bool has_input_;
  const Pipe report_pipe_;  // It outlasts a server, as that one's forks do.
  LineReader reports_;

  std::optional<Server> server_;
  int starts_left_ = 8;  // Each takes as much of the machine as a cold start does.
  std::string last_words_;
  std::optional<pid_t> forked_;
  std::vector<std::string> settings_;
  std::vector<ReplicaName> mismatched_;
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_FORK_SERVER_H_
