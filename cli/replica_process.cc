#include "cli/replica_process.h"

#include <unistd.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_replace.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "net/socket.h"

namespace stayline::cli {
namespace {

constexpr absl::Duration kTimeToTidyUp = absl::Seconds(5);
constexpr absl::Duration kLookEvery = absl::Milliseconds(100);

// Also as a shell reports it.
bool IsByStopSignal(const ExitStatus& status) {
  const int signal = status.signal != 0 ? status.signal : status.code - 128;
  return signal == SIGTERM || signal == SIGHUP || signal == SIGINT;
}

// What torchrun would set for all processes of a single node. The port is for the program's own
// use; Stayline's shards find each other through the lighthouse.
absl::StatusOr<Variables> TorchrunVariables(int shards, int restarts, const std::string& run_id) {
  ASSIGN_OR_RETURN(const auto any_port, net::SocketAddress::Resolve({"127.0.0.1", 0}));
  ASSIGN_OR_RETURN(const net::Socket probe, net::Socket::Listen(any_port));
  ASSIGN_OR_RETURN(const auto address, net::SocketAddress::OfSocket(probe.fd()));
  const std::string count = absl::StrCat(shards);
  return Variables{{kShardsVariable, count},
                   {"WORLD_SIZE", count},
                   {"LOCAL_WORLD_SIZE", count},
                   {"ROLE_WORLD_SIZE", count},
                   {"GROUP_RANK", "0"},
                   {"GROUP_WORLD_SIZE", "1"},
                   {"MASTER_ADDR", "127.0.0.1"},
                   {"MASTER_PORT", absl::StrCat(address.ToHostPort().port)},
                   {"TORCHELASTIC_RESTART_COUNT", absl::StrCat(restarts)},
                   {"TORCHELASTIC_RUN_ID", run_id},
                   {"TORCHELASTIC_USE_AGENT_STORE", "False"}};
}

}  // namespace

ReplicaProcess::ReplicaProcess(const ReplicaProcessOptions& options, const Context& context)
    : context_(context),
      grace_period_(options.grace_period),
      short_grace_period_(options.short_grace_period),
      begun_at_(SteadyNow()),
      has_input_(options.streams != Streams::kPipes) {
  // With the output in a pipe, the modes may be those of a pager at its other end.
  if (options.streams == Streams::kTerminal) input_modes_.emplace();
}

absl::StatusOr<std::unique_ptr<ReplicaProcess>> ReplicaProcess::Begin(
    const ReplicaName& name, const ReplicaProcessOptions& options, int restarts,
    const Context& context) {
  Variables variables;
  if (options.shards.has_value()) {
    ASSIGN_OR_RETURN(variables, TorchrunVariables(*options.shards, restarts,
                                                  options.variables.at(kRunIdVariable)));
  }
  variables.insert(options.variables.begin(), options.variables.end());
  variables[kReplicaVariable] = name.text;
  variables[kStatusPageVariable] = context.page.path();
  context.page->stage = StatusPage::Stage::kNoManager;

  std::unique_ptr<ReplicaProcess> running(new ReplicaProcess(options, context));
  const int shards = options.shards.value_or(1);
  for (int shard = 0; shard < shards; ++shard) {
    if (options.shards.has_value()) {
      variables["RANK"] = variables["LOCAL_RANK"] = variables["ROLE_RANK"] = absl::StrCat(shard);
    }
    const std::string label = shards == 1 ? name.text : absl::StrCat(name.text, "/", shard);
    std::unique_ptr<Child> child = context.fork_server == nullptr
                                       ? nullptr
                                       : context.fork_server->Fork(variables, options.streams);
    running->warm_ |= child != nullptr;
    if (child == nullptr) {
      ASSIGN_OR_RETURN(child, Child::Spawn(options.command, variables, options.streams));
    }
    auto output = std::make_unique<ProcessOutput>(label, *child, context.console, context.shown);
    running->processes_.push_back({std::move(child), std::move(output)});
  }
  return running;
}

std::vector<std::string> ReplicaProcess::Bars(bool also_passed_through) const {
  for (const Process& process : processes_) {
    std::vector<std::string> bars = process.output->Bars(also_passed_through);
    if (!bars.empty()) return bars;
  }
  return {};
}

void ReplicaProcess::FitTerminal() const {
  for (const Process& process : processes_) process.child->FitTerminal();
}

absl::Time ReplicaProcess::Watch(std::vector<pollfd>& fds) const {
  absl::Time wake_at = escalate_at_;
  for (const Process& process : processes_) {
    wake_at = std::min(wake_at, process.output->Watch(fds));
    fds.push_back(
        {process.orphan.valid() ? process.orphan.fd() : process.child->exit_fd(), POLLIN});
  }
  return stopping_ == Stopping::kTrainers ? std::min(wake_at, SteadyNow() + kLookEvery) : wake_at;
}

void ReplicaProcess::OnPolled(std::span<const pollfd>& polled) {
  const bool had_failed = IsFailure(ending_);
  processes_.remove_if([&](Process& process) {
    process.output->OnPolled(polled);
    return std::exchange(polled, polled.subspan(1))[0].revents != 0 && OnExit(process, had_failed);
  });
  Escalate();
}

bool ReplicaProcess::OnExit(Process& process, bool had_failed) {
  const std::vector<pid_t> trainers = TrainersOf(process);
  process.orphan = trainers.empty() ? ProcessHandle() : ProcessHandle(trainers[0]);
  if (process.orphan.valid()) {
    Stop();
    return false;
  }
  ExitStatus status = process.child->Reap();
  process.output->Finish();
  if (input_modes_.has_value()) input_modes_->Restore();
  // A script around the trainer may have been ended, or may have swallowed the trainer's status.
  if (context_.page->stage == StatusPage::Stage::kDrained &&
      (status.ok() || IsByStopSignal(status))) {
    status = {.code = kExitDrained};
  }
  // Of shards that are found dead together, one that a signal has ended took the others with it.
  const bool is_likelier_cause = !had_failed && status.signal != 0 && ending_.signal == 0;
  if (status.ok() || (IsFailure(ending_) && !is_likelier_cause)) return true;
  ending_ = status;
  ended_by_ = process.output->label();
  exception_ = status.signal == 0 ? process.output->exception() : "";
  last_words_ = status.signal == 0 ? process.output->last_words() : "";
  if (IsFailure(status)) SignalAll(SIGKILL);
  return true;
}

std::string ReplicaProcess::Detail() const {
  const std::string& detail = exception_.empty() ? last_words_ : exception_;
  return detail.empty() ? "" : ": " + Printable(detail, kMaxReasonBytes);
}

std::string ReplicaProcess::Cause() const {
  return absl::StrReplaceAll(ending_.ToString(), {{"was killed by ", ""}, {"exited with ", ""}}) +
         Detail();
}

void ReplicaProcess::Stop() {
  if (stopping_ != Stopping::kNo) return;
  const std::vector<pid_t> trainers = context_.page.Processes();
  for (const pid_t trainer : trainers) kill(trainer, SIGTERM);
  SignalAll(SIGCONT);
  stopping_ = trainers.empty() ? Stopping::kScripts : Stopping::kTrainers;
  escalate_at_ = SteadyNow() + (trainers.empty() ? absl::ZeroDuration() : grace_period_);
  Escalate();
}

// Once the trainers are gone their scripts get a moment to tidy up, then SIGTERM, and then SIGKILL.
void ReplicaProcess::Escalate() {
  if (stopping_ == Stopping::kTrainers && context_.page.Processes().empty()) {
    stopping_ = Stopping::kScripts;
    escalate_at_ = SteadyNow() + std::min(short_grace_period_, kTimeToTidyUp);
  }
  if (SteadyNow() < escalate_at_) return;
  const bool politely = stopping_ == Stopping::kScripts;
  SignalAll(politely ? SIGTERM : SIGKILL);
  stopping_ = politely ? Stopping::kAll : Stopping::kKilled;
  escalate_at_ = politely ? SteadyNow() + short_grace_period_ : absl::InfiniteFuture();
}

std::vector<pid_t> ReplicaProcess::TrainersOf(const Process& process) const {
  std::vector<pid_t> trainers = context_.page.Processes();
  std::erase_if(trainers, [&](pid_t pid) { return getsid(pid) != process.child->pid(); });
  return trainers;
}

// A trainer may have a process group of its own, as under `timeout`.
void ReplicaProcess::Signal(const Process& process, int signal) const {
  for (const pid_t trainer : TrainersOf(process)) kill(trainer, signal);
  process.child->Signal(signal);
}

void ReplicaProcess::SignalAll(int signal) const {
  for (const pid_t trainer : context_.page.Processes()) kill(trainer, signal);
  for (const Process& process : processes_) process.child->Signal(signal);
}

void ReplicaProcess::KillShard(uint64_t choice) const {
  Signal(*std::next(processes_.begin(), static_cast<ptrdiff_t>(choice % processes_.size())),
         SIGKILL);
}

bool IsDrained(const ExitStatus& status) {
  return status.signal == 0 && status.code == kExitDrained;
}

}  // namespace stayline::cli
