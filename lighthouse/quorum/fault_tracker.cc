#include "lighthouse/quorum/fault_tracker.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace stayline::lighthouse {
namespace {

constexpr int kFailuresToConvict = 2;
constexpr int kFailuresToSuspect = 4;
// In heartbeat timeouts. Trying a link that is still broken costs the others a few of those.
constexpr int kFirstLength = 15;
constexpr int kMaxLength = 300;

}  // namespace

void FaultTracker::OnFailure(const Report& report, absl::Time now, const Settings& settings) {
  const protocol::FailureReport& failure = report.failure;
  if (std::exchange(last_failed_, failure.quorum) != failure.quorum) {
    std::erase_if(records_, [&](const auto& r) { return now > r.second.until + settings.memory; });
    if (report.step > failed_at_step_) failures_ = unexplained_ = 0;
    if (report.step >= 0) failed_at_step_ = report.step;
    ++failures_;
    ++unexplained_;
  }

  const auto suspect = [&](const Pair& pair, std::string reason) {
    unexplained_ = 0;
    if (failures_ >= kFailuresToConvict || records_.contains(pair)) {
      RecordFault(pair, std::move(reason), now, settings);
    }
  };
  for (const ReplicaName& peer : failure.unreachable) {
    suspect(std::minmax(report.reporter, peer),
            absl::StrCat(report.reporter.text, " cannot reach ", peer.text));
  }
  for (const ReplicaName& peer : failure.late) {
    suspect({peer, peer}, peer.text + " keeps the others waiting past their timeout");
  }
  if (unexplained_ >= kFailuresToSuspect) SuspectNext(report.members, now, settings);
}

void FaultTracker::RecordFault(const Pair& pair, std::string reason, absl::Time now,
                               const Settings& settings) {
  Record& record = records_[pair];
  if (now < record.until) return;
  record.reason = std::move(reason);
  record.length = std::clamp(2 * record.length, kFirstLength * settings.heartbeat_timeout,
                             kMaxLength * settings.heartbeat_timeout);
  record.until = now + record.length;
}

void FaultTracker::SuspectNext(const std::set<ReplicaName>& members, absl::Time now,
                               const Settings& settings) {
  unexplained_ = 0;
  auto next = members.begin();
  if (suspect_.has_value()) {
    const auto record = records_.find({*suspect_, *suspect_});
    if (record != records_.end() && now < record->second.until) {
      // They fail without it too.
      records_.erase(record);
      if (*suspect_ < *members.rbegin()) next = members.upper_bound(*suspect_);
    } else if (members.contains(*suspect_)) {
      next = members.find(*suspect_);
    }
  }
  suspect_ = *next;
  RecordFault({*next, *next}, "quorums keep failing, so the job tries doing without it", now,
              settings);
}

void FaultTracker::Forget(const ReplicaName& name) {
  std::erase_if(records_,
                [&](const auto& r) { return r.first.first == name || r.first.second == name; });
}

std::vector<Fault> FaultTracker::Faults(absl::Time now) const {
  std::vector<Fault> faults;
  for (const auto& [pair, record] : records_) {
    if (now < record.until) faults.push_back({pair.first, pair.second, record.reason});
  }
  return faults;
}

}  // namespace stayline::lighthouse
