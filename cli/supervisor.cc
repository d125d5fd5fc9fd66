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
#include "cli/fault_injector.h"
#include "cli/lighthouse_watch.h"
#include "cli/live_view.h"
#include "cli/narrator.h"
#include "cli/pipe.h"
#include "cli/replica_starter.h"
#include "cli/resize.h"
#include "cli/restarts.h"
#include "cli/run_record.h"
#include "cli/wording.h"

#include "base/clock.h"
#include "base/ctrl_c.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "events/event_log.h"
#include "net/waiter.h"
#include "protocol/messages.h"

namespace stayline::cli {
namespace {

using Stage = StatusPage::Stage;

constexpr absl::Duration kTick = absl::Seconds(1);
// With no event for this long, the job may have finished on other machines.
constexpr absl::Duration kAskAfter = absl::Seconds(10);
// How long a replica gets to hear that the job has finished without it.
constexpr absl::Duration kTimeToHearOfFinish = absl::Seconds(5);
// Each pass of the loop looks at all processes. If it ran for each line and event of each of them,
// its work would grow with their square; so a pass comes at most this often, times their number.
constexpr absl::Duration kPassForEachProcess = absl::Microseconds(20);

class Supervisor {
 public:
  Supervisor(const SupervisorOptions& options, Console& console, EventFile& file, Fd signals,
             Pipe events)
      : options_(options),
        file_(file),
        signals_(std::move(signals)),
        event_pipe_(std::move(events)),
        events_(event_pipe_.reader.get(), [this](absl::string_view line) { OnEventLine(line); }),
        starter_(options, console, event_pipe_.writer.get()),
        injector_(options.kill_every, options.max_kills),
        narrator_(slots_, options.job_min_replicas, options.each.variables.at(kRunFolderVariable)),
        view_(console) {}

  absl::StatusOr<Outcome> Run() {
    RETURN_IF_ERROR(Resize(slots_, options_.replicas, options_.stem, record_));
    RETURN_IF_ERROR(starter_.Open());
    LighthouseWatch watch(options_.lighthouses, Report());
    for (Slot& slot : slots_) RETURN_IF_ERROR(Start(slot));
    while (std::ranges::any_of(slots_, &Slot::active)) {
      AwaitNews();
      if (SteadyNow() >= tick_at_) OnTick();
      if (SteadyNow() >= view_.wake_at()) Refresh(watch);
      if (goes_on()) injector_.KillIfDue(slots_, record_);
      for (Slot& slot : slots_) StartIfDue(slot);
      starter_.RedoMismatched(slots_, stopping_);
    }
    if (!run_.finished && run_.signal == 0) AskLighthouse();
    return Conclude();
  }

 private:
  absl::Status Start(Slot& slot) {
    slot.start_at = absl::InfiniteFuture();
    RETURN_IF_ERROR(starter_.Start(slot, slots_));
    file_.Add({.kind = Event::Kind::kStart,
               .time = absl::Now(),
               .replica = slot.name,
               .reason = slot.process->warm() ? "warm" : "cold"});
    return absl::OkStatus();
  }

  // A restart that fails, as when memory is short, is one more death; the others go on.
  void StartIfDue(Slot& slot) {
    if (!goes_on()) slot.start_at = absl::InfiniteFuture();
    if (slot.process != nullptr || SteadyNow() < slot.start_at) return;
    if (const absl::Status status = Start(slot); !status.ok()) {
      const std::string failure = absl::StrCat(slot.name.text, ": ", status.message());
      OnFailure(slot, nullptr, failure, failure);
    }
  }

  // Sleeps until something happens or is due, and deals with what has happened.
  void AwaitNews() {
    absl::SleepFor(next_pass_at_ - SteadyNow());
    std::vector<pollfd> fds = {{signals_.get(), POLLIN}, {events_.fd(), POLLIN}};
    starter_.fork_server().Watch(fds);
    absl::Time wake_at = std::min({tick_at_, injector_.wake_at(), view_.wake_at()});
    for (const Slot& slot : slots_) {
      wake_at =
          std::min(wake_at, slot.process != nullptr ? slot.process->Watch(fds) : slot.start_at);
    }
    net::PollUntil(fds, wake_at);
    next_pass_at_ = SteadyNow() + kPassForEachProcess * std::ssize(slots_) * shards();
    lighthouse_answered_.reset();

    if (fds[0].revents != 0) OnSignal();
    if (fds[1].revents != 0) ReadEvents();
    std::span<const pollfd> polled = std::span(fds).subspan(2);
    starter_.fork_server().OnPolled(polled);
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
        run_.finished &= is_in_the_named_job();
      }
      if (job == job_ && slot.past_finish()) OnFinished();
    }
  }

  void OnEventLine(absl::string_view line) {
    const std::optional<Event> event = Event::FromLine(line);
    if (!event.has_value()) return;
    narrator_.OnEvent(*event);
    if (event->is_log_line()) return;
    heard_at_ = SteadyNow();
    record_.OnEvent(*event);
    file_.Add(*event);
  }

  // Members that stop their job end by themselves. Any other replica would go on with it.
  void ReadEvents() {
    while (events_.Read()) {
    }
    if (!record_.stop().has_value() || std::exchange(run_.job_stopped, true)) return;
    run_.failure = record_.stop()->reason;
    stopping_ = true;
    for (Slot& slot : slots_) {
      if (slot.process != nullptr && !record_.KnowsOfStop(slot.name)) slot.process->Stop();
    }
  }

  void OnSignal() {
    signalfd_siginfo received = {};
    if (read(signals_.get(), &received, sizeof(received)) <= 0) return;
    const int signal = static_cast<int>(received.ssi_signo);
    if (signal == SIGTSTP || signal == SIGCONT) return OnCtrlZ(signal == SIGTSTP);
    if (signal == SIGINT && ctrl_c_.OnSigint()) {
      LogWarning("killing the replicas");
      for (const Slot& slot : slots_) {
        if (slot.process != nullptr) slot.process->SignalAll(SIGKILL);
      }
    }
    if (run_.signal != 0) return;
    run_.signal = signal;
    Say(Importance::kNews, "stopping the replicas, for SIG", sigabbrev_np(signal),
        signal == SIGINT ? "; press Ctrl-C again to kill them and lose their latest steps" : "");
    StopAll();
  }

  // The job trains on, but the shell needs its terminal back.
  void OnCtrlZ(bool suspended) {
    view_.Suspend(suspended);
    for (const Slot& slot : slots_) {
      if (slot.process == nullptr || !slot.process->has_input()) continue;
      slot.process->SignalAll(suspended ? SIGSTOP : SIGCONT);
    }
  }

  void StopAll() {
    stopping_ = true;
    for (const Slot& slot : slots_) {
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
    if (goes_on() && now >= heard_at_ + kAskAfter) AskLighthouse();
    // The others wait for the state of replica 0, unless they have a checkpoint or do not need it.
    if (now >= must_begin_by_ && !record_.began() && !stopping_) {
      GiveUpJob("it was to start from the state of " + slots_[0].name.text);
    }
    ReadPages();
    Child::ReapStrays();
    if (goes_on()) starter_.PrepareForRestarts(slots_);
    if (!run_.finished) return;
    for (const Slot& slot : slots_) {
      if (slot.process == nullptr) continue;
      slot.process->SignalAll(SIGCONT);
      // One that is past the finish may be writing the result. Of one in a container nothing is
      // known.
      if (slot.past_finish() || !seen_manager() || now < finished_at_ + kTimeToHearOfFinish)
        continue;
      Say(Importance::kNews, "killing ", slot.name.text, ", as the job has finished without it");
      slot.process->SignalAll(SIGKILL);
    }
  }

  // Exchanges news with the lighthouses, and brings the screen up to date.
  void Refresh(LighthouseWatch& watch) {
    const auto [reply, order] = watch.TakeNews();
    if (goes_on()) {
      if (reply.has_value()) OnStatus(*reply);
      if (order.has_value()) Obey(*order);
      narrator_.OnTick();
    }
    watch.SetReport(Report());
    LiveFacts facts = {.replicas_up = narrator_.other_replicas() - narrator_.absent(),
                       .replicas = narrator_.other_replicas(),
                       .faults = record_.faults()};
    if (!record_.began()) facts.state = "starting";
    if (narrator_.waits()) facts.state = "held up";
    if (!goes_on()) facts.state = run_.finished ? "finished" : "stopping";
    view_.Refresh(slots_, narrator_.leader(), facts);
  }

  void OnStatus(const wire::LauncherReply& reply) {
    narrator_.OnStatus(reply);
    if (slots_[0].failures.given_up && reply.other_replicas() == 0 &&
        reply.job().waiting() == protocol::kWaitingForReplicaZero) {
      must_begin_by_ = SteadyNow();
    }
  }

  wire::LauncherReport Report() const {
    wire::LauncherReport report;
    report.set_job(options_.each.variables.at(kJobVariable));
    report.set_name(options_.stem);
    report.set_incarnation(incarnation_);
    report.set_replicas(goes_on() ? wanted() : 0);
    report.set_most_replicas(options_.most_replicas);
    report.set_limit(options_.limit);
    report.set_last_order(last_order_);
    return report;
  }

  void Obey(const wire::ScaleOrder& order) {
    const int count = std::clamp(order.replicas(), 1, options_.most_replicas);
    if (std::exchange(last_order_, order.id()) == order.id() || count == wanted()) return;
    Say(Importance::kNews, "scaling from ", wanted(), " to ", Count(count, "replica"));
    const absl::Status resized = Resize(slots_, count, options_.stem, record_);
    if (!resized.ok()) LogWarning("cannot add a replica: ", resized.message());
  }

  // Returns whether it has answered. One answer serves for all deaths that a pass has seen.
  bool AskLighthouse() {
    if (lighthouse_answered_.has_value()) return *lighthouse_answered_;
    const absl::StatusOr<bool> finished = options_.ask_lighthouse();
    heard_at_ = SteadyNow();
    if (finished.value_or(false) && is_in_the_named_job()) OnFinished();
    return lighthouse_answered_.emplace(finished.ok());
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
      OnCleanExit(slot, "stopped");
      --slot.starts;
      if (!slot.scaled_away) slot.start_at = SteadyNow();
      return;
    }
    // In case that is the fork's fault.
    slot.start_cold |= process->warm() && status.signal != SIGKILL && seen_manager() &&
                       slot.page->stage == Stage::kNoManager && !slot.scaled_away;
    if (IsFailure(status) && slot.page->stage == Stage::kFinished) {
      LogWarning(process->DescribeExit(), " after the job had finished");
      if (run_.failure_after_finish.empty()) run_.failure_after_finish = process->Obituary();
    }
    if (IsDrained(status) || slot.scaled_away) {
      if (goes_on()) narrator_.OnDrained(slot);
      // Those that stay decide how the run ends.
      run_.drained |= !slot.scaled_away;
      return OnCleanExit(slot, "drained");
    }
    // One that SIGTERM itself has ended had not begun to train.
    if (stopping_ && IsFailure(status) && status.signal != SIGTERM) {
      run_.drain_failure = process->Obituary();
    }
    if (goes_on() && IsFailure(status)) return OnDeath(slot, *process, killed_at);
    if (goes_on() && slot.page->stage != Stage::kNoManager) {
      run_.early_exit =
          absl::StrCat(slot.name.text, " exited at step ", slot.page->held.load(),
                       " without finishing the job; call finish at the end of the loop");
    }
    OnCleanExit(slot, run_.finished ? "finished" : "stopped");
  }

  void OnCleanExit(const Slot& slot, const char* how) {
    record_.OnCleanExit(slot.name);
    Record(Event::Kind::kExit, slot, absl::Now(), how);
    if (goes_on() && !slot.start_cold && wanted() > 0 && wanted() < options_.min_replicas) {
      LogWarning(slot.name.text, " is done, which leaves fewer than --min_replicas; the rest ",
                 "train again after `stayline scale ", options_.min_replicas, "`");
    }
  }

  void OnDeath(Slot& slot, const ReplicaProcess& process, std::optional<absl::Time> killed_at) {
    const absl::Time time = killed_at.value_or(absl::Now());
    const std::string cause = killed_at.has_value() ? "SIGKILL from --kill_every" : process.Cause();
    record_.OnDeath(slot.name, time, killed_at.has_value());
    Record(Event::Kind::kDeath, slot, time, cause);
    std::string what = absl::StrCat(process.ended_by(), " died (", cause, ")");
    if (slot.page->commits > slot.commits_before) {
      absl::StrAppend(&what, " at step ", slot.page->held.load());
    }
    if (killed_at.has_value()) {
      narrator_.OnDeath(slot, what, true);
      slot.start_at = SteadyNow();
    } else if (slot.page->trial.exchange(false) && slot.page->open) {
      narrator_.OnDeath(slot, what + " in a trial of some samples; restarting it", false);
      for (Slot& any : slots_) any.failures.deaths_by_bug = 0;
      slot.start_at = SteadyNow();
    } else if (process.ending().signal != SIGKILL && !AskLighthouse()) {
      narrator_.OnDeath(slot, what + " while the lighthouse is away; restarting it in 1s", false);
      slot.start_at = SteadyNow() + kTick;
    } else {
      OnFailure(slot, &process, what, process.Obituary());
    }
  }

  // `what` is for the screen now, and `obituary` for the summary if the run ends of this.
  void OnFailure(Slot& slot, const ReplicaProcess* process, const std::string& what,
                 const std::string& obituary) {
    const auto [delay, stop_job] = PlanRestart(slots_, slot, process, shards());
    if (!stop_job.empty()) return GiveUpJob(stop_job);
    if (delay.has_value()) {
      const std::string when =
          *delay > absl::ZeroDuration() ? " in " + absl::FormatDuration(*delay) : "";
      narrator_.OnDeath(slot, absl::StrCat(what, "; restarting it", when), false);
      slot.start_at = SteadyNow() + *delay;
      return;
    }
    LogWarning(what, "; giving up on it, as it keeps failing without getting any further");
    if (run_.failure.empty()) run_.failure = obituary;
    if (slot.index == 0) {
      const auto fails = [](const Slot& any) { return any.failures.policy.fruitless_starts() > 1; };
      must_begin_by_ = SteadyNow();
      if (!std::ranges::all_of(slots_, fails)) must_begin_by_ += options_.join_timeout;
    }
    const auto is_left = [](const Slot& any) { return !any.failures.given_up && !any.scaled_away; };
    const int64_t left = std::ranges::count_if(slots_, is_left);
    if (left > 0 && left < options_.min_replicas) GiveUpJob("fewer than --min_replicas are left");
    // Those that have been told to wait long were so on the word of replicas that may be gone.
    for (Slot& other : slots_) {
      if (other.due()) other.start_at = SteadyNow();
    }
  }

  void Record(Event::Kind kind, const Slot& slot, absl::Time time, const std::string& reason) {
    const auto runs = [](const Slot& any) {
      return any.process != nullptr && !any.process->over();
    };
    file_.Add({.kind = kind,
               .time = time,
               .replica = slot.name,
               .step = Step(slot.page->held),
               .participants = static_cast<int>(std::ranges::count_if(slots_, runs)),
               .reason = reason});
  }

  bool goes_on() const { return !stopping_ && !run_.finished; }
  bool seen_manager() const { return !jobs_.empty(); }
  // The lighthouse is asked about that one. A short job may come and go between two looks at a
  // page.
  bool is_in_the_named_job() const {
    const uint64_t named = StatusPage::IdOfJob(options_.each.variables.at(kJobVariable));
    return std::ranges::all_of(jobs_, [named](uint64_t job) { return job == named; });
  }
  int shards() const { return options_.each.shards.value_or(1); }
  int wanted() const { return static_cast<int>(std::ranges::count_if(slots_, &Slot::wanted)); }

  Outcome Conclude() {
    const StatusPage& saver = LastSaver(slots_);
    run_.steps = Furthest(slots_);
    run_.saved_step = saver->saved_step;
    run_.saved_in = saver.saved_in();
    run_.figures = record_.Figures();
    run_.had_manager = seen_manager();
    // The shards of a single replica may be an ordinary distributed program, as under torchrun.
    run_.finished |= slots_.size() == 1 && shards() > 1 && !seen_manager() && !stopping_ &&
                     run_.failure.empty() && !run_.drained;
    return run_;
  }

  const SupervisorOptions& options_;
  EventFile& file_;
  const Fd signals_;
  const Pipe event_pipe_;
  LineReader events_;
  ReplicaStarter starter_;
  Slots slots_;
  RunRecord record_;
  FaultInjector injector_;
  Narrator narrator_;
  LiveView view_;

  absl::Time tick_at_ = SteadyNow() + kTick;
  absl::Time next_pass_at_ = absl::InfinitePast();
  std::optional<bool> lighthouse_answered_;  // In this pass.
  absl::Time heard_at_ = SteadyNow();
  absl::Time must_begin_by_ = absl::InfiniteFuture();
  const uint64_t incarnation_ = RandomNonce();
  uint64_t last_order_ = 0;

  CtrlC ctrl_c_;
  bool stopping_ = false;
  std::set<uint64_t> jobs_;  // As the pages have them.
  uint64_t job_ = 0;         // The latest of those.
  absl::Time finished_at_;
  Outcome run_;
};

}  // namespace

absl::StatusOr<Outcome> Supervise(const SupervisorOptions& options, Console& console,
                                  EventFile& events) {
  const sigset_t passed_on = PassedOnSignals();
  Fd signals(signalfd(-1, &passed_on, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals.valid()) return ErrnoError("signalfd", errno);
  ASSIGN_OR_RETURN(Pipe pipe, Pipe::Open());
  fcntl(pipe.reader.get(), F_SETPIPE_SZ, EventLog::kLauncherPipeBytes);
  return Supervisor(options, console, events, std::move(signals), std::move(pipe)).Run();
}

}  // namespace stayline::cli
