// One incarnation of a replica under the launcher: a process for each shard, which end together.
//
// Such a process may be a script around the real trainer, which is whichever process of its session
// has made a Manager. Only trainers are asked to drain, and the incarnation lasts as long as they
// do.

#ifndef STAYLINE_CLI_REPLICA_PROCESS_H_
#define STAYLINE_CLI_REPLICA_PROCESS_H_

#include <poll.h>

#include <csignal>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cli/child.h"
#include "cli/console.h"
#include "cli/fork_server.h"
#include "cli/process_output.h"
#include "cli/terminal.h"

#include "events/status_page.h"
#include "stayline/ids.h"

namespace stayline::cli {

struct ReplicaProcessOptions {
  std::vector<std::string> command;
  Variables variables;
  // If set, each process gets torchrun's variables.
  std::optional<int> shards;
  // From SIGTERM to SIGKILL, for trainers and for all else.
  absl::Duration grace_period;
  absl::Duration short_grace_period;
  Streams streams = Streams::kPipes;
};

class ReplicaProcess {
 public:
  // All of these outlive it.
  struct Context {
    const StatusPage& page;
    Console& console;
    ShownOutput& shown;
    ForkServer* fork_server;  // Null for a cold start.
  };

  // `restarts` incarnations came before this one.
  static absl::StatusOr<std::unique_ptr<ReplicaProcess>> Begin(const ReplicaName& name,
                                                               const ReplicaProcessOptions& options,
                                                               int restarts,
                                                               const Context& context);
  ReplicaProcess(const ReplicaProcess&) = delete;
  ReplicaProcess& operator=(const ReplicaProcess&) = delete;
  ~ReplicaProcess() { SignalAll(SIGKILL); }

  absl::Time begun_at() const { return begun_at_; }
  // Whether the fork server has started any of its processes.
  bool warm() const { return warm_; }
  // One of its processes, unless it is over.
  pid_t pid() const { return processes_.front().child->pid(); }

  // Whether it may read the user's terminal.
  bool has_input() const { return has_input_; }
  // As ProcessOutput::Bars, of the first shard that has any.
  std::vector<std::string> Bars(bool also_passed_through) const;
  // As Child::FitTerminal.
  void FitTerminal() const;

  // Appends what to poll, and says until when; and deals with what poll has said of that, taking it
  // off `polled`.
  absl::Time Watch(std::vector<pollfd>& fds) const;
  void OnPolled(std::span<const pollfd>& polled);

  // Asks it to end, and sees to it that it does.
  void Stop();
  void SignalAll(int signal) const;
  // Kills one shard. Its siblings follow as they would after any death.
  void KillShard(uint64_t choice) const;

  bool over() const { return processes_.empty(); }
  // How the first shard to fail ended, else one that was drained, else success.
  const ExitStatus& ending() const { return ending_; }
  // For instance "replica-1 was killed by SIGKILL".
  std::string DescribeExit() const { return ended_by_ + " " + ending_.ToString(); }
  const std::string& ended_by() const { return ended_by_; }
  // That and its exception, or else its last words.
  std::string Obituary() const { return DescribeExit() + Detail(); }
  // The same in short: "SIGKILL", or "status 1: NameError: name 'x' is not defined".
  std::string Cause() const;
  // The exception with which that shard ended, if it is known.
  const std::string& exception() const { return exception_; }

 private:
  struct Process {
    std::unique_ptr<Child> child;
    std::unique_ptr<ProcessOutput> output;
    ProcessHandle orphan = {};  // For poll: a trainer that has outlived the script around it.
  };

  ReplicaProcess(const ReplicaProcessOptions& options, const Context& context);

  std::string Detail() const;
  std::vector<pid_t> TrainersOf(const Process& process) const;
  void Signal(const Process& process, int signal) const;
  // Returns whether the process is over. The replica `had_failed` if that was known at the poll.
  bool OnExit(Process& process, bool had_failed);
  void Escalate();

  const Context context_;
  const absl::Duration grace_period_;
  const absl::Duration short_grace_period_;
  const absl::Time begun_at_;
  bool warm_ = false;
  const bool has_input_;
  std::optional<InputModes> input_modes_;  // As it has found them.
  std::list<Process> processes_;           // Those that still run.

  // While it is being stopped.
  enum class Stopping : uint8_t {
    kNo,
    kTrainers,
    kScripts,
    kAll,
    kKilled
  } stopping_ = Stopping::kNo;
  absl::Time escalate_at_ = absl::InfiniteFuture();

  ExitStatus ending_;
  std::string ended_by_;
  std::string exception_;
  std::string last_words_;
};

// A replica that was drained has not failed, and is not to be restarted.
bool IsDrained(const ExitStatus& status);
inline bool IsFailure(const ExitStatus& status) { return !status.ok() && !IsDrained(status); }

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_REPLICA_PROCESS_H_
