#include "lighthouse/quorum/fault_search.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"

#include "protocol/work_assignment.h"

namespace stayline::lighthouse {
namespace {

using protocol::Member;
using protocol::Quorum;
using Outcome = protocol::Attempt::Outcome;

// A search starts at the second error in a step, or at the third death: most deaths have nothing to
// do with the step.
constexpr int kSuspicionOfAnError = 3;
constexpr int kSuspicionOfADeath = 2;
constexpr int kSuspicionToSearch = 6;
constexpr int kMostDeadlyStepsKept = 3;

constexpr int kControls = 3;
// How often a sample has to fail by itself. A death costs a restart.
constexpr int kErrorsToConvict = 3;
constexpr int kDeathsToConvict = 2;
constexpr int kMostVoidTrials = 3;
constexpr int64_t kWholeShare = int64_t{1} << 48;

// The share that `name` had in `step`, if any.
std::optional<SampleRange> ShareOf(const Quorum& quorum, const ReplicaName& name, Step step) {
  const bool to_all = step > quorum.version.step;
  if (!to_all && quorum.intent.assigned_by.has_value()) return std::nullopt;
  SampleRange range = {.share = -1, .end = kWholeShare};
  for (const Member& member : quorum.members) {
    if (!to_all && !member.contributes) continue;
    if (member.name == name) range.share = range.shares;
    ++range.shares;
  }
  return range.share < 0 ? std::nullopt : std::optional(range);
}

}  // namespace

void FaultSearch::OnQuorum(std::shared_ptr<const Quorum> quorum) {
  latest_ = std::move(quorum);
  attempts_.clear();
  deaths_.clear();
}

void FaultSearch::OnAttempt(const ReplicaName& member, const protocol::Attempt& attempt) {
  stopped_ |= attempt.outcome == Outcome::kStopped;
  if (latest_ != nullptr && attempt.quorum == latest_->id) attempts_[member] = attempt;
}

void FaultSearch::OnDeath(const ReplicaName& member) { deaths_.try_emplace(member); }

void FaultSearch::OnLastStep(const ReplicaName& member, const protocol::LastStep& last) {
  if (deaths_.contains(member)) deaths_[member] = last;
  // Should the job have to go back, it is to save before it takes that step again.
  save_step_ = std::max(save_step_.value_or(Step()), last.begun);
}

void FaultSearch::OnProgress(Step step) {
  if (step > search_.step) search_ = {.step = step};
}

bool FaultSearch::MayKeep(Step step) const {
  const bool suspect = search_.suspicion + kSuspicionOfADeath >= kSuspicionToSearch &&
                       (search_.retried || !makes_up_);
  const bool searches = suspect || search_.phase != Phase::kIdle;
  return !(step == search_.step && searches) && !PassesDeathsOn(step);
}

bool FaultSearch::PassesDeathsOn(Step step) const {
  return deadly_steps_ >= kMostDeadlyStepsKept && step <= last_death_ + 1;
}

// Errors come first: a member may have died of another's.
std::vector<FaultSearch::Failure> FaultSearch::FailuresBefore(const Quorum& next) const {
  std::vector<Failure> failures;
  for (const auto& [member, attempt] : attempts_) {
    if (attempt.outcome != Outcome::kAtFault) continue;
    failures.push_back({member, attempt.step, attempt.reason, false, attempt.may_pass});
  }
  for (const auto& [member, last] : deaths_) {
    if (attempts_.contains(member) || (last.has_value() && !last->open)) continue;
    const Step step = last.has_value() ? last->begun : std::max(next.version.step, next.lost_step);
    failures.push_back({member, step, "the process died", true});
  }
  return failures;
}

std::optional<FaultSearch::Finding> FaultSearch::Conclude(const Quorum& next,
                                                          const Program& program) {
  // Whoever starts the job again may have fixed what stopped it.
  if (stopped_ && next.version.committed_by.counter == 0) *this = {};
  if (next.lost_step > next.version.step && !save_step_.has_value()) {
    save_step_ = Step(next.lost_step - 1);
  }
  makes_up_ = program.makes_up;
  if (latest_ == nullptr) return std::nullopt;
  const std::vector<Failure> failures = FailuresBefore(next);
  const Step step = failures.empty() ? std::max(next.version.step, search_.step) : failures[0].step;
  if (step > search_.step) search_ = {.step = step};
  // The job has gone back, and with other members the same sample may fall into an earlier step.
  if (step < search_.step) {
    search_ = {.step = step, .suspicion = search_.suspicion, .retried = search_.retried};
  }
  std::optional<Finding> finding = latest_->trial.has_value() && search_.phase != Phase::kIdle
                                       ? OnTrial(failures)
                                       : OnTry(failures, program);
  OnQuorum(nullptr);
  search_.retried |= search_.suspicion > 0 && !next.intent.assigned_by.has_value();
  if (next.version.step > search_.step) search_ = {.step = next.version.step};
  return finding;
}

std::optional<FaultSearch::Finding> FaultSearch::OnTry(const std::vector<Failure>& failures,
                                                       const Program& program) {
  const auto spoilt = [](const auto& entry) { return entry.second.outcome == Outcome::kSpoilt; };
  if (failures.empty()) {
    if (std::ranges::any_of(attempts_, spoilt)) search_.suspicion += kSuspicionOfAnError;
    return std::nullopt;
  }
  const Failure& failure = failures[0];
  search_.suspicion += failure.died ? kSuspicionOfADeath : kSuspicionOfAnError;
  // A step that commits with the dead member's samples has shown that they are harmless.
  if (failure.died && !program.makes_up) {
    if (PassesDeathsOn(failure.step)) search_.suspicion = kSuspicionToSearch;
    const int64_t gap = failure.step - std::exchange(last_death_, failure.step);
    // The job may have gone back to where the deaths began.
    deadly_steps_ = gap <= 1 && -gap <= deadly_steps_ ? deadly_steps_ + 1 : 1;
  }
  if (search_.phase != Phase::kIdle) return std::nullopt;
  const bool again = search_.suspect.has_value() && search_.suspect->member == failure.member;
  search_.failures_of_suspect = again ? search_.failures_of_suspect + 1 : 1;
  search_.suspect = failure;
  if (!program.assigns_samples) {
    // Nothing can be tried elsewhere. But a gradient that is not finite would stop the job, while a
    // replica that keeps vetoing stops only itself.
    const bool alone = failures.size() == 1 && std::ranges::any_of(attempts_, spoilt);
    return alone && search_.failures_of_suspect > 1 ? std::optional(Bench()) : std::nullopt;
  }
  const std::optional<SampleRange> share = ShareOf(*latest_, failure.member, failure.step);
  if (search_.suspicion < kSuspicionToSearch || !share.has_value()) return std::nullopt;
  search_.range = *share;
  search_.tester = failure.member;
  search_.tester_failed = true;
  Enter(Phase::kElsewhere);
  return Finding{absl::StrCat("step ", failure.step.value(), " keeps failing, so the samples of ",
                              failure.member.text, " are tried by themselves")};
}

std::optional<FaultSearch::Finding> FaultSearch::OnTrial(const std::vector<Failure>& failures) {
  const auto own = std::ranges::find(failures, search_.tester, &Failure::member);
  const auto report = attempts_.find(search_.tester);
  const bool passed = report != attempts_.end() && report->second.outcome == Outcome::kPassed;
  // A death says nothing of samples that fail in another way.
  if (passed || (own != failures.end() && (!own->died || search_.suspect->died))) {
    search_.void_trials = 0;
    search_.tester_failed = !passed;
    return passed ? OnPass(report->second.share_size) : OnFailure(*own);
  }
  // The suspect has failed with no samples at all.
  const auto suspect = std::ranges::find(failures, search_.suspect->member, &Failure::member);
  if (suspect != failures.end() && !suspect->died) return Bench();
  if (++search_.void_trials < kMostVoidTrials) return std::nullopt;
  return Clear("the trials keep failing for other reasons");
}

std::optional<FaultSearch::Finding> FaultSearch::OnPass(int64_t share_size) {
  const Failure& suspect = *search_.suspect;
  const SampleRange range = search_.range;
  switch (search_.phase) {
    case Phase::kElsewhere:
    case Phase::kTogether:
      // One that keeps dying is its launcher's business.
      if (suspect.died || search_.tester == suspect.member) break;
      search_.range = {range.shares, range.share, 0, kWholeShare};
      Enter(Phase::kSuspect);
      return std::nullopt;
    case Phase::kControl:
      Narrow(0, share_size);
      return std::nullopt;
    case Phase::kHalves:
      Narrow(NextTrial().end, range.end);
      return std::nullopt;
    case Phase::kAlone:
      Enter(Phase::kTogether);
      return std::nullopt;
    case Phase::kSuspect:
    case Phase::kIdle:
      break;
  }
  return Clear("the samples have passed");
}

std::optional<FaultSearch::Finding> FaultSearch::OnFailure(const Failure& failure) {
  ++search_.failures;
  switch (search_.phase) {
    case Phase::kElsewhere:
      Enter(Phase::kControl);
      break;
    case Phase::kSuspect:
      return Bench();
    case Phase::kControl:
      if (search_.failures < kControls) break;
      return GiveUp(failure, "it fails on every sample that was tried");
    case Phase::kHalves:
      Narrow(search_.range.begin, NextTrial().end);
      search_.failures = 1;  // This counts, if it was down to one sample.
      break;
    case Phase::kAlone:
      if (search_.failures < (failure.died ? kDeathsToConvict : kErrorsToConvict)) break;
      search_.bad_samples.push_back({search_.range, failure.reason});
      return Clear("one sample fails by itself");
    case Phase::kTogether:
      // Some other fault may have led the first search astray.
      if (failure.died || !std::exchange(search_.searched_in_vain, true)) {
        return Clear("no sample fails by itself");
      }
      return GiveUp(failure, "a batch fails, though no sample in it was found to fail by itself");
    case Phase::kIdle:
      break;
  }
  return std::nullopt;
}

void FaultSearch::Enter(Phase phase) {
  search_.phase = phase;
  search_.failures = 0;
}

void FaultSearch::Narrow(int64_t begin, int64_t end) {
  search_.range.begin = begin;
  search_.range.end = end;
  if (begin == end) return Enter(Phase::kTogether);
  Enter(end - begin == 1 ? Phase::kAlone : Phase::kHalves);
}

FaultSearch::Finding FaultSearch::Bench() {
  const Failure suspect = *search_.suspect;
  Clear("");
  return {absl::StrCat(suspect.member.text, " is benched, as step ", suspect.step.value(),
                       " fails on it alone: ", suspect.reason),
          suspect.member};
}

FaultSearch::Finding FaultSearch::Clear(const std::string& text) {
  // Where one sample is bad, the next failure needs no confirming.
  const int suspicion = search_.bad_samples.empty() ? 0 : kSuspicionToSearch - kSuspicionOfADeath;
  search_ = {.step = search_.step,
             .suspicion = suspicion,
             .searched_in_vain = search_.searched_in_vain,
             .bad_samples = std::move(search_.bad_samples)};
  deadly_steps_ = 0;
  return {absl::StrCat("the trials of step ", search_.step.value(), " are over: ", text)};
}

// A fault that may pass is left to the members, which bear only so many.
FaultSearch::Finding FaultSearch::GiveUp(const Failure& failure, const std::string& how) {
  Finding finding = Clear(how);
  if (!failure.may_pass) search_.stop = absl::StrCat(how, ": ", failure.reason);
  return finding;
}

SampleRange FaultSearch::NextTrial() const {
  SampleRange trial = search_.range;
  switch (search_.phase) {
    case Phase::kControl:
      trial.control = search_.failures + 1;
      return trial;
    case Phase::kHalves:
      trial.end = trial.begin + ((trial.end - trial.begin) / 2);
      return trial;
    case Phase::kAlone:
      return trial;
    default:
      return {trial.shares, trial.share, 0, kWholeShare};
  }
}

// One that has passed goes on. After a failure it is the next one's turn, so that no result rests
// on a single replica.
ReplicaName FaultSearch::NextTester(const std::vector<Member>& members) const {
  const auto fitness = [this](const Member& member) {
    const bool is_last = member.name == search_.tester;
    return std::tuple(is_last != search_.tester_failed, member.name != search_.suspect->member,
                      member.name > search_.tester, member.holds);
  };
  return std::ranges::max(members, {}, fitness).name;
}

void FaultSearch::Plan(Quorum& next) {
  if (save_step_ < next.version.step) save_step_.reset();
  const bool deadly = search_.suspect.has_value() && search_.suspect->died;
  const bool searching = search_.phase != Phase::kIdle;
  if (next.version.step < search_.step && (searching || !search_.bad_samples.empty())) {
    next.save_step = search_.step;
    next.ends_at_save_step = true;
    return;
  }
  // The members that are left after a single death hold the state well enough.
  if (save_step_ > next.version.step) next.save_step = save_step_;
  if (next.version.step != search_.step) return;
  // The members of a step that is kept save only once one of them is left.
  const bool kept = next.intent.assigned_by.has_value();
  if (deadly && !kept && search_.suspicion > kSuspicionOfADeath) next.save_step = search_.step;
  next.bad_samples = search_.bad_samples;
  next.stop = search_.stop;
  if (!searching || next.intent.kind == protocol::StepKind::kFinish) return;
  // A quorum that is formed for a validation would otherwise go on to train.
  next.one_step = true;
  if (next.intent.read_only() || next.intent.assigned_by.has_value()) return;
  const ReplicaName tester =
      search_.phase == Phase::kSuspect ? search_.suspect->member : NextTester(next.members);
  if (!protocol::RankIn(next, tester).has_value()) {
    Clear("");
    return;
  }
  search_.tester = tester;
  search_.tester_failed = false;
  next.trial = NextTrial();
  for (Member& member : next.members) member.contributes = member.name == tester;
}

}  // namespace stayline::lighthouse
