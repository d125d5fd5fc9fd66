#include "shards/shard_group.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/status.h"
#include "codec/shards.h"
#include "codec/version.h"

namespace stayline::shards {

using Message = wire::shards::Message;

ShardGroup::ShardGroup(ReplicaName replica, int shard, Connections connections,
                       absl::Duration timeout)
    : replica_(std::move(replica)),
      shard_(shard),
      // Shard 0 knows which shard is late, so it is to give up first.
      timeout_(shard == 0 ? timeout : timeout + absl::Seconds(1)),
      reports_(connections.sockets.size()),
      waits_(connections.sockets.size()),
      transport_(std::move(connections)) {}

void ShardGroup::Start(Observer& observer) {
  observer_ = &observer;
  transport_.Start(*this);
}

absl::Status ShardGroup::loss() const {
  const MutexLock lock(mutex_);
  return loss_;
}

template <typename Content>
absl::StatusOr<Content> ShardGroup::Take(std::deque<Content>& queue, size_t peer, absl::Time begun,
                                         const protocol::Report& call) {
  const MutexLock lock(mutex_);
  deciding_ = is_first();
  // An action that came before the loss stands, for other shards may have taken it.
  while (queue.empty() || (is_first() && !end_.ok())) {
    RETURN_IF_ERROR(end_);
    const absl::Time since = std::max({begun, last_progress_, last_excuse_});
    if (received_.Wait(mutex_, computing_ ? absl::InfiniteFuture() : since + timeout_)) continue;
    return Error(kPeerLost, "shard ", shard_, " is about to ", protocol::Describe(call),
                 ", and shard ", ShardAt(peer), " has kept it waiting for ",
                 absl::FormatDuration(timeout_));
  }
  Content next = std::move(queue.front());
  queue.pop_front();
  return next;
}

absl::Status ShardGroup::End(const absl::Status& cause) {
  Lose(cause);
  const MutexLock lock(mutex_);
  return end_;
}

absl::StatusOr<protocol::Report> ShardGroup::Gather(protocol::Report own) {
  if (alone()) return own;
  const absl::Time begun = SteadyNow();
  std::vector<protocol::Report> reports;
  reports.push_back(std::move(own));
  for (size_t peer = 0; peer < reports_.size(); ++peer) {
    absl::StatusOr<protocol::Report> next = Take(reports_[peer], peer, begun, reports[0]);
    if (!next.ok()) return End(next.status());
    reports.push_back(*std::move(next));
  }
  absl::StatusOr<protocol::Report> combined = protocol::Combine(reports);
  if (!combined.ok()) return End(combined.status());
  return combined;
}

void ShardGroup::Broadcast(const protocol::SharedAction& action) {
  {
    const MutexLock lock(mutex_);
    NoteEnd(action);
    const bool over = std::holds_alternative<protocol::action::Return>(action);
    if (over || protocol::AwaitsResult(action)) deciding_ = false;
  }
  if (alone()) return;
  Message message;
  codec::Encode(action, message.mutable_action());
  transport_.SendToAll(message.SerializeAsString());
}

// The shards may then go at different times, and that is no loss.
void ShardGroup::NoteEnd(const protocol::SharedAction& action) {
  if (const auto* answer = std::get_if<protocol::action::Return>(&action)) {
    end_.Update(answer->dismissal);
  }
}

void ShardGroup::Send(const protocol::Report& report) {
  Message message;
  codec::Encode(report, message.mutable_report());
  transport_.SendToAll(message.SerializeAsString());
}

absl::StatusOr<protocol::SharedAction> ShardGroup::AwaitAction(const protocol::Report& call) {
  absl::StatusOr<protocol::SharedAction> action = Take(actions_, 0, SteadyNow(), call);
  if (!action.ok()) return End(action.status());
  return action;
}

void ShardGroup::SetComputing(bool computes) {
  const MutexLock lock(mutex_);
  if (!std::exchange(computing_, computes)) return;
  last_excuse_ = SteadyNow();
  received_.NotifyAll();
}

void ShardGroup::Forward(const protocol::Request& request) {
  Message message;
  message.mutable_request()->set_kind(static_cast<uint32_t>(request.kind));
  codec::Encode(request.reason, message.mutable_request()->mutable_reason());
  transport_.SendToAll(message.SerializeAsString());
}

void ShardGroup::ForwardKill() {
  Message message;
  message.mutable_kill();
  transport_.SendToAll(message.SerializeAsString());
}

void ShardGroup::ForwardOverdue(const std::string& reason) {
  Message message;
  message.set_overdue(reason);
  transport_.SendToAll(message.SerializeAsString());
}

bool ShardGroup::siblings_wait() const {
  const MutexLock lock(mutex_);
  return std::ranges::count(waits_, false) == 0;
}

void ShardGroup::Halt(QuorumId quorum, const absl::Status& reason, bool tell) {
  std::stop_source interrupt(std::nostopstate);
  {
    const MutexLock lock(mutex_);
    if (!interruptions_.try_emplace(quorum, reason).second) return;
    if (quorum == watched_) interrupt = interrupt_;
    // Under the lock, so that it goes out before any report or action that follows from it.
    if (tell && !alone()) {
      Message message;
      codec::Encode(quorum, message.mutable_interruption()->mutable_quorum());
      codec::Encode(reason, message.mutable_interruption()->mutable_reason());
      transport_.SendToAll(message.SerializeAsString());
    }
  }
  observer_->OnInterruption(quorum, reason);
  interrupt.request_stop();  // Runs callbacks, so not under the lock.
}

std::stop_token ShardGroup::Watch(QuorumId quorum) {
  const MutexLock lock(mutex_);
  watched_ = quorum;
  std::erase_if(interruptions_, [quorum](const auto& entry) { return entry.first != quorum; });
  interrupt_ = {};
  if (!loss_.ok() || !interruptions_.empty()) interrupt_.request_stop();  // It has no callback yet.
  return interrupt_.get_token();
}

absl::Status ShardGroup::interruption(QuorumId quorum) const {
  const MutexLock lock(mutex_);
  const auto found = interruptions_.find(quorum);
  return loss_.ok() && found != interruptions_.end() ? found->second : loss_;
}

void ShardGroup::NoteProgress() {
  HearProgress();
  if (is_first()) observer_->OnShardProgress();
}

void ShardGroup::HearProgress() {
  const MutexLock lock(mutex_);
  last_progress_ = SteadyNow();
  progress_to_tell_ = true;
}

absl::Time ShardGroup::last_progress() const {
  const MutexLock lock(mutex_);
  return last_progress_;
}

void ShardGroup::OnMessage(size_t peer, const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) return OnLost(peer, Error(kCorrupt, "it sent garbage"));
  if (message.has_kill()) return observer_->OnKill();
  if (message.has_overdue()) return observer_->OnOverdue(message.overdue());
  if (message.has_loss()) return Lose(codec::Decode(message.loss()));
  if (message.has_request()) {
    return observer_->OnRequest({static_cast<protocol::Request::Kind>(message.request().kind()),
                                 codec::Decode(message.request().reason())});
  }
  if (message.has_interruption()) {
    return Halt(codec::Decode(message.interruption().quorum()),
                codec::Decode(message.interruption().reason()), is_first());
  }
  if (is_first() && message.heartbeat().progress()) NoteProgress();

  std::optional<protocol::Report> report = codec::Decode(message.report());
  std::optional<protocol::SharedAction> action = codec::Decode(message.action());
  const MutexLock lock(mutex_);
  if (message.heartbeat().progress()) last_progress_ = SteadyNow();
  if (message.has_heartbeat()) waits_[peer] = message.heartbeat().waits();
  if (message.heartbeat().deciding()) last_excuse_ = SteadyNow();
  if (report.has_value()) reports_[peer].push_back(*std::move(report));
  if (action.has_value()) NoteEnd(actions_.emplace_back(*std::move(action)));
  received_.NotifyAll();
}

void ShardGroup::OnHeartbeatDue() {
  Message message;
  message.mutable_heartbeat()->set_waits(observer_->ProgramWaits());
  {
    const MutexLock lock(mutex_);
    message.mutable_heartbeat()->set_deciding(deciding_);
    message.mutable_heartbeat()->set_progress(std::exchange(progress_to_tell_, false));
  }
  transport_.SendToAll(message.SerializeAsString());
}

void ShardGroup::OnLost(size_t peer, const absl::Status& cause) {
  Lose(Annotate(cause, "lost shard ", ShardAt(peer)));
}

void ShardGroup::Lose(const absl::Status& cause) {
  const absl::Status loss = Annotate(cause, "replica ", replica_.text, " is over");
  std::stop_source interrupt(std::nostopstate);
  {
    const MutexLock lock(mutex_);
    if (!end_.ok()) return;
    end_ = loss_ = loss;
    interrupt = interrupt_;
    received_.NotifyAll();
  }
  Message message;
  codec::Encode(cause, message.mutable_loss());
  transport_.SendToAll(message.SerializeAsString());
  observer_->OnLoss(loss);
  interrupt.request_stop();
}

}  // namespace stayline::shards
