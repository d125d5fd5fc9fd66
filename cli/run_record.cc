#include "cli/run_record.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace stayline::cli {
namespace {

// A process is seen to end only once its memory is freed. The survivors have often gone on by then.
constexpr absl::Duration kTimeToSeeDeath = absl::Seconds(5);

// Every member reports an event, so count it for the first that does.
void CountOnce(QuorumId quorum, QuorumId& latest, int& count) {
  if (quorum <= latest) return;
  latest = quorum;
  ++count;
}

}  // namespace

void Durations::Add(absl::Duration time) {
  longest_ = std::max(longest_, time);
  if (count_++ % stride_ != 0) return;
  sample_.push_back(time);
  if (sample_.size() < kMostKept) return;
  for (size_t i = 0; i < kMostKept / 2; ++i) sample_[i] = sample_[2 * i];
  sample_.resize(kMostKept / 2);
  stride_ *= 2;
}

std::string Durations::Spread() const {
  if (sample_.empty()) return "none measured";
  std::vector<absl::Duration> times = sample_;
  std::ranges::sort(times);
  const absl::Duration median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  return absl::StrFormat("median %.1f ms, longest %.1f ms", absl::ToDoubleMilliseconds(median),
                         absl::ToDoubleMilliseconds(longest_));
}

std::string SummaryLine(absl::string_view label, absl::string_view value) {
  return absl::StrFormat("  %-15s%s\n", label, value);
}

void RunRecord::OnEvent(const Event& event) {
  switch (event.kind) {
    case Event::Kind::kQuorum:
      incarnations_[event.replica].quorum = event.quorum;
      incarnations_[event.replica].heard_at = event.time;
      incarnations_[event.replica].left_behind_at.reset();
      began_ = true;
      break;
    case Event::Kind::kCommit:
      OnCommit(event);
      break;
    case Event::Kind::kAbort:
      incarnations_[event.replica].committing_in.reset();
      CountOnce(event.quorum, latest_aborted_, retried_);
      break;
    case Event::Kind::kRollback:
      CountOnce(event.quorum, latest_rollback_, rollbacks_);
      last_rollback_ = event.reason;
      break;
    case Event::Kind::kNonFinite:
      CountOnce(event.quorum, latest_non_finite_, non_finite_);
      break;
    case Event::Kind::kDamage:
      CountOnce(event.quorum, latest_damaged_, damaged_);
      break;
    case Event::Kind::kStop:
      if (!stop_.has_value()) stop_ = event;
      break;
    case Event::Kind::kSkip:
      skips_.emplace(event.step, absl::StripPrefix(event.reason, "skipped "));
      break;
    case Event::Kind::kUnused:
      unused_ = event.reason;
      break;
    default:
      break;
  }
}

void RunRecord::OnCommit(const Event& event) {
  Incarnation& incarnation = incarnations_[event.replica];
  incarnation.committing_in = event.quorum;
  incarnation.heard_at = event.time;
  if (latest_commit_.has_value() && event.quorum > latest_commit_->quorum) {
    for (auto& [name, other] : incarnations_) {
      if (other.quorum < event.quorum)
        other.left_behind_at = other.left_behind_at.value_or(event.time);
    }
  }
  if (const auto death = died_at_.extract(event.replica)) {
    rejoins_.Add(event.time - death.mapped());
  }
  std::erase_if(outages_, [&](const Outage& outage) {
    if (event.quorum <= outage.quorum || event.time < outage.since) return false;
    recoveries_.Add(event.time - outage.since);
    return true;
  });

  if (latest_commit_.has_value()) {
    const Event& latest = *latest_commit_;
    if (std::tie(event.quorum, event.step) <= std::tie(latest.quorum, latest.step)) return;
    if (event.quorum == latest.quorum) {
      step_times_.Add((event.time - latest.time) / (event.step - latest.step));
    }
  }
  latest_commit_ = event;
}

void RunRecord::OnKill(const ReplicaName& replica, absl::Time time) {
  ++injected_;
  BeginOutage(replica, time);
}

void RunRecord::OnDeath(const ReplicaName& replica, absl::Time time, bool injected) {
  ++faults_;
  if (!injected) BeginOutage(replica, time);
  died_at_.try_emplace(replica, time);
  incarnations_.erase(replica);
}

// Only a member's death holds the others up, and only until they commit without it.
void RunRecord::BeginOutage(const ReplicaName& replica, absl::Time time) {
  const auto incarnation = incarnations_.find(replica);
  if (incarnation == incarnations_.end()) return;
  const auto& [quorum, committing_in, heard_at, left_behind_at] = incarnation->second;
  if (!latest_commit_.has_value() || quorum >= latest_commit_->quorum) {
    outages_.push_back({time, quorum});
  } else if (left_behind_at.has_value() && time < *left_behind_at + kTimeToSeeDeath) {
    recoveries_.Add(*left_behind_at - heard_at);
  }
}

bool RunRecord::KnowsOfStop(const ReplicaName& replica) const {
  const auto incarnation = incarnations_.find(replica);
  return stop_.has_value() && incarnation != incarnations_.end() &&
         incarnation->second.quorum == stop_->quorum;
}

bool RunRecord::Holds(const ReplicaName& replica) const {
  const auto incarnation = incarnations_.find(replica);
  return latest_commit_.has_value() && incarnation != incarnations_.end() &&
         incarnation->second.committing_in == latest_commit_->quorum;
}

bool RunRecord::CanSpare(const ReplicaName& replica) const {
  return latest_commit_.has_value() && std::ranges::any_of(incarnations_, [&](const auto& entry) {
           return entry.first != replica && entry.second.committing_in == latest_commit_->quorum;
         });
}

std::string RunRecord::Figures() const {
  std::string text;
  const auto line = [&text](absl::string_view label, const auto&... value) {
    text += SummaryLine(label, absl::StrCat(value...));
  };
  line("faults", faults_, " (", injected_, " injected)");
  if (non_finite_ > 0) line("non-finite", non_finite_, " (gradients that were not applied)");
  if (damaged_ > 0) line("damaged state", damaged_, " (times that replicas were found to differ)");
  line("steps retried", retried_);
  if (rollbacks_ > 0)
    line("rollbacks", rollbacks_, " (", rollbacks_ > 1 ? "last, " : "", last_rollback_, ")");
  for (const auto& [step, sample] : skips_)
    line("skipped", sample, " (at step ", step.value(), ")");
  if (!unused_.empty()) line("unused", unused_);
  line("step time", step_times_.Spread());
  if (faults_ > 0) {
    line("recovery", recoveries_.Spread(), " (from a death to the survivors' next commit)");
    line("rejoin", rejoins_.Spread(), " (from a death to that replica's next commit)");
  }
  return text;
}

}  // namespace stayline::cli
