#include "cli/survey.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"

#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "client/endpoints.h"
#include "client/requests.h"

namespace stayline::cli {

absl::StatusOr<Survey> Survey::Take(const std::string& list, absl::Duration timeout) {
  Survey survey;
  ASSIGN_OR_RETURN(survey.lighthouses, client::ParseEndpoints(list));
  survey.replies = client::FetchStatus(survey.lighthouses, timeout);
  std::vector<absl::string_view> reasons;
  for (const auto& reply : survey.replies) {
    if (reply.ok()) return survey;
    reasons.push_back(reply.status().message());
  }
  return Error(kPeerLost, absl::StrJoin(reasons, "; "));
}

absl::StatusOr<Survey> Survey::TakeForUser(const std::string& flag) {
  const std::string named = Setting(flag, kLighthouseVariable);
  absl::StatusOr<Survey> survey = Take(named.empty() ? net::kDefaultLighthouse : named);
  if (!named.empty() || !absl::StrContains(survey.status().message(), "refused")) return survey;
  return WithSuffix(survey.status(),
                    "; or give the --lighthouse that `stayline run` has named in its first line");
}

absl::StatusOr<std::string> Survey::NamedOrOnlyJob(const std::string& flag) const {
  if (std::string named = Setting(flag, kJobVariable); !named.empty()) return named;
  std::vector<std::string> running;
  for (const auto& [lighthouse, job] : Jobs()) {
    if (job.replicas().empty() || (!running.empty() && running.back() == job.name())) continue;
    running.push_back(job.name());
  }
  if (running.size() == 1) return running[0];
  if (running.empty()) {
    // The job may be at a lighthouse that has just been lost.
    for (const auto& reply : replies) RETURN_IF_ERROR(reply.status());
    return Error(kBadArgument, "no job is running at ", client::AddressesOf(lighthouses),
                 "; wait for its replicas to start, or give its --lighthouse");
  }
  return Error(kBadArgument, "say with --job which of ", JoinNames(running), " is meant");
}

absl::StatusOr<std::vector<Survey::Job>> Survey::PartsOf(const std::string& job) const {
  std::vector<Job> parts = Jobs();
  std::erase_if(parts, [&](const Job& part) { return part.status.name() != job; });
  if (!parts.empty()) return parts;
  return Error(kBadArgument, "the lighthouse at ", client::AddressesOf(lighthouses),
               " has no job '", Printable(job, kMaxNameBytes),
               "'; `stayline status` lists those that it has");
}

std::vector<Survey::Job> Survey::Jobs() const {
  std::vector<Job> jobs;
  for (size_t i = 0; i < replies.size(); ++i) {
    if (!replies[i].ok()) continue;
    for (const wire::JobStatus& status : replies[i]->jobs()) jobs.push_back({i, status});
  }
  std::ranges::stable_sort(jobs, {}, [](const Job& job) {
    const wire::JobStatus& status = job.status;
    return std::tuple(status.name(), -status.replicas_size(), status.state() != "standby",
                      status.state() != "finished", -status.step());
  });
  // A list may also have two names for one lighthouse.
  const auto adds_nothing = [](const Job& first, const Job& later) {
    const auto& replicas = later.status.replicas();
    const auto name = &wire::ReplicaStatus::name;
    return first.status.name() == later.status.name() &&
           (replicas.empty() ||
            std::ranges::equal(first.status.replicas(), replicas, {}, name, name));
  };
  std::vector<Job> kept;
  for (Job& job : jobs) {
    if (kept.empty() || !adds_nothing(kept.back(), job)) kept.push_back(std::move(job));
  }
  return kept;
}

wire::JobStatus Survey::JobAt(size_t lighthouse, const std::string& job) const {
  if (!replies[lighthouse].ok()) return {};
  const auto& jobs = replies[lighthouse]->jobs();
  const auto found = std::ranges::find(jobs, job, &wire::JobStatus::name);
  return found == jobs.end() ? wire::JobStatus() : *found;
}

}  // namespace stayline::cli
