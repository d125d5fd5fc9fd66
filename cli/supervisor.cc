#include "cli/supervisor.h"

#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <span>
#include <utility>

#include "absl/time/clock.h"
#include "cli/pipe.h"
#include "cli/restart_policy.h"
#include "cli/run_record.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "net/waiter.h"

namespace stayline::cli {
namespace {

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // One that nohup has turned off stays off.
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    if (signal != SIGHUP || action.sa_handler != SIG_IGN) sigaddset(&signals, signal);
  }
  return signals;
}

struct Slot {
  ReplicaName name;
  std::optional<Life> life;
  std::optional<absl::Time> killed_at;  // If --kill_every has ended that, on the events' clock.
  int lives = 0;
  absl::Time start_at = absl::InfiniteFuture();  // Of the next life, if one is due.
  RestartPolicy policy;

  bool active() const { return life.has_value() || start_at != absl::InfiniteFuture(); }
};

class Supervisor {
 public:
  Supervisor(const SupervisorOptions& options, Fd signals, Pipe events)
      : options_(options),
        signals_(std::move(signals)),
        event_pipe_(std::move(events)),
        events_(event_pipe_.reader.get(), [this](absl::string_view line) {
          if (const std::optional<Event> event = Event::FromLine(line)) record_.OnEvent(*event);
        }) {
    for (const ReplicaName& name : options.replicas) slots_.push_back({.name = name});
  }

  absl::StatusOr<int> Run() {
    const absl::Time begun = SteadyNow();
    kill_at_ = begun + options_.kill_every;
    for (Slot& slot : slots_) RETURN_IF_ERROR(Start(slot));
    while (std::ranges::any_of(slots_, &Slot::active)) {
      AwaitNews();
      InjectFault();
      StopIfNeverBegun();
      for (Slot& slot : slots_) Restart(slot);
    }
    Print(stdout, record_.Summary(SteadyNow() - begun));
    const bool only_drained = drained_ && !drain_failed_ && exit_code_ != 1 && !record_.finished();
    return only_drained ? kExitDrained : exit_code_;
  }

 private:
  absl::Status Start(Slot& slot) {
    LifeOptions options = options_.life;
    // A path, unlike an inherited descriptor, survives a wrapper script that closes those.
    options.variables[kLauncherPipeVariable] =
        absl::StrCat("/proc/", getpid(), "/fd/", event_pipe_.writer.get());
    // The names by which scripts that were written for torchft split their data.
    options.variables["REPLICA_GROUP_ID"] =
        Setting("", "REPLICA_GROUP_ID", absl::StrCat(&slot - slots_.data()));
    options.variables["NUM_REPLICA_GROUPS"] =
        Setting("", "NUM_REPLICA_GROUPS", absl::StrCat(slots_.size()));
    // OpenMP's threads spin, and each process would start one for every core.
    if (slots_.size() * options.shards.value_or(1) > 1) {
      options.variables["OMP_NUM_THREADS"] = Setting("", "OMP_NUM_THREADS", "1");
    }
    ASSIGN_OR_RETURN(slot.life, Life::Begin(slot.name, options, slot.lives++));
    return absl::OkStatus();
  }

  // A restart that fails, as when memory is short, is one more death; the others go on.
  void Restart(Slot& slot) {
    if (record_.finished()) slot.start_at = absl::InfiniteFuture();
    if (SteadyNow() < slot.start_at) return;
    slot.start_at = absl::InfiniteFuture();
    if (const absl::Status status = Start(slot); !status.ok()) {
      PlanRestart(slot, absl::StrCat(slot.name.text, ": ", status.message()), std::nullopt, {});
    }
  }

  // Sleeps until something happens or is due, and deals with what has happened.
  void AwaitNews() {
    std::vector<pollfd> fds = {{signals_.get(), POLLIN}, {events_.fd(), POLLIN}};
    // A kill that is overdue waits for an event that makes it safe.
    absl::Time wake_at =
        std::min({force_at_, must_begin_by_, kill_at_ > SteadyNow() ? kill_at_ : force_at_});
    for (const Slot& slot : slots_) {
      wake_at = std::min(wake_at, slot.start_at);
      if (slot.life.has_value()) slot.life->Watch(fds);
    }
    net::PollUntil(fds, wake_at);

    if (fds[0].revents != 0) OnSignal();
    if (fds[1].revents != 0) ReadEvents();
    std::span<const pollfd> polled = std::span(fds).subspan(2);
    for (Slot& slot : slots_) {
      if (!slot.life.has_value()) continue;
      slot.life->OnPolled(polled);
      if (slot.life->over()) OnExit(slot);
    }
    if (SteadyNow() >= force_at_) {
      force_at_ = absl::InfiniteFuture();
      SignalAll(SIGKILL);
    }
  }

  // Members that stop their job end by themselves, and one may be saving. Any other replica would
  // begin the job again.
  void ReadEvents() {
    events_.Read();
    if (!record_.stop().has_value() || std::exchange(job_stopped_, true)) return;
    stopping_ = true;
    exit_code_ = 1;
    for (Slot& slot : slots_) {
      slot.start_at = absl::InfiniteFuture();
      if (slot.life.has_value() && !record_.KnowsOfStop(slot.name)) slot.life->SignalAll(SIGKILL);
    }
  }

  void OnSignal() {
    signalfd_siginfo received = {};
    if (read(signals_.get(), &received, sizeof(received)) <= 0) return;
    if (stopping_) {
      force_at_ = SteadyNow();
    } else {
      LogInfo("stopping the replicas");
      Stop(128 + static_cast<int>(received.ssi_signo));
    }
  }

  void Stop(int exit_code) {
    stopping_ = true;
    exit_code_ = exit_code;
    force_at_ = SteadyNow() + options_.grace_period;
    for (Slot& slot : slots_) slot.start_at = absl::InfiniteFuture();
    SignalAll(SIGTERM);
    SignalAll(SIGCONT);
  }

  void SignalAll(int signal) const {
    for (const Slot& slot : slots_) {
      if (slot.life.has_value()) slot.life->SignalAll(signal);
    }
  }

  void OnExit(Slot& slot) {
    const Life life = *std::exchange(slot.life, std::nullopt);
    const std::optional<absl::Time> killed_at = std::exchange(slot.killed_at, std::nullopt);
    const ExitStatus status = life.ending();
    ReadEvents();
    drained_ |= IsDrained(status);
    // One that SIGTERM itself has ended had not begun to train.
    drain_failed_ |= stopping_ && IsFailure(status) && status.signal != SIGTERM;
    if (IsDrained(status)) LogInfo(slot.name.text, " has been drained");
    if (stopping_ || !IsFailure(status)) {
      record_.OnCleanExit(slot.name);
      const int64_t left = std::ranges::count_if(slots_, &Slot::active);
      if (!stopping_ && !record_.finished() && left > 0 && left < options_.min_replicas) {
        LogWarning(slot.name.text,
                   " is done, which leaves fewer than --min_replicas; the rest cannot train unless "
                   "another replica joins");
      }
      return;
    }
    const std::optional<Step> last_commit = record_.LastCommit(slot.name);
    record_.OnDeath(slot.name, killed_at.value_or(absl::Now()), killed_at.has_value());
    if (killed_at.has_value()) {
      slot.start_at = SteadyNow();
      return;
    }

    const std::string death = life.Obituary();
    if (record_.finished()) {
      LogWarning(death, " after the job had finished");
      exit_code_ = 1;
    } else {
      PlanRestart(slot, death, last_commit, SteadyNow() - life.begun_at());
    }
  }

  void PlanRestart(Slot& slot, const std::string& death, std::optional<Step> last_commit,
                   absl::Duration life) {
    if (const std::optional<absl::Duration> delay = slot.policy.OnDeath(last_commit, life)) {
      LogWarning(death, "; restarting it",
                 *delay > absl::ZeroDuration() ? " in " + absl::FormatDuration(*delay) : "");
      slot.start_at = SteadyNow() + *delay;
      return;
    }
    LogWarning(death, "; giving up on it, as it has failed ", RestartPolicy::kMaxFruitlessLives,
               " times in a row without getting any further");
    exit_code_ = 1;
    const int64_t left = std::ssize(slots_) - ++given_up_;
    if (&slot == slots_.data()) must_begin_by_ = SteadyNow() + options_.join_timeout;
    if (left > 0 && left < options_.min_replicas) {
      LogWarning("stopping the job: fewer than --min_replicas are left");
      Stop(1);
    }
  }

  // The others wait for the state of replica 0, unless they have a checkpoint or do not need it.
  void StopIfNeverBegun() {
    if (SteadyNow() < must_begin_by_) return;
    must_begin_by_ = absl::InfiniteFuture();
    if (record_.began() || stopping_) return;
    LogWarning("stopping the job: it was to start from the state of ", slots_[0].name.text);
    Stop(1);
  }

  void InjectFault() {
    if (SteadyNow() < kill_at_ || stopping_ || record_.finished() || kills_ == options_.max_kills) {
      return;
    }
    std::vector<Slot*> victims;
    for (Slot& slot : slots_) {
      if (!slot.life.has_value()) continue;
      // One at a time: the record counts a replica as a holder until it has been seen to die.
      if (slot.killed_at.has_value()) return;
      if (record_.CanSpare(slot.name)) victims.push_back(&slot);
    }
    if (victims.empty()) return;
    Slot& victim = *victims[RandomNonce() % victims.size()];
    LogInfo("killing ", victim.name.text);
    victim.killed_at = absl::Now();
    record_.OnKill(victim.name, *victim.killed_at);
    victim.life->KillShard(RandomNonce());
    ++kills_;
    kill_at_ = SteadyNow() + options_.kill_every;
  }

  const SupervisorOptions& options_;
  const Fd signals_;
  const Pipe event_pipe_;
  RunRecord record_;
  LineReader events_;
  std::vector<Slot> slots_;

  absl::Time kill_at_;
  int kills_ = 0;
  int given_up_ = 0;
  bool stopping_ = false;
  bool job_stopped_ = false;
  bool drained_ = false;
  bool drain_failed_ = false;
  absl::Time force_at_ = absl::InfiniteFuture();
  absl::Time must_begin_by_ = absl::InfiniteFuture();
  int exit_code_ = 0;
};

}  // namespace

void ReserveStopSignals() {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // Losing the reader of the output must not orphan the job.
}

absl::StatusOr<int> Supervise(const SupervisorOptions& options) {
  const sigset_t stop_signals = StopSignals();
  Fd signals(signalfd(-1, &stop_signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals.valid()) return ErrnoError("signalfd", errno);
  ASSIGN_OR_RETURN(Pipe events, Pipe::Open());
  return Supervisor(options, std::move(signals), std::move(events)).Run();
}

}  // namespace stayline::cli
