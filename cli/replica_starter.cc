#include "cli/replica_starter.h"

#include <unistd.h>

#include <csignal>
#include <utility>

#include "cli/gpus.h"
#include "cli/terminal.h"

#include "base/environment.h"
#include "base/log.h"
#include "base/status.h"

namespace stayline::cli {
namespace {

// A run of one process is as much like the plain command as it can be.
Streams StreamsOfFirst(const SupervisorOptions& options) {
  const bool is_alone = options.replicas * options.each.shards.value_or(1) == 1;
  if (!is_alone || isatty(STDIN_FILENO) == 0 || !InForeground()) return Streams::kPipes;
  const bool all_terminals = isatty(STDOUT_FILENO) != 0 && isatty(STDERR_FILENO) != 0;
  return all_terminals ? Streams::kTerminal : Streams::kInput;
}

}  // namespace

ReplicaStarter::ReplicaStarter(const SupervisorOptions& options, Console& console, int event_pipe)
    : options_(options),
      console_(console),
      event_pipe_(event_pipe),
      streams_of_first_(StreamsOfFirst(options)) {}

absl::Status ReplicaStarter::Open() {
  ASSIGN_OR_RETURN(fork_server_,
                   ForkServer::Create(options_.each.command, CommonVariables(options_.replicas),
                                      streams_of_first_ != Streams::kPipes));
  return absl::OkStatus();
}

Variables ReplicaStarter::CommonVariables(int replicas) const {
  Variables variables = options_.each.variables;
  // A path, unlike an inherited descriptor, survives a wrapper script that closes those.
  variables[kLauncherPipeVariable] = absl::StrCat("/proc/", getpid(), "/fd/", event_pipe_);
  // OpenMP's threads spin, and each process would start one for every core.
  if (replicas * options_.each.shards.value_or(1) > 1) {
    variables["OMP_NUM_THREADS"] = Setting("", "OMP_NUM_THREADS", "1");
  }
  return variables;
}

absl::Status ReplicaStarter::Start(Slot& slot, const Slots& slots) {
  const int count = static_cast<int>(slots.size());
  ReplicaProcessOptions options = options_.each;
  options.variables = CommonVariables(count);
  // The names by which scripts that were written for torchft split their data.
  options.variables["REPLICA_GROUP_ID"] = Setting("", "REPLICA_GROUP_ID", absl::StrCat(slot.index));
  options.variables["NUM_REPLICA_GROUPS"] = Setting("", "NUM_REPLICA_GROUPS", absl::StrCat(count));
  if (!options_.gpus.empty()) {
    options.variables[kVisibleGpusVariable] = options_.gpus[slot.index % options_.gpus.size()];
  }
  if (slot.index == 0) options.streams = streams_of_first_;
  // One that has left in good order is not the predecessor of the next.
  if (std::exchange(slot.scaled_away, false) || slot.page->stage == StatusPage::Stage::kDrained) {
    slot.page->held = 0;
    slot.page->open = false;
  }
  slot.commits_before = slot.page->commits;
  ForkServer* const server = std::exchange(slot.start_cold, false) ? nullptr : fork_server_.get();
  ASSIGN_OR_RETURN(slot.process, ReplicaProcess::Begin(slot.name, options, slot.starts++,
                                                       {slot.page, console_, shown_, server}));
  return absl::OkStatus();
}

void ReplicaStarter::PrepareForRestarts(const Slots& slots) {
  if (!options_.warm_restarts) return;
  for (const Slot& slot : slots) {
    if (slot.process != nullptr) fork_server_->StartIfUsefulFor(slot.process->pid());
  }
}

void ReplicaStarter::RedoMismatched(Slots& slots, bool stopping) {
  for (const ReplicaName& name : fork_server_->TakeMismatched()) {
    const auto slot = std::ranges::find(slots, name, &Slot::name);
    if (slot == slots.end() || slot->process == nullptr || !slot->process->warm()) continue;
    if (stopping || slot->has_trained() || slot->past_finish()) {
      LogWarning(name.text, " goes on with the modules that the fork server has imported");
      continue;
    }
    slot->start_cold = true;
    slot->process->SignalAll(SIGKILL);
  }
}

}  // namespace stayline::cli
