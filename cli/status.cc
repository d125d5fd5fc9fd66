#include "cli/status.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "cli/survey.h"

#include "base/status.h"
#include "client/endpoints.h"
#include "lighthouse/report/json.h"

namespace stayline::cli {
namespace {

using wire::JobStatus;
using wire::ReplicaStatus;

// `lighthouse` is empty if there is only one.
std::string AsText(const JobStatus& job, const std::string& lighthouse) {
  std::string text = absl::StrCat("job ", job.name(), ": ", job.state(), ", step ", job.step());
  if (job.has_leader()) absl::StrAppend(&text, ", leader ", job.leader());
  text += "\n";
  if (job.state() == "standby") {
    text += "  its replicas use a lighthouse other than those that have answered\n";
  } else if (!lighthouse.empty()) {
    absl::StrAppend(&text, "  served by the lighthouse at ", lighthouse, "\n");
  }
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

std::string AsText(const Survey& survey, const std::vector<Survey::Job>& jobs) {
  const bool several = survey.lighthouses.size() > 1;
  const auto address = [&](size_t i) { return survey.lighthouses[i].address.ToString(); };
  std::string text;
  if (jobs.empty())
    text = absl::StrCat("no jobs at ", client::AddressesOf(survey.lighthouses), "\n");
  for (const auto& [lighthouse, job] : jobs)
    text += AsText(job, several ? address(lighthouse) : "");
  for (size_t i = 0; several && i < survey.replies.size(); ++i) {
    const absl::Status& error = survey.replies[i].status();
    text += error.ok() ? absl::StrCat("the lighthouse at ", address(i), " answers\n")
                       : absl::StrCat(error.message(), "\n");
  }
  return text;
}

std::string AsJson(const Survey& survey, const std::vector<Survey::Job>& jobs) {
  wire::StatusReply status;
  lighthouse::Sources sources;
  for (const Survey::Job& job : jobs) {
    *status.add_jobs() = job.status;
    sources.of_jobs.push_back(job.lighthouse);
  }
  if (survey.lighthouses.size() == 1) return lighthouse::StatusAsJson(status);
  for (size_t i = 0; i < survey.replies.size(); ++i) {
    sources.lighthouses.push_back({survey.lighthouses[i].address.ToString(),
                                   std::string(survey.replies[i].status().message())});
  }
  return lighthouse::StatusAsJson(status, sources);
}

}  // namespace

absl::StatusOr<std::string> Status(const StatusFlags& flags) {
  ASSIGN_OR_RETURN(const Survey survey, Survey::TakeForUser(flags.lighthouse));
  std::vector<Survey::Job> jobs = survey.Jobs();
  if (!flags.job.empty()) {
    ASSIGN_OR_RETURN(jobs, survey.PartsOf(flags.job));
  }
  return flags.json ? AsJson(survey, jobs) : AsText(survey, jobs);
}

}  // namespace stayline::cli
