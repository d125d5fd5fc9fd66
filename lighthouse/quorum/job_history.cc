#include "lighthouse/quorum/job_history.h"

#include <algorithm>
#include <utility>

namespace stayline::lighthouse {
namespace {

// The step rate is that of the last kMarks intervals.
constexpr absl::Duration kMarkInterval = absl::Seconds(5);
constexpr size_t kMarks = 12;

bool IsGone(Phase phase) { return phase == Phase::kFailed || phase == Phase::kLeft; }

template <typename T>
void Append(std::vector<T>& latest, size_t most, T item) {
  if (latest.size() == most) latest.erase(latest.begin());
  latest.push_back(std::move(item));
}

}  // namespace

void JobHistory::Enter(const std::string& replica, Phase phase, absl::Time now,
                       std::string reason) {
  std::vector<Timeline::Change>& changes = timeline_.replicas[replica];
  if (!changes.empty() && changes.back().phase == phase && !IsGone(phase)) return;
  Append(changes, kMaxChanges, {now, phase, std::move(reason)});
  if (IsGone(phase)) departures_.push_back({now, replica});
  if (phase == Phase::kFailed) ++figures_.failures;
}

void JobHistory::Note(std::string line, absl::Time now) {
  Append(timeline_.log, kMaxLines, {now, std::move(line)});
}

void JobHistory::OnSteps(int64_t count) {
  if (count <= 0) return;
  steps_ += static_cast<double>(count);
  figures_.useful += std::exchange(unsettled_, {});
}

void JobHistory::OnQuorum(absl::Duration computed) {
  ++figures_.quorums;
  const absl::Duration kept = std::min(unsettled_, computed);
  figures_.lost += std::exchange(unsettled_, kept) - kept;
}

void JobHistory::OnTick(absl::Time now, int training, int held_up) {
  const absl::Duration passed = std::max(now - std::exchange(ticked_at_, now), {});
  unsettled_ += passed * training;
  figures_.lost += passed * held_up;

  if (marks_.empty() ? training > 0 : now >= marks_.back().at + kMarkInterval) {
    marks_.push_back({now, steps_});
    if (marks_.size() > kMarks) marks_.pop_front();
  }
  while (!departures_.empty() &&
         (departures_.size() > kMaxGone || now >= departures_.front().at + kMemory)) {
    const auto& [at, replica] = departures_.front();
    const auto found = timeline_.replicas.find(replica);
    if (found != timeline_.replicas.end() && found->second.back().at == at &&
        IsGone(found->second.back().phase)) {
      timeline_.replicas.erase(found);
    }
    departures_.pop_front();
  }
}

protocol::Figures JobHistory::figures() const {
  protocol::Figures figures = figures_;
  if (!marks_.empty() && ticked_at_ > marks_.front().at) {
    figures.steps_per_second =
        (steps_ - marks_.front().steps) / absl::ToDoubleSeconds(ticked_at_ - marks_.front().at);
  }
  return figures;
}

Timeline JobHistory::Since(absl::Time start) const {
  Timeline recent = {.log = timeline_.log};
  for (const auto& [replica, changes] : timeline_.replicas) {
    if (IsGone(changes.back().phase) && changes.back().at < start) continue;
    auto first = std::ranges::upper_bound(changes, start, {}, &Timeline::Change::at);
    if (first != changes.begin()) --first;
    recent.replicas[replica].assign(first, changes.end());
  }
  return recent;
}

}  // namespace stayline::lighthouse
