#include "cli/supervisor.h"

#include <fcntl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <memory>
#include <set>
#include <span>
#include <utility>

#include "absl/time/clock.h"
#include "cli/detach.h"
#include "cli/fork_server.h"
#include "cli/gpus.h"
#include "cli/pipe.h"
#include "cli/restart_policy.h"
#include "cli/run_record.h"

#include "base/clock.h"
#include "base/ctrl_c.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "events/event_log.h"
#include "net/waiter.h"

namespace stayline::cli {
namespace {

using Stage = StatusPage::Stage;

constexpr absl::Duration kTick = absl::Seconds(1);
// With no event for this long, the job may have finished on other machines.
constexpr absl::Duration kAskAfter = absl::Seconds(10);
// How long a replica gets to hear that the job has finished without it.
constexpr absl::Duration kTimeToHearOfFinish = absl::Seconds(5);

struct Slot {
  ReplicaName name;
  StatusPage page;
  std::unique_ptr<ReplicaProcess> process = {};
  int starts = 0;
  int64_t commits_before = 0;  // Those of earlier incarnations.
  std::optional<absl::Time> killed_at =
      {};  // If --kill_every has ended that, on the events' clock.
  absl::Time start_at = absl::InfiniteFuture();  // Of the next incarnation, if one is due.
  bool start_cold = false;  // For the next incarnation. One that runs has been killed for that.
  RestartPolicy policy = {};
  absl::Time failing_since = {};  // When the first of its fruitless incarnations began.
  std::pair<std::string, int64_t> bug =
      {};  // The exception that ended its last incarnation, and the step.
  int deaths_by_bug = 0;

  bool active() const { return process != nullptr || start_at != absl::InfiniteFuture(); }
  bool past_finish() const { return page->stage >= Stage::kFinished; }
};

class Supervisor {
 public:
  Supervisor(const SupervisorOptions& options, Console& console, Fd signals, Pipe events)
      : options_(options),
        console_(console),
        signals_(std::move(signals)),
        event_pipe_(std::move(events)),
        events_(event_pipe_.reader.get(), [this](absl::string_view line) {
          if (const std::optional<Event> event = Event::FromLine(line)) record_.OnEvent(*event);
        }) {}

  absl::StatusOr<Outcome> Run() {
    for (const ReplicaName& name : options_.replicas) {
      ASSIGN_OR_RETURN(StatusPage page, StatusPage::Create());
      slots_.push_back({name, std::move(page)});
    }
    ASSIGN_OR_RETURN(fork_server_, ForkServer::Create(options_.each.command, CommonVariables()));
    kill_at_ = SteadyNow() + options_.kill_every;
    for (Slot& slot : slots_) RETURN_IF_ERROR(Start(slot));
    while (std::ranges::any_of(slots_, &Slot::active)) {
      AwaitNews();
      if (SteadyNow() >= tick_at_) OnTick();
      InjectFault();
      for (Slot& slot : slots_) Restart(slot);
      RedoMismatched();
    }
    if (!run_.finished && run_.signal == 0) AskLighthouse();
    return Conclude();
  }

 private:
  Variables CommonVariables() const {
    Variables variables = options_.each.variables;
    // A path, unlike an inherited descriptor, survives a wrapper script that closes those.
    variables[kLauncherPipeVariable] =
        absl::StrCat("/proc/", getpid(), "/fd/", event_pipe_.writer.get());
    // OpenMP's threads spin, and each process would start one for every core.
    if (slots_.size() * options_.each.shards.value_or(1) > 1) {
      variables["OMP_NUM_THREADS"] = Setting("", "OMP_NUM_THREADS", "1");
    }
    return variables;
  }

  absl::Status Start(Slot& slot) {
    ReplicaProcessOptions options = options_.each;
    options.variables = CommonVariables();
    // The names by which scripts that were written for torchft split their data.
    options.variables["REPLICA_GROUP_ID"] =
        Setting("", "REPLICA_GROUP_ID", absl::StrCat(&slot - slots_.data()));
    options.variables["NUM_REPLICA_GROUPS"] =
        Setting("", "NUM_REPLICA_GROUPS", absl::StrCat(slots_.size()));
    if (!options_.gpus.empty()) {
      options.variables[kVisibleGpusVariable] = options_.gpus[&slot - slots_.data()];
    }
    slot.commits_before = slot.page->commits;
    ForkServer* const server = std::exchange(slot.start_cold, false) ? nullptr : fork_server_.get();
    ASSIGN_OR_RETURN(slot.process, ReplicaProcess::Begin(slot.name, options, slot.starts++,
                                                         {slot.page, console_, shown_, server}));
    return absl::OkStatus();
  }

  // A fork whose imports would have gone otherwise is killed, and that is not counted as a death.
  // But one that has trained may be the last to hold the state.
  void RedoMismatched() {
    for (const ReplicaName& name : fork_server_->TakeMismatched()) {
      const auto slot = std::ranges::find(slots_, name, &Slot::name);
      if (slot == slots_.end() || slot->process == nullptr || !slot->process->warm()) continue;
      if (stopping_ || slot->page->commits > slot->commits_before || slot->past_finish()) {
        LogWarning(name.text, " goes on with the modules that the fork server has imported");
        continue;
      }
      slot->start_cold = true;
      slot->process->SignalAll(SIGKILL);
    }
  }

  // A restart that fails, as when memory is short, is one more death; the others go on.
  void Restart(Slot& slot) {
    if (run_.finished) slot.start_at = absl::InfiniteFuture();
    if (SteadyNow() < slot.start_at) return;
    slot.start_at = absl::InfiniteFuture();
    if (const absl::Status status = Start(slot); !status.ok()) {
      PlanRestart(slot, absl::StrCat(slot.name.text, ": ", status.message()), {}, SteadyNow());
    }
  }

  // Sleeps until something happens or is due, and deals with what has happened.
  void AwaitNews() {
    std::vector<pollfd> fds = {{signals_.get(), POLLIN}, {events_.fd(), POLLIN}};
    fork_server_->Watch(fds);
    // A kill that is overdue waits for an event that makes it safe.
    absl::Time wake_at = std::min(tick_at_, kill_at_ > SteadyNow() ? kill_at_ : tick_at_);
    for (const Slot& slot : slots_) {
      wake_at =
          std::min(wake_at, slot.process != nullptr ? slot.process->Watch(fds) : slot.start_at);
    }
    net::PollUntil(fds, wake_at);

    if (fds[0].revents != 0) OnSignal();
    if (fds[1].revents != 0) ReadEvents();
    std::span<const pollfd> polled = std::span(fds).subspan(2);
    fork_server_->OnPolled(polled);
    for (const Slot& slot : slots_) {
      if (slot.process != nullptr) slot.process->OnPolled(polled);
    }
    ReadPages();
    for (Slot& slot : slots_) {
      if (slot.process != nullptr && slot.process->over()) OnExit(slot);
    }
  }

  // A program may go on to another job, and then it is that one which has to finish.
  void ReadPages() {
    for (const Slot& slot : slots_) {
      const uint64_t job = slot.page->job;
      if (job != 0 && jobs_.insert(job).second) {
        job_ = job;
        run_.finished &= jobs_.size() == 1;
      }
      if (job == job_ && slot.past_finish()) OnFinished();
    }
  }

  // Members that stop their job end by themselves. Any other replica would go on with it.
  void ReadEvents() {
    while (events_.Read()) {
    }
    heard_at_ = SteadyNow();
    if (!record_.stop().has_value() || std::exchange(run_.job_stopped, true)) return;
    run_.failure = record_.stop()->reason;
    stopping_ = true;
    for (Slot& slot : slots_) {
      slot.start_at = absl::InfiniteFuture();
      if (slot.process != nullptr && !record_.KnowsOfStop(slot.name)) slot.process->Stop();
    }
  }

  void OnSignal() {
    signalfd_siginfo received = {};
    if (read(signals_.get(), &received, sizeof(received)) <= 0) return;
    const int signal = static_cast<int>(received.ssi_signo);
    if (signal == SIGINT && ctrl_c_.OnSigint()) {
      LogWarning("killing the replicas");
      for (const Slot& slot : slots_) {
        if (slot.process != nullptr) slot.process->SignalAll(SIGKILL);
      }
    }
    if (run_.signal != 0) return;
    run_.signal = signal;
    LogInfo(
        "stopping the replicas, for SIG", sigabbrev_np(signal),
        signal == SIGINT ? "; press Ctrl-C again to kill them and lose their latest steps" : "");
    StopAll();
  }

  void StopAll() {
    stopping_ = true;
    for (Slot& slot : slots_) {
      slot.start_at = absl::InfiniteFuture();
      if (slot.process != nullptr) slot.process->Stop();
    }
  }

  void GiveUpJob(const std::string& why) {
    LogWarning("stopping the job: ", why);
    if (run_.failure.empty()) run_.failure = why;
    StopAll();
  }

  void OnTick() {
    const absl::Time now = SteadyNow();
    tick_at_ = now + kTick;
    if (!run_.finished && !stopping_ && now >= heard_at_ + kAskAfter) AskLighthouse();
    // The others wait for the state of replica 0, unless they have a checkpoint or do not need it.
    if (now >= must_begin_by_ && !record_.began() && !stopping_) {
      GiveUpJob("it was to start from the state of " + slots_[0].name.text);
    }
    ReadPages();
    Child::ReapStrays();
    if (!run_.finished) return PrepareForRestarts();
    for (const Slot& slot : slots_) {
      if (slot.process == nullptr) continue;
      slot.process->SignalAll(SIGCONT);
      // One that is past the finish may be writing the result. Of one in a container nothing is
      // known.
      if (slot.past_finish() || !seen_manager() || now < finished_at_ + kTimeToHearOfFinish)
        continue;
      LogWarning("killing ", slot.name.text, ", as the job has finished without it");
      slot.process->SignalAll(SIGKILL);
    }
  }

  void PrepareForRestarts() {
    if (!options_.warm_restarts || stopping_) return;
    for (const Slot& slot : slots_) {
      if (slot.process != nullptr) fork_server_->StartIfUsefulFor(slot.process->pid());
    }
  }

  // Returns whether it has answered.
  bool AskLighthouse() {
    const absl::StatusOr<bool> finished = options_.ask_lighthouse();
    heard_at_ = SteadyNow();
    if (finished.value_or(false) && jobs_.size() <= 1) OnFinished();
    return finished.ok();
  }

  void OnFinished() {
    if (!std::exchange(run_.finished, true)) finished_at_ = SteadyNow();
  }

  void OnExit(Slot& slot) {
    const std::unique_ptr<ReplicaProcess> process = std::move(slot.process);
    const std::optional<absl::Time> killed_at = std::exchange(slot.killed_at, std::nullopt);
    const ExitStatus status = process->ending();
    ReadEvents();
    if (slot.start_cold && !killed_at.has_value()) {
      record_.OnCleanExit(slot.name);
      --slot.starts;
      if (!stopping_) slot.start_at = SteadyNow();
      return;
    }
    // In case that is the fork's fault.
    slot.start_cold |= process->warm() && status.signal != SIGKILL && seen_manager() &&
                       slot.page->stage == Stage::kNoManager;
    const std::string& detail =
        process->exception().empty() ? process->last_words() : process->exception();
    const std::string death = absl::StrCat(process->DescribeExit(), detail.empty() ? "" : ": ",
                                           Printable(detail, kMaxReasonBytes));
    if (IsFailure(status) && slot.page->stage == Stage::kFinished) {
      LogWarning(process->DescribeExit(), " after the job had finished");
      if (run_.failure_after_finish.empty()) run_.failure_after_finish = death;
    }
    run_.drained |= IsDrained(status);
    // One that SIGTERM itself has ended had not begun to train.
    if (stopping_ && IsFailure(status) && status.signal != SIGTERM) run_.drain_failure = death;
    if (IsDrained(status)) LogInfo(slot.name.text, " has been drained");
    if (stopping_ || run_.finished || !IsFailure(status)) return OnCleanExit(slot, status);

    record_.OnDeath(slot.name, killed_at.value_or(absl::Now()), killed_at.has_value());
    if (killed_at.has_value()) {
      slot.start_at = SteadyNow();
    } else if (slot.page->trial.exchange(false) && slot.page->open) {
      LogWarning(process->DescribeExit(), " in a trial of some samples; restarting it");
      for (Slot& any : slots_) any.deaths_by_bug = 0;
      slot.start_at = SteadyNow();
    } else if (status.signal != SIGKILL && !AskLighthouse()) {
      LogWarning(process->DescribeExit(), " while the lighthouse is away; restarting it in 1s");
      slot.start_at = SteadyNow() + kTick;
    } else {
      PlanRestart(slot, death, Diagnose(slot, *process), process->begun_at());
    }
  }

  Death Diagnose(Slot& slot, const ReplicaProcess& process) const {
    const std::string& exception = process.exception();
    const bool is_bug = !exception.empty() && !MayPass(exception);
    // A single shard's exceptions from among the samples do not end it.
    const bool typo = IsTypo(exception) && options_.each.shards.value_or(1) == 1;
    const auto bug = std::pair(is_bug ? exception : "", slot.page->held.load());
    slot.deaths_by_bug = std::exchange(slot.bug, bug) == bug ? slot.deaths_by_bug + 1 : 1;
    const ExitStatus& status = process.ending();
    return {.cause = status.signal == SIGKILL ? "" : status.ToString() + exception,
            .is_bug = is_bug,
            .among_samples = slot.page->open && slot.page->searchable && !typo,
            .commits = slot.page->commits - slot.commits_before,
            .step = slot.page->held};
  }

  void OnCleanExit(const Slot& slot, const ExitStatus& status) {
    record_.OnCleanExit(slot.name);
    if (stopping_ || run_.finished) return;
    if (status.ok() && slot.page->stage != Stage::kNoManager) {
      run_.early_exit =
          absl::StrCat(slot.name.text, " exited at step ", slot.page->held.load(),
                       " without finishing the job; call finish at the end of the loop");
    }
    const int64_t left = std::ranges::count_if(slots_, &Slot::active);
    if (left > 0 && left < options_.min_replicas) {
      LogWarning(slot.name.text,
                 " is done, which leaves fewer than --min_replicas; the rest cannot train unless "
                 "another replica joins");
    }
  }

  void PlanRestart(Slot& slot, const std::string& obituary, Death death, absl::Time begun_at) {
    death.job_step = furthest();
    const RestartPolicy::Decision decision = slot.policy.OnDeath(death);
    if (slot.policy.fruitless_starts() <= 1) slot.failing_since = begun_at;
    if (death.is_bug && EndsEveryReplica(slot)) {
      return GiveUpJob("every replica has failed with " + slot.bug.first);
    }
    if (!decision.hopeless || OthersGoOnWithout(slot)) {
      LogWarning(obituary, "; restarting it",
                 decision.delay > absl::ZeroDuration()
                     ? " in " + absl::FormatDuration(decision.delay)
                     : "");
      slot.start_at = SteadyNow() + decision.delay;
      return;
    }
    LogWarning(obituary, "; giving up on it, as it keeps failing without getting any further");
    if (run_.failure.empty()) run_.failure = obituary;
    if (&slot == slots_.data()) {
      const auto fails = [](const Slot& any) { return any.policy.fruitless_starts() > 1; };
      must_begin_by_ = SteadyNow();
      if (!std::ranges::all_of(slots_, fails)) must_begin_by_ += options_.join_timeout;
    }
    const int64_t left = std::ssize(slots_) - ++given_up_;
    if (left > 0 && left < options_.min_replicas) GiveUpJob("fewer than --min_replicas are left");
    // Those that have been told to wait long were so on the word of replicas that may be gone.
    for (Slot& other : slots_) {
      if (other.process == nullptr && other.active()) other.start_at = SteadyNow();
    }
  }

  // Whether all have died of this one's bug at one step: twice, or of a typo before any has
  // trained.
  bool EndsEveryReplica(const Slot& slot) const {
    const auto has_trained = [](const Slot& other) { return other.page->commits > 0; };
    const int enough = IsTypo(slot.bug.first) && std::ranges::none_of(slots_, has_trained) ? 1 : 2;
    return slots_.size() > 1 && std::ranges::all_of(slots_, [&](const Slot& other) {
             return other.bug == slot.bug && other.deaths_by_bug >= enough;
           });
  }

  // Whether the fault lies with this replica, or its machine, and not with the program.
  bool OthersGoOnWithout(const Slot& slot) const {
    return std::ranges::any_of(slots_, [&](const Slot& other) {
      return other.process != nullptr && other.page->commits > other.commits_before &&
             other.page->held > slot.policy.failing_since() &&
             other.process->begun_at() <= slot.failing_since + kTick;
    });
  }

  void InjectFault() {
    const auto is_ending = [](const Slot& slot) {
      return slot.process != nullptr && slot.page->stage == Stage::kFinishing;
    };
    if (SteadyNow() < kill_at_ || stopping_ || run_.finished || kills_ == options_.max_kills ||
        std::ranges::any_of(slots_, is_ending)) {
      return;
    }
    std::vector<Slot*> victims;
    for (Slot& slot : slots_) {
      if (slot.process == nullptr) continue;
      // One at a time: the record counts a replica as a holder until it has been seen to die.
      if (slot.killed_at.has_value()) return;
      if (record_.CanSpare(slot.name)) victims.push_back(&slot);
    }
    if (victims.empty()) return;
    Slot& victim = *victims[RandomNonce() % victims.size()];
    victim.killed_at = absl::Now();
    victim.process->KillShard(RandomNonce());
    LogInfo("killing ", victim.name.text);
    record_.OnKill(victim.name, *victim.killed_at);
    ++kills_;
    kill_at_ = SteadyNow() + options_.kill_every;
  }

  bool seen_manager() const { return !jobs_.empty(); }

  int64_t furthest() const {
    int64_t step = 0;
    for (const Slot& slot : slots_) step = std::max<int64_t>(step, slot.page->held);
    return step;
  }

  Outcome Conclude() {
    const auto by_save = [](const Slot& slot) { return slot.page->saved_step.load(); };
    const StatusPage& saver = std::ranges::max_element(slots_, {}, by_save)->page;
    run_.steps = furthest();
    run_.saved_step = saver->saved_step;
    run_.saved_in = saver.saved_in();
    run_.figures = record_.Figures();
    run_.had_manager = seen_manager();
    // The shards of a single replica may be an ordinary distributed program, as under torchrun.
    run_.finished |= slots_.size() == 1 && options_.each.shards > 1 && !seen_manager() &&
                     !stopping_ && run_.failure.empty() && !run_.drained;
    return run_;
  }

  const SupervisorOptions& options_;
  Console& console_;
  const Fd signals_;
  const Pipe event_pipe_;
  RunRecord record_;
  LineReader events_;
  ShownTracebacks shown_;
  std::unique_ptr<ForkServer> fork_server_;
  std::vector<Slot> slots_;

  absl::Time tick_at_ = SteadyNow() + kTick;
  absl::Time heard_at_ = SteadyNow();
  absl::Time must_begin_by_ = absl::InfiniteFuture();
  absl::Time kill_at_;
  int kills_ = 0;
  int given_up_ = 0;

  CtrlC ctrl_c_;
  bool stopping_ = false;
  std::set<uint64_t> jobs_;  // As the pages have them.
  uint64_t job_ = 0;         // The latest of those.
  absl::Time finished_at_;
  Outcome run_;
};

}  // namespace

absl::StatusOr<Outcome> Supervise(const SupervisorOptions& options, Console& console) {
  const sigset_t stop_signals = StopSignals();
  Fd signals(signalfd(-1, &stop_signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals.valid()) return ErrnoError("signalfd", errno);
  ASSIGN_OR_RETURN(Pipe events, Pipe::Open());
  fcntl(events.reader.get(), F_SETPIPE_SZ, EventLog::kLauncherPipeBytes);
  return Supervisor(options, console, std::move(signals), std::move(events)).Run();
}

}  // namespace stayline::cli
