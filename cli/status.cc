#include "cli/status.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "nlohmann/json.hpp"

#include "base/environment.h"
#include "base/status.h"
#include "base/text.h"
#include "client/grpc_link.h"

namespace stayline::cli {
namespace {

using protocol::JobStatus;
using protocol::ReplicaStatus;
using Json = nlohmann::ordered_json;

std::string AsText(const JobStatus& job) {
  std::string text = absl::StrCat("job ", job.name, ": ", job.state, ", step ", job.step.value());
  if (job.quorum.has_value()) absl::StrAppend(&text, ", quorum ", ToString(*job.quorum));
  text += "\n";
  if (!job.waiting.empty()) absl::StrAppend(&text, "  held up: ", job.waiting, "\n");
  if (job.replicas.empty()) return text;

  int width = 7;
  for (const ReplicaStatus& replica : job.replicas) {
    width = std::max(width, static_cast<int>(replica.name.text.size()));
  }
  const auto row = [&](absl::string_view name, absl::string_view state, absl::string_view step,
                       absl::string_view heard) {
    absl::StrAppendFormat(&text, "  %-*s  %-9s  %8s  %s\n", width, name, state, step, heard);
  };
  row("REPLICA", "STATE", "STEP", "LAST HEARD");
  for (const ReplicaStatus& replica : job.replicas) {
    row(replica.name.text, replica.state,
        replica.step.has_value() ? absl::StrCat(replica.step->value()) : "-",
        absl::StrCat(absl::ToInt64Milliseconds(replica.silent), " ms ago"));
  }
  return text;
}

Json AsJson(const JobStatus& job) {
  Json replicas = Json::array();
  for (const ReplicaStatus& replica : job.replicas) {
    replicas.push_back({{"name", replica.name.text},
                        {"state", replica.state},
                        {"step", replica.step.has_value() ? Json(replica.step->value()) : Json()},
                        {"silent_ms", absl::ToInt64Milliseconds(replica.silent)}});
  }
  return {{"name", job.name},
          {"state", job.state},
          {"step", job.step.value()},
          {"quorum", job.quorum.has_value() ? Json(ToString(*job.quorum)) : Json()},
          {"waiting", job.waiting.empty() ? Json() : Json(job.waiting)},
          {"replicas", replicas}};
}

}  // namespace

absl::StatusOr<std::vector<JobStatus>> AskLighthouse(const std::string& address) {
  ASSIGN_OR_RETURN(const net::HostPort lighthouse, net::HostPort::Parse(address));
  return client::FetchStatus(lighthouse, absl::Seconds(5));
}

absl::StatusOr<std::string> Status(const StatusFlags& flags) {
  const std::string address =
      Setting(flags.lighthouse, kLighthouseVariable, net::kDefaultLighthouse);
  ASSIGN_OR_RETURN(std::vector<JobStatus> jobs, AskLighthouse(address));
  if (!flags.job.empty()) {
    std::erase_if(jobs, [&](const JobStatus& job) { return job.name != flags.job; });
    if (jobs.empty()) {
      return Error(kBadArgument, "the lighthouse at ", address, " has no job '",
                   Printable(flags.job, kMaxNameBytes), "'");
    }
  }
  if (flags.json) {
    Json all = Json::array();
    for (const JobStatus& job : jobs) all.push_back(AsJson(job));
    return Json{{"jobs", all}}.dump(2) + "\n";
  }
  std::string text = jobs.empty() ? absl::StrCat("no jobs at ", address, "\n") : "";
  for (const JobStatus& job : jobs) text += AsText(job);
  return text;
}

}  // namespace stayline::cli
