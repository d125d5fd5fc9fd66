#include "cli/restarts.h"

#include <csignal>
#include <ranges>

#include "absl/strings/match.h"
#include "cli/tracebacks.h"

#include "base/clock.h"

namespace stayline::cli {
namespace {

Death Diagnose(Slot& slot, const ReplicaProcess& process, int shards) {
  const std::string& exception = process.exception();
  const bool is_bug = !exception.empty() && !MayPass(exception);
  // A single shard's exceptions from among the samples do not end it.
  const bool typo = IsTypo(exception) && shards == 1;
  const auto bug = std::pair(is_bug ? exception : "", slot.page->held.load());
  Slot::Failures& failures = slot.failures;
  failures.deaths_by_bug = std::exchange(failures.bug, bug) == bug ? failures.deaths_by_bug + 1 : 1;
  const ExitStatus& status = process.ending();
  return {.cause = status.signal == SIGKILL ? "" : status.ToString() + exception,
          .is_bug = is_bug,
          .among_samples = slot.page->open && slot.page->searchable && !typo,
          .commits = slot.page->commits - slot.commits_before,
          .step = slot.page->held};
}

// Whether all have died of this one's bug at one step: twice, or of a typo before any has trained.
bool EndsEveryReplica(const Slots& slots, const Slot::Failures& own) {
  const auto has_trained = [](const Slot& other) { return other.page->commits > 0; };
  const int enough = IsTypo(own.bug.first) && std::ranges::none_of(slots, has_trained) ? 1 : 2;
  auto all = slots | std::views::filter([](const Slot& other) { return !other.scaled_away; });
  return std::ranges::distance(all) > 1 && std::ranges::all_of(all, [&](const Slot& other) {
           return other.failures.bug == own.bug && other.failures.deaths_by_bug >= enough;
         });
}

// Whether the fault lies with this replica, or its machine, and not with the program.
bool OthersGoOnWithout(const Slots& slots, const Slot::Failures& own) {
  return std::ranges::any_of(slots, [&](const Slot& other) {
    return other.has_trained() && other.page->held > own.policy.failing_since() &&
           other.process->begun_at() <= own.since + absl::Seconds(1);
  });
}

}  // namespace

RestartPlan PlanRestart(const Slots& slots, Slot& slot, const ReplicaProcess* process, int shards) {
  if (process != nullptr && IsDebuggerQuit(process->exception())) {
    return {.stop_job = process->has_input()
                            ? "the debugger was quit"
                            : "the program has reached a breakpoint, and has no terminal; to "
                              "debug it, run it on one with --replicas 1"};
  }
  Death death = process != nullptr ? Diagnose(slot, *process, shards) : Death();
  death.job_step = Furthest(slots);
  Slot::Failures& failures = slot.failures;
  const RestartPolicy::Decision decision = failures.policy.OnDeath(death);
  if (failures.policy.fruitless_starts() <= 1) {
    failures.since = process != nullptr ? process->begun_at() : SteadyNow();
  }
  if (death.is_bug && EndsEveryReplica(slots, failures)) {
    return {.stop_job = "every replica has failed with " + failures.bug.first};
  }
  if (!decision.hopeless || OthersGoOnWithout(slots, failures)) return {.delay = decision.delay};
  failures.given_up = true;
  return {};
}

}  // namespace stayline::cli
