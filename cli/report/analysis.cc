#include "cli/report/analysis.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace stayline::cli::report {
namespace {

using Kind = Fault::Kind;

// With fewer steps, a quorum's own mean says less than the whole run's.
constexpr int64_t kStepsForAMean = 5;
constexpr Seconds kClockTolerance = 1;
// Beyond this many quorums, the progress curve has only the sample of commits.
constexpr size_t kMostQuorumsDrawn = 2000;

// A quorum that committed steps.
struct Stretch {
  QuorumId id;
  Seconds formed;
  Progress first;
  Progress last;
};

// Gap i lies before stretch i. The last one follows the last stretch.
struct Gap {
  Interval span;
  std::vector<Fault> faults;
  std::vector<Fault> dropouts;
  std::optional<Fault> failed_step;
  std::optional<Fault> rollback;
  int64_t retried_steps = 0;
  bool resumed = false;
  std::optional<size_t> heals_incident;  // Whose replica comes back in this gap.
};

// Steps that still count, and the time that they took.
struct Work {
  int64_t from;
  int64_t to;
  Seconds seconds;
};

// The times at which no launcher, and no replica without one, was running.
std::vector<Interval> StopsBetween(std::vector<Interval> running) {
  std::ranges::sort(running, {}, &Interval::begin);
  std::vector<Interval> stops;
  Seconds until = running.front().end;
  for (const Interval& run : running) {
    if (run.begin > until) stops.push_back({until, run.begin});
    until = std::max(until, run.end);
  }
  return stops;
}

class Analyser {
 public:
  explicit Analyser(const History& history)
      : history_(history), stops_(StopsBetween(history.running)) {}

  Analysis Run() && {
    result_.wall = {std::ranges::min(history_.running, {}, &Interval::begin).begin,
                    std::ranges::max(history_.running, {}, &Interval::end).end};
    DivideIntoStretches();
    PlaceQuorumFaults();
    PlaceReplicaFaults();
    for (size_t i = 0; i < gaps_.size(); ++i) Account(i);
    for (const Work& work : kept_) {
      result_.steps += work.to - work.from;
      result_.spent.training += work.seconds;
    }
    std::ranges::stable_sort(result_.incidents, {},
                             [](const Incident& incident) { return incident.faults[0].time; });
    TraceProgress();
    return std::move(result_);
  }

 private:
  // Times are moved forward where they overlap, so that stretches and gaps tile the wall time.
  void DivideIntoStretches() {
    for (const auto& [id, quorum] : history_.quorums) {
      if (!quorum.first_commit.has_value()) continue;
      stretches_.push_back({id, quorum.formed, *quorum.first_commit, *quorum.last_commit});
    }
    std::ranges::stable_sort(stretches_, {}, [](const Stretch& s) { return s.first.time; });
    Seconds now = result_.wall.begin;
    Seconds seconds = 0;
    int64_t steps = 0;
    for (Stretch& stretch : stretches_) {
      result_.overlaps |= stretch.first.time < now - kClockTolerance;
      stretch.first.time = std::max(stretch.first.time, now);
      stretch.last.time = std::max(stretch.last.time, stretch.first.time);
      index_[stretch.id] = gaps_.size();
      gaps_.push_back({.span = {now, stretch.first.time}});
      now = stretch.last.time;
      seconds += stretch.last.time - stretch.first.time;
      steps += stretch.last.steps - stretch.first.steps;
    }
    gaps_.push_back({.span = {now, result_.wall.end}});
    if (steps > 0) result_.step_time = seconds / static_cast<double>(steps);
  }

  // The first gap that ends at `time` or later.
  size_t GapAt(Seconds time) const {
    const auto end = [](const Gap& gap) { return gap.span.end; };
    const size_t i = std::ranges::lower_bound(gaps_, time, {}, end) - gaps_.begin();
    return std::min(i, gaps_.size() - 1);
  }

  // A quorum that committed nothing lies within one gap.
  size_t GapBefore(QuorumId quorum) const {
    const auto found = index_.find(quorum);
    return found != index_.end() ? found->second : GapAt(history_.quorums.at(quorum).formed);
  }
  size_t GapAfter(QuorumId quorum) const {
    return GapBefore(quorum) + (index_.contains(quorum) ? 1 : 0);
  }

  void PlaceQuorumFaults() {
    for (const auto& [id, quorum] : history_.quorums) {
      Gap& before = gaps_[GapBefore(id)];
      Gap& after = gaps_[GapAfter(id)];
      before.resumed |= quorum.resumed;
      for (const auto& [kind, fault] : quorum.faults) {
        if (kind == Kind::kFailedStep) {
          ++after.retried_steps;
          if (!after.failed_step.has_value()) after.failed_step = fault;
        } else if (kind == Kind::kRollback) {
          before.rollback = fault;
        } else {
          // A sample is skipped by the first step after the search for it.
          (kind == Kind::kBadSample ? before : after).faults.push_back(fault);
        }
      }
    }
  }

  void PlaceReplicaFaults() {
    for (const Fault& fault : history_.faults) {
      Gap& gap = gaps_[fault.quorum.has_value() ? GapAfter(*fault.quorum) : GapAt(fault.time)];
      if (fault.kind == Kind::kDropout) {
        gap.dropouts.push_back(fault);
      } else if (fault.quorum.has_value() || fault.time >= gap.span.begin) {
        gap.faults.push_back(fault);
      } else {
        result_.incidents.push_back({.faults = {fault}});  // It was no member, so nobody waited.
      }
    }
  }

  Seconds StepTimeOf(const Stretch& stretch) const {
    const int64_t steps = stretch.last.steps - stretch.first.steps;
    if (steps >= kStepsForAMean) {
      return (stretch.last.time - stretch.first.time) / static_cast<double>(steps);
    }
    if (result_.step_time > 0) return result_.step_time;
    return std::max(0.0, stretch.first.time - stretch.formed);
  }

  // Whether a new job begins after gap i, as when a program is run twice with one log.
  bool StartsAnew(size_t i) const {
    return i > 0 && i < stretches_.size() && stretches_[i].first.steps == 1 &&
           stretches_[i - 1].last.steps > 1 && !gaps_[i].rollback.has_value();
  }

  // The parts of gap i in which nothing was running.
  std::vector<Interval> StopsIn(size_t i) const {
    const Gap& gap = gaps_[i];
    std::vector<Interval> stops;
    for (const Interval& stop : stops_) {
      const Interval part = {std::max(stop.begin, gap.span.begin),
                             std::min(stop.end, gap.span.end)};
      if (part.begin < part.end) stops.push_back(part);
    }
    // Replicas do not record that they end. But a job that resumes with no fault had stopped.
    const bool was_stopped = !history_.has_launcher && i > 0 && i < stretches_.size() &&
                             (StartsAnew(i) || (gap.resumed && !gap.failed_step && !gap.rollback));
    if (stops.empty() && was_stopped) {
      stops.push_back(
          {gap.span.begin, std::clamp(stretches_[i].formed, gap.span.begin, gap.span.end)});
    }
    return stops;
  }

  // Adds the dropouts that were faults: the job went on, and nothing else accounts for them.
  void JudgeDropouts(size_t i) {
    Gap& gap = gaps_[i];
    const bool has_other_cause = !gap.faults.empty();
    std::set<std::string> listed;
    for (const Fault& fault : gap.faults) listed.insert(fault.replica);
    for (Fault& dropout : gap.dropouts) {
      const bool missed_nothing = dropout.back && dropout.back->quorum == stretches_[i].id;
      if ((missed_nothing && has_other_cause) || !listed.insert(dropout.replica).second) continue;
      // A later report is that of the replica itself, which wakes up and blames the others.
      const bool is_explained = gap.failed_step && gap.failed_step->time <= gap.span.end;
      dropout.cause = is_explained ? gap.failed_step->cause : "the others went on without it";
      gap.faults.push_back(std::move(dropout));
    }
  }

  // Takes back the work from `step` on, and returns the time that it took.
  Seconds Undo(int64_t step) {
    Seconds seconds = 0;
    while (kept_.size() > earlier_jobs_ && kept_.back().to > step) {
      Work& work = kept_.back();
      const int64_t to = std::max(work.from, step);
      const Seconds part = work.seconds * static_cast<double>(work.to - to) /
                           static_cast<double>(work.to - work.from);
      seconds += part;
      work = {work.from, to, work.seconds - part};
      if (work.from == work.to) kept_.pop_back();
    }
    return seconds;
  }

  // Counts stretch i, and the steps in the gap before it, which may take no more than `room`.
  // Returns the time of the latter.
  Seconds AddWork(size_t i, Seconds room, Incident& incident) {
    const Stretch& stretch = stretches_[i];
    const int64_t next = stretch.first.steps - 1;
    const int64_t reached = i == 0 || StartsAnew(i) ? next : stretches_[i - 1].last.steps;
    if (StartsAnew(i)) earlier_jobs_ = kept_.size();
    incident.lost_steps = std::max<int64_t>(0, reached - next);
    incident.lost = Undo(next);
    // More than one step if other machines, whose logs are not here, have trained in between.
    const int64_t from = std::min(reached, next);
    const Seconds in_gap =
        std::min(room, StepTimeOf(stretch) * static_cast<double>(stretch.first.steps - from));
    kept_.push_back({from, stretch.last.steps, in_gap + stretch.last.time - stretch.first.time});
    return in_gap;
  }

  // Names what struck in gap i. That is nothing if replicas only joined or drained.
  void NameFaults(size_t i, bool went_on, Incident& incident) {
    Gap& gap = gaps_[i];
    if (went_on) JudgeDropouts(i);
    if (gap.faults.empty() && gap.failed_step) gap.faults.push_back(*gap.failed_step);
    if (gap.faults.empty() && incident.lost_steps > 0) {
      gap.faults.push_back(
          gap.rollback.value_or(Fault{.kind = Kind::kRollback,
                                      .time = gap.span.begin,
                                      .step = stretches_[i - 1].last.steps,
                                      .cause = "the job resumed from an earlier step"}));
    }
    incident.faults = std::move(gap.faults);
    incident.retried_steps = gap.retried_steps;
    std::ranges::stable_sort(incident.faults, {}, &Fault::time);
  }

  // Accounts for the time of gap i, and of the stretch that follows it.
  void Account(size_t i) {
    const Gap& gap = gaps_[i];
    TimeSpent& spent = result_.spent;
    const bool is_last = i == stretches_.size();
    const std::vector<Interval> stops = StopsIn(i);
    const bool went_on = i > 0 && !is_last && stops.empty();

    Incident incident;
    Interval idle = gap.span;
    if (!is_last)
      idle.end -= AddWork(i, idle.end - (stops.empty() ? idle.begin : stops.back().end), incident);
    NameFaults(i, went_on, incident);

    // Up to the first stop it is the job's pause. From there on, runs are stopped or starting.
    Interval pause = {idle.begin, stops.empty() ? idle.end : stops.front().begin};
    if (i == 0) pause.end = pause.begin;
    spent.starting += idle.end - pause.end;
    for (const Interval& stop : stops) {
      spent.starting -= stop.end - stop.begin;
      spent.stopped += stop.end - stop.begin;
      result_.stops.push_back(stop);
    }
    spent.lost += incident.lost;

    const Seconds paused = pause.end - pause.begin;
    if (!incident.faults.empty() && !(is_last && HasFinished())) {
      incident.pause = pause;
      spent.recovering += paused;
    } else if (went_on && gap.heals_incident.has_value()) {
      result_.incidents[*gap.heals_incident].healing += paused;
      spent.recovering += paused;
    } else {
      (went_on ? spent.resizing : spent.ending) += paused;
    }
    if (incident.faults.empty()) return;
    for (const Fault& fault : incident.faults) {
      if (fault.back)
        gaps_[GapBefore(fault.back->quorum)].heals_incident = result_.incidents.size();
    }
    result_.incidents.push_back(std::move(incident));
  }

  bool HasFinished() const { return history_.ending && history_.ending->reason == "finished"; }

  // The sample alone would blur the pauses of a run that has only a few.
  void TraceProgress() {
    std::vector<Progress>& points = result_.progress;
    points = history_.commits.points();
    if (stretches_.empty()) return;
    points.push_back({result_.wall.begin, stretches_.front().first.steps - 1});
    points.push_back({result_.wall.end, stretches_.back().last.steps});
    for (size_t i = 0; stretches_.size() <= kMostQuorumsDrawn && i < stretches_.size(); ++i) {
      const Stretch& stretch = stretches_[i];
      const Seconds begun = std::max(gaps_[i].span.begin, stretch.first.time - StepTimeOf(stretch));
      if (i > 0) points.push_back({begun, stretches_[i - 1].last.steps});
      points.insert(points.end(), {{begun, stretch.first.steps - 1}, stretch.first, stretch.last});
    }
    std::ranges::stable_sort(points, {}, &Progress::time);
  }

  const History& history_;
  const std::vector<Interval> stops_;
  std::vector<Stretch> stretches_;    // By time.
  std::map<QuorumId, size_t> index_;  // Into those.
  std::vector<Gap> gaps_;
  std::vector<Work> kept_;
  size_t earlier_jobs_ = 0;  // So many of those are of jobs before the current one.
  Analysis result_;
};

}  // namespace

Analysis Analyse(const History& history) { return Analyser(history).Run(); }

}  // namespace stayline::cli::report
