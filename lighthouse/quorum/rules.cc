#include "lighthouse/quorum/rules.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "protocol/checks.h"

namespace stayline::lighthouse {

Rules::Rules(const Settings& settings, std::function<uint64_t()> draw_nonce, absl::Time now)
    : settings_(settings), draw_nonce_(std::move(draw_nonce)), started_at_(now), ticked_at_(now) {}

void Rules::OnConnect(SessionId session, absl::Time now) {
  sessions_[session] = {.connected_at = now};
}

Effects Rules::OnMessage(SessionId session, const protocol::Upward& message, absl::Time now) {
  const auto found = sessions_.find(session);
  if (found == sessions_.end()) return {};
  Job*& job = found->second.job;
  return Handle(now, [&](const Context& context) {
    const absl::StatusOr<Job*> admitted = job != nullptr ? job : Admit(message);
    if (admitted.ok()) {
      job = *admitted;
      job->OnMessage(context, session, message);
    } else {
      context.effects = {.deliveries = {{session, protocol::Refused{admitted.status()}}},
                         .closures = {session},
                         .log = {absl::StrCat("refused a caller: ", admitted.status().message())}};
    }
  });
}

Effects Rules::OnDisconnect(SessionId session, absl::Time now) {
  const auto gone = sessions_.extract(session);
  if (gone.empty() || gone.mapped().job == nullptr) return {};
  return Handle(now,
                [&](const Context& context) { gone.mapped().job->OnDisconnect(context, session); });
}

Effects Rules::OnTick(absl::Time now) {
  const bool was_paused =
      now - std::exchange(ticked_at_, now) > std::max(settings_.heartbeat_timeout / 2, 2 * kTick);
  Effects effects = Handle(now, [&](const Context& context) {
    for (auto& [name, job] : jobs_) {
      if (was_paused) job.Excuse(context);
      job.OnTick(context);
    }
    for (const auto& [id, session] : sessions_) {
      if (session.job == nullptr && now >= session.connected_at + settings_.heartbeat_timeout) {
        context.effects.closures.push_back(id);
      }
    }
  });
  std::erase_if(jobs_, [now](const auto& entry) { return entry.second.Forgettable(now); });
  return effects;
}

std::vector<protocol::JobStatus> Rules::Status(absl::Time now) const {
  std::vector<protocol::JobStatus> jobs;
  jobs.reserve(jobs_.size());
  for (const auto& [name, job] : jobs_) jobs.push_back(job.Status(now));
  return jobs;
}

absl::StatusOr<Job*> Rules::Admit(const protocol::Upward& message) {
  const auto* hello = std::get_if<protocol::Hello>(&message);
  if (hello == nullptr) return Error(kBadArgument, "a session must begin with hello");
  RETURN_IF_ERROR(protocol::CheckHello(*hello));
  if (jobs_.size() >= kMaxJobs && !jobs_.contains(hello->job)) {
    return Error(kExhausted, "the lighthouse is at its limit of ", kMaxJobs, " jobs");
  }
  return &jobs_.try_emplace(hello->job, hello->job, started_at_ + settings_.heartbeat_timeout)
              .first->second;
}

Effects Rules::Handle(absl::Time now, const std::function<void(const Context&)>& handler) {
  Effects effects;
  handler({.settings = settings_, .draw_nonce = draw_nonce_, .now = now, .effects = effects});
  for (const SessionId session : effects.closures) sessions_.erase(session);
  return effects;
}

}  // namespace stayline::lighthouse
