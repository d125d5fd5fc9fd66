#include "cli/report/history.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"

#include "base/text.h"

namespace stayline::cli::report {

void ProgressSample::Add(Progress point) {
  Put(point);
  while (by_slot_.size() > limit_) {
    slot_ *= 2;
    for (const auto& [slot, kept] : std::exchange(by_slot_, {})) Put(kept);
  }
}

void ProgressSample::Put(Progress point) {
  Progress& kept = by_slot_[static_cast<int64_t>(point.time / slot_)];
  if (point.time >= kept.time) kept = point;
}

std::vector<Progress> ProgressSample::points() const {
  std::vector<Progress> points;
  for (const auto& [slot, point] : by_slot_) points.push_back(point);
  return points;
}

void HistoryWriter::Add(const Event& event) {
  const Seconds time = absl::ToDoubleSeconds(event.time - absl::UnixEpoch());
  if (event.kind == Event::Kind::kRun) {
    Finish();  // The launcher before it may have been killed.
    history_.jobs.insert(Printable(event.reason, kMaxNameBytes));
  }
  const Interval so_far = running_.value_or(Interval{time, time});
  running_ = {std::min(so_far.begin, time), std::max(so_far.end, time)};

  if (event.kind == Event::Kind::kRun) {
    history_.has_launcher = true;
  } else if (event.kind == Event::Kind::kEnd) {
    history_.has_launcher = true;
    if (!history_.ending.has_value() || event.time > history_.ending->time) history_.ending = event;
    Finish();
  } else {
    OnReplicaEvent(event, time);
  }
}

void HistoryWriter::Finish() {
  if (!running_.has_value()) return;
  for (auto& [name, replica] : replicas_) {
    if (!replica.ended) StopTraining(name, replica, /*is_explained=*/false);
    // A launcher keeps its replicas up. Without one, nothing says that a silent replica is there.
    const Seconds last_change = history_.replicas[name].back().time;
    Mark(name, history_.has_launcher ? running_->end : last_change, ReplicaState::kAbsent);
  }
  replicas_.clear();
  history_.running.push_back(*std::exchange(running_, std::nullopt));
}

void HistoryWriter::OnReplicaEvent(const Event& event, Seconds time) {
  using enum Event::Kind;
  const std::string& name = event.replica.text;
  const auto [entry, is_new] = replicas_.try_emplace(name);
  Replica& replica = entry->second;
  if (is_new || event.kind == kStart) {
    StopTraining(name, replica, /*is_explained=*/false);
    replica = {.ready = time, .absent_for = std::move(replica.absent_for)};
    Mark(name, time, ReplicaState::kWaiting);
  }
  switch (event.kind) {
    case kStart:
      history_.has_launcher = true;
      break;
    case kQuorum: {
      Seconds& formed = history_.quorums[event.quorum].formed;
      formed = std::min(formed, time);
      replica.quorum = event.quorum;
      replica.ready = time;
      break;
    }
    case kCommit:
      return OnCommit(event, time, replica);
    case kHeal:
      return OnHeal(event, time, replica);
    case kDeath:
    case kExit:
      return OnEnded(event, time, replica);
    case kCheckpoint:
      return history_.checkpoints.Add({time, event.step.value()});
    case kAbort:
      return AddQuorumFault(Fault::Kind::kFailedStep, event, time);
    case kRollback:
      return AddQuorumFault(Fault::Kind::kRollback, event, time);
    case kNonFinite:
      return AddQuorumFault(Fault::Kind::kNonFinite, event, time);
    case kDamage:
      return AddQuorumFault(Fault::Kind::kDamage, event, time);
    case kSkip:
      return AddQuorumFault(Fault::Kind::kBadSample, event, time);
    case kStop:
      return AddQuorumFault(Fault::Kind::kStop, event, time);
    default:
      break;
  }
}

void HistoryWriter::OnCommit(const Event& event, Seconds time, Replica& replica) {
  const Progress progress = {time, event.step.value() + 1};
  history_.commits.Add(progress);
  // A step is committed when the first member says so.
  QuorumRecord& quorum = history_.quorums[event.quorum];
  std::optional<Progress>& first = quorum.first_commit;
  std::optional<Progress>& last = quorum.last_commit;
  if (!first || std::tie(progress.steps, time) < std::tie(first->steps, first->time)) {
    first = progress;
  }
  if (!last || std::tuple(progress.steps, -time) > std::tuple(last->steps, -last->time)) {
    last = progress;
  }

  if (replica.ended) return;  // The launcher has heard of its death first.
  if (!replica.latest_commit.has_value()) {
    Mark(event.replica.text, replica.ready, ReplicaState::kTraining);
  }
  for (const size_t fault : std::exchange(replica.absent_for, {})) {
    history_.faults[fault].back = {time, event.quorum};
  }
  replica.quorum = event.quorum;
  replica.latest_commit = {progress, event.quorum};
}

void HistoryWriter::OnHeal(const Event& event, Seconds time, Replica& replica) {
  if (absl::StartsWith(event.reason, "resumed ")) {
    QuorumRecord& quorum = history_.quorums[event.quorum];
    quorum.resumed = true;
    quorum.formed = std::min(quorum.formed, time);
  }
  if (replica.ended) return;
  const std::string& name = event.replica.text;
  StopTraining(name, replica, /*is_explained=*/false);
  Mark(name, replica.quorum == event.quorum ? replica.ready : time, ReplicaState::kHealing);
  Mark(name, time, ReplicaState::kWaiting);
  replica.ready = time;
}

void HistoryWriter::OnEnded(const Event& event, Seconds time, Replica& replica) {
  const std::string& name = event.replica.text;
  const bool died = event.kind == Event::Kind::kDeath;
  // One that ends with the job may have been left out long before.
  StopTraining(name, replica, /*is_explained=*/died || event.reason != "finished");
  Mark(name, time, died ? ReplicaState::kDown : ReplicaState::kAbsent);
  replica.ended = true;
  if (!died) return;
  replica.absent_for.push_back(history_.faults.size());
  history_.faults.push_back({.kind = Fault::Kind::kDeath,
                             .time = time,
                             .step = event.step.value(),
                             .replica = name,
                             .cause = Printable(event.reason, kMaxReasonBytes),
                             .quorum = replica.quorum});
}

void HistoryWriter::AddQuorumFault(Fault::Kind kind, const Event& event, Seconds time) {
  QuorumRecord& quorum = history_.quorums[event.quorum];
  quorum.formed = std::min(quorum.formed, time);
  const auto [fault, is_new] = quorum.faults.try_emplace(kind);
  if (!is_new && fault->second.time <= time) return;
  fault->second = {.kind = kind,
                   .time = time,
                   .step = event.step.value(),
                   .cause = Printable(event.reason, kMaxReasonBytes),
                   .quorum = event.quorum};
}

void HistoryWriter::StopTraining(const std::string& name, Replica& replica, bool is_explained) {
  const std::optional<Replica::Commit> commit = std::exchange(replica.latest_commit, std::nullopt);
  if (!commit.has_value()) return;
  Mark(name, commit->progress.time, ReplicaState::kWaiting);
  if (is_explained) return;
  replica.absent_for.push_back(history_.faults.size());
  history_.faults.push_back({.kind = Fault::Kind::kDropout,
                             .time = commit->progress.time,
                             .step = commit->progress.steps,
                             .replica = name,
                             .quorum = commit->quorum});
}

void HistoryWriter::Mark(const std::string& name, Seconds time, ReplicaState state) {
  std::vector<StateChange>& changes = history_.replicas[name];
  // A kill is dated before a commit that the dying replica still made.
  constexpr Seconds kLongestDisorder = 1;
  if (!changes.empty() && time < changes.back().time &&
      time > changes.back().time - kLongestDisorder) {
    time = changes.back().time;
  }
  changes.push_back({time, state});
}

}  // namespace stayline::cli::report
