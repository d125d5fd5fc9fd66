#include "lighthouse/torchft/participants.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "base/text.h"

namespace stayline::lighthouse::torchft {
namespace {

constexpr size_t kMaxIdBytes = 1024;
constexpr size_t kMaxMemberBytes = 64 << 10;

}  // namespace

Participants::Participants(Settings settings, int64_t first_id, absl::Time now)
    : settings_(std::move(settings)), id_(first_id), advanced_at_(now) {}

absl::Status Participants::OnHeartbeat(const std::string& id, absl::Time now) {
  if (id.empty() || Printable(id, kMaxIdBytes) != id) {
    return Error(kBadArgument, "a replica's id must be 1 to ", kMaxIdBytes, " printable bytes");
  }
  if (std::ssize(replicas_) >= protocol::kMaxReplicas && !replicas_.contains(id)) {
    return Error(kExhausted, "the job is at the limit of ", protocol::kMaxReplicas, " replicas");
  }
  Replica& replica = replicas_[id];
  replica.heard_at = now;
  replica.expires_at = now + settings_.heartbeat_timeout;
  return absl::OkStatus();
}

absl::Status Participants::OnCall(const ::torchft::Member& caller, absl::Time now) {
  if (caller.ByteSizeLong() > kMaxMemberBytes || caller.step() < 0) {
    return Error(kBadArgument, "a member must have a step, and at most ", kMaxMemberBytes,
                 " bytes");
  }
  RETURN_IF_ERROR(OnHeartbeat(caller.replica_id(), now));
  Replica& replica = replicas_.at(caller.replica_id());
  replica.member = caller;
  replica.calling_since = replica.calling_since.value_or(now);
  if (members_.contains(caller.replica_id()) && caller.step() > step_) {
    history_.OnSteps(caller.step() - std::exchange(step_, caller.step()));
  }
  return absl::OkStatus();
}

Participants::Outcome Participants::Advance(absl::Time now) {
  Outcome outcome;
  DropSilent(now, outcome);
  UpdateHistory(now);
  const Ids candidates = Candidates();
  waiting_ = candidates.empty() ? "" : ReasonToWait(candidates, now);
  if (!candidates.empty() && waiting_.empty()) Form(candidates, now, outcome);
  for (const std::string& line : outcome.log) history_.Note(line, now);
  return outcome;
}

void Participants::DropSilent(absl::Time now, Outcome& outcome) {
  const absl::Duration timeout = settings_.heartbeat_timeout;
  const bool was_paused = now - std::exchange(advanced_at_, now) > timeout / 2;
  for (auto& [id, replica] : replicas_) {
    if (was_paused) replica.expires_at = now + timeout;
    if (now >= replica.expires_at) outcome.dead.push_back(id);
  }
  for (const std::string& id : outcome.dead) {
    const std::string what = "sent no heartbeat for " + absl::FormatDuration(timeout);
    replicas_.erase(id);
    history_.Enter(id, Phase::kFailed, now, what);
    outcome.log.push_back(absl::StrCat(id, " ", what));
  }
}

Participants::Ids Participants::Candidates() const {
  const bool shrink_only = !members_.empty() && std::ranges::any_of(replicas_, [](auto& entry) {
    return entry.second.calling_since.has_value() && entry.second.member->shrink_only();
  });
  Ids candidates;
  for (const auto& [id, replica] : replicas_) {
    if (replica.calling_since.has_value() && (!shrink_only || members_.contains(id))) {
      candidates.push_back(id);
    }
  }
  return candidates;
}

std::string Participants::ReasonToWait(const Ids& candidates, absl::Time now) const {
  if (!members_.empty() && std::ranges::includes(candidates, members_)) return "";
  Ids absent;
  absl::Time first_call = absl::InfiniteFuture();
  for (const auto& [id, replica] : replicas_) {
    if (!replica.calling_since.has_value()) absent.push_back(id);
    first_call = std::min(first_call, replica.calling_since.value_or(first_call));
  }
  const size_t callers = replicas_.size() - absent.size();
  const bool majority = callers > absent.size();
  if (!absent.empty() && (!majority || now < first_call + settings_.join_timeout)) {
    return absl::StrCat("waiting for ", JoinNames(absent), " to ask for a quorum");
  }
  if (std::ssize(candidates) >= settings_.min_replicas) return "";
  return absl::StrCat("only ", JoinNames(candidates), " can take part, and min_replicas is ",
                      settings_.min_replicas);
}

void Participants::Form(const Ids& members, absl::Time now, Outcome& outcome) {
  ::torchft::Roll& quorum = outcome.quorum.emplace();
  bool failed = false;
  step_ = 0;
  for (const std::string& id : members) {
    const ::torchft::Member& member = *quorum.add_members() = *replicas_.at(id).member;
    failed |= member.commit_failures() > 0;
    step_ = std::max(step_, member.step());
  }
  for (const std::string& id : members) {
    Replica& replica = replicas_.at(id);
    replica.calling_since.reset();
    replica.healing = replica.member->step() < step_;
  }
  // One that shrink_only holds off would otherwise leave the members no time to arrive.
  for (auto& [id, replica] : replicas_) {
    if (replica.calling_since.has_value()) replica.calling_since = now;
  }
  if (failed || !std::ranges::equal(members, members_)) {
    members_ = {members.begin(), members.end()};
    history_.OnQuorum();
    outcome.log.push_back(
        absl::StrCat("quorum ", ++id_, " formed at step ", step_, " with ", JoinNames(members)));
  }
  quorum.set_id(id_);
  UpdateHistory(now);
}

void Participants::UpdateHistory(absl::Time now) {
  int members = 0;
  int training = 0;
  for (const auto& [id, replica] : replicas_) {
    const Phase phase = PhaseOf(id, replica);
    members += members_.contains(id) ? 1 : 0;
    training += phase == Phase::kTraining ? 1 : 0;
    history_.Enter(id, phase, now);
  }
  history_.OnTick(now, training, members - training);
}

Phase Participants::PhaseOf(const std::string& id, const Replica& replica) const {
  if (!members_.contains(id)) return Phase::kWaiting;
  return replica.healing ? Phase::kHealing : Phase::kTraining;
}

bool Participants::intact() const {
  return !members_.empty() &&
         std::ranges::all_of(members_, [this](auto& id) { return replicas_.contains(id); });
}

const ::torchft::Member* Participants::Find(const std::string& id) const {
  const auto found = replicas_.find(id);
  if (found == replicas_.end() || !found->second.member.has_value()) return nullptr;
  return &*found->second.member;
}

protocol::JobStatus Participants::Status(absl::Time now) const {
  protocol::JobStatus status = {.name = settings_.reserved_job,
                                .state = replicas_.empty() ? "idle" : "waiting",
                                .step = Step(step_),
                                .figures = history_.figures()};
  if (intact()) {
    status.state = "training";
    status.quorum = {.counter = static_cast<uint64_t>(id_)};
  }
  for (const auto& [id, replica] : replicas_) {
    // Members wait for each other at every step. Only a wait that lasts is news.
    if (now - replica.calling_since.value_or(now) > absl::Seconds(1)) status.waiting = waiting_;
    status.replicas.push_back({.name = {id},
                               .state = members_.contains(id) ? "training" : "waiting",
                               .silent = now - replica.heard_at,
                               .healing = PhaseOf(id, replica) == Phase::kHealing});
    if (replica.member.has_value()) {
      status.replicas.back().step = Step(replica.member->step());
    } else {
      status.replicas.back().state = "starting";
    }
  }
  return status;
}

}  // namespace stayline::lighthouse::torchft
