#include "cli/status.h"

#include <algorithm>

#include "absl/strings/str_format.h"

#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "client/requests.h"
#include "lighthouse/report/json.h"

namespace stayline::cli {
namespace {

using wire::JobStatus;
using wire::ReplicaStatus;

std::string AsText(const JobStatus& job) {
  std::string text = absl::StrCat("job ", job.name(), ": ", job.state(), ", step ", job.step());
  if (job.has_quorum()) absl::StrAppend(&text, ", quorum ", job.quorum());
  text += "\n";
  if (job.has_goodput()) {
    absl::StrAppendFormat(&text, "  %.4g steps/s, goodput %.1f%%\n", job.steps_per_second(),
                          job.goodput() * 100);
  }
  if (!job.waiting().empty()) absl::StrAppend(&text, "  held up: ", job.waiting(), "\n");
  if (job.replicas().empty()) return text;

  int width = 7;
  for (const ReplicaStatus& replica : job.replicas()) {
    width = std::max(width, static_cast<int>(replica.name().size()));
  }
  const auto row = [&](absl::string_view name, absl::string_view state, absl::string_view step,
                       absl::string_view heard) {
    absl::StrAppendFormat(&text, "  %-*s  %-9s  %8s  %s\n", width, name, state, step, heard);
  };
  row("REPLICA", "STATE", "STEP", "LAST HEARD");
  for (const ReplicaStatus& replica : job.replicas()) {
    row(replica.name(), replica.healing() ? "healing" : replica.state(),
        replica.has_step() ? absl::StrCat(replica.step()) : "-",
        absl::StrCat(replica.silent_ms(), " ms ago"));
  }
  for (const ReplicaStatus& replica : job.replicas()) {
    if (replica.has_slowdown()) {
      absl::StrAppendFormat(&text,
                            "  %s is a straggler: it takes %.1f times as long as the others\n",
                            replica.name(), replica.slowdown());
    }
    if (replica.reason().empty()) continue;
    absl::StrAppend(&text, "  ", replica.name(), " is on standby: ", replica.reason(), "\n");
  }
  return text;
}

}  // namespace

absl::StatusOr<wire::StatusReply> AskLighthouse(const std::string& address,
                                                absl::Duration timeout) {
  ASSIGN_OR_RETURN(const client::Endpoint lighthouse, client::Endpoint::Of(address));
  return client::FetchStatus(lighthouse, timeout);
}

absl::StatusOr<std::string> Status(const StatusFlags& flags) {
  const std::string address =
      Setting(flags.lighthouse, kLighthouseVariable, net::kDefaultLighthouse);
  ASSIGN_OR_RETURN(wire::StatusReply status, AskLighthouse(address));
  auto& jobs = *status.mutable_jobs();
  if (!flags.job.empty()) {
    const auto other = [&](const JobStatus& job) { return job.name() != flags.job; };
    jobs.erase(std::ranges::remove_if(jobs, other).begin(), jobs.end());
    if (jobs.empty()) {
      return Error(kBadArgument, "the lighthouse at ", address, " has no job '",
                   Printable(flags.job, kMaxNameBytes), "'");
    }
  }
  if (flags.json) return lighthouse::StatusAsJson(status);
  std::string text = jobs.empty() ? absl::StrCat("no jobs at ", address, "\n") : "";
  for (const JobStatus& job : jobs) text += AsText(job);
  return text;
}

}  // namespace stayline::cli
