#include "lighthouse/quorum/rules.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "protocol/checks.h"

namespace stayline::lighthouse {

Rules::Rules(Settings settings, std::function<uint64_t()> draw_nonce, absl::Time now)
    : settings_(std::move(settings)),
      draw_nonce_(std::move(draw_nonce)),
      started_at_(now),
      ticked_at_(now) {}

void Rules::OnConnect(SessionId session, absl::Time now) {
  sessions_[session] = {.connected_at = now};
}

Effects Rules::OnMessage(SessionId session, const protocol::Upward& message, absl::Time now) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end() || found->second.awaits_shards) return {};
  const bool has_job = found->second.job != nullptr;
  return Handle(now, [&](const Context& context) {
    if (has_job) {
      PassOn(context, session, message);
    } else if (const absl::Status admitted = Admit(context, session, message); !admitted.ok()) {
      context.effects.SendLast(session, protocol::Refused{admitted});
      context.effects.log.push_back(absl::StrCat("refused a caller: ", admitted.message()));
    }
  });
}

Effects Rules::OnDisconnect(SessionId session, absl::Time now) {
  rendezvous_.OnDisconnect(session);
  const auto gone = sessions_.find(session);
  if (gone == sessions_.end()) return {};
  Effects effects = Handle(now, [session, job = gone->second.job](const Context& context) {
    if (job != nullptr) job->OnDisconnect(context, session);
  });
  sessions_.erase(session);
  return effects;
}

Effects Rules::OnTick(absl::Time now) {
  const bool was_paused =
      now - std::exchange(ticked_at_, now) > std::max(settings_.heartbeat_timeout / 2, 2 * kTick);
  Effects effects = Handle(now, [&](const Context& context) {
    for (auto& [name, job] : jobs_) {
      if (was_paused) job.ExtendDeadlines(context);
      job.OnTick(context);
    }
    rendezvous_.OnTick(context.effects);
    for (const auto& [id, session] : sessions_) {
      if (session.job == nullptr && !session.awaits_shards &&
          now >= session.connected_at + settings_.heartbeat_timeout) {
        context.effects.closures.push_back(id);
      }
    }
  });
  std::erase_if(jobs_, [now](const auto& entry) { return entry.second.Forgettable(now); });
  return effects;
}

Rules::Dismissal Rules::OnDismiss(const protocol::DismissRequest& request, absl::Time now) {
  const auto job = jobs_.find(request.job);
  if (job == jobs_.end())
    return {
        Error(kBadArgument, "there is no job '", request.job, "'; `stayline status` lists them")};
  Dismissal dismissal;
  dismissal.effects = Handle(now, [&](const Context& context) {
    dismissal.told = job->second.OnDismiss(context, request);
  });
  return dismissal;
}

std::vector<protocol::JobStatus> Rules::Status(absl::Time now) const {
  std::vector<protocol::JobStatus> jobs;
  jobs.reserve(jobs_.size());
  for (const auto& [name, job] : jobs_) jobs.push_back(job.Status(now));
  return jobs;
}

protocol::JobStatus Rules::Status(const std::string& job, absl::Time now) const {
  const auto found = jobs_.find(job);
  protocol::JobStatus status =
      found == jobs_.end() ? protocol::JobStatus{.name = job} : found->second.Status(now);
  status.min_replicas = std::max(status.min_replicas, settings_.min_replicas);
  return status;
}

const JobHistory* Rules::HistoryOf(const std::string& job) const {
  const auto found = jobs_.find(job);
  return found == jobs_.end() ? nullptr : &found->second.history();
}

absl::Status Rules::Admit(const Context& context, SessionId id, const protocol::Upward& message) {
  const auto* hello = std::get_if<protocol::Hello>(&message);
  if (hello == nullptr) return Error(kBadArgument, "a session must begin with hello");
  RETURN_IF_ERROR(protocol::CheckHello(*hello));
  if (hello->job == settings_.reserved_job) {
    return Error(kBadArgument, "the job name '", hello->job, "' is reserved on this lighthouse");
  }
  Session& session = sessions_.at(id);
  if (hello->rendezvous.has_value()) {
    session.awaits_shards = true;
    context.effects.deliveries.push_back({id, protocol::Welcome{settings_.heartbeat_interval()}});
    return rendezvous_.OnHello(id, *hello, context.effects);
  }
  if (hello->shard != 0) return Error(kBadArgument, "only shard 0 speaks for a replica");
  if (jobs_.size() >= kMaxJobs && !jobs_.contains(hello->job)) {
    return Error(kExhausted, "the lighthouse is at its limit of ", kMaxJobs, " jobs");
  }
  session.job =
      &jobs_.try_emplace(hello->job, hello->job, started_at_ + settings_.heartbeat_timeout)
           .first->second;
  session.for_presence = hello->presence;
  PassOn(context, id, message);
  return absl::OkStatus();
}

void Rules::PassOn(const Context& context, SessionId id, const protocol::Upward& message) {
  const Session& session = sessions_.at(id);
  if (!session.for_presence) return session.job->OnMessage(context, id, message);
  if (id_ == 0) id_ = std::max<uint64_t>(draw_nonce_(), 1);
  session.job->OnPresence(context, id, message, id_);
}

Effects Rules::Handle(absl::Time now, const std::function<void(const Context&)>& handler) {
  Effects effects;
  handler({.settings = settings_,
           .draw_nonce = draw_nonce_,
           .now = now,
           .effects = effects,
           .finished_runs = finished_runs_});
  // A job may keep a replica whose stream has ended.
  const auto has_ended = [this](SessionId session) { return !sessions_.contains(session); };
  std::erase_if(effects.deliveries,
                [&](const Effects::Delivery& one) { return has_ended(one.to); });
  std::erase_if(effects.closures, has_ended);
  for (const SessionId session : effects.closures) sessions_.erase(session);
  return effects;
}

}  // namespace stayline::lighthouse
