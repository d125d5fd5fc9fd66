#include "cli/dismiss.h"

#include "cli/status.h"

#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "client/requests.h"

namespace stayline::cli {
namespace {

// With no job named, it is the only one that has replicas.
absl::StatusOr<std::string> OnlyJob(const std::string& address) {
  ASSIGN_OR_RETURN(const wire::StatusReply status, AskLighthouse(address));
  std::vector<std::string> running;
  for (const wire::JobStatus& job : status.jobs()) {
    if (!job.replicas().empty()) running.push_back(job.name());
  }
  if (running.size() == 1) return running[0];
  if (running.empty()) return Error(kBadArgument, "no job is running at ", address);
  return Error(kBadArgument, "say with --job which of ", JoinNames(running), " is meant");
}

}  // namespace

absl::StatusOr<std::string> Dismiss(const DismissFlags& flags) {
  if (flags.replicas.empty() && !flags.all) {
    return Error(kBadArgument, "name the replicas, as `stayline status` does, or give --all");
  }
  const std::string address =
      Setting(flags.lighthouse, kLighthouseVariable, net::kDefaultLighthouse);
  ASSIGN_OR_RETURN(const client::Endpoint lighthouse, client::Endpoint::Of(address));
  protocol::DismissRequest request = {
      .job = Setting(flags.job, kJobVariable), .kill = flags.kill, .force = flags.force};
  if (request.job.empty()) {
    ASSIGN_OR_RETURN(request.job, OnlyJob(address));
  }
  for (const std::string& name : flags.replicas) {
    request.replicas.push_back({std::string(absl::StripAsciiWhitespace(name))});
  }
  ASSIGN_OR_RETURN(const std::vector<ReplicaName> told,
                   client::Dismiss(lighthouse, request, absl::Seconds(5)));
  std::string text;
  for (const ReplicaName& name : told) {
    absl::StrAppend(&text, name.text,
                    flags.kill ? " is killed\n" : " leaves at its next step boundary\n");
  }
  return text;
}

}  // namespace stayline::cli
