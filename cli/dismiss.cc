#include "cli/dismiss.h"

#include <algorithm>
#include <map>

#include "cli/survey.h"

#include "base/status.h"
#include "client/requests.h"

namespace stayline::cli {
namespace {

// Which replicas to name to which lighthouse. There is more than one only while a job is split.
// What no lighthouse has goes to the likeliest, whose refusal says what it does have.
std::map<size_t, std::vector<ReplicaName>> Divide(const Survey& survey, const std::string& job,
                                                  const std::vector<std::string>& names) {
  std::vector<Survey::Job> parts = survey.Jobs();
  std::erase_if(parts, [&](const Survey::Job& part) { return part.status.name() != job; });
  if (parts.empty()) {
    const auto answered =
        std::ranges::find_if(survey.replies, [](auto& reply) { return reply.ok(); });
    parts.push_back({static_cast<size_t>(answered - survey.replies.begin())});
  }
  std::map<size_t, std::vector<ReplicaName>> requests;
  for (const Survey::Job& part : parts) {
    if (names.empty()) requests.try_emplace(part.lighthouse);
  }
  for (const std::string& typed : names) {
    const std::string name(absl::StripAsciiWhitespace(typed));
    const auto part = std::ranges::find_if(parts, [&](const Survey::Job& some) {
      return std::ranges::count(some.status.replicas(), name, &wire::ReplicaStatus::name) > 0;
    });
    requests[(part == parts.end() ? parts[0] : *part).lighthouse].push_back({name});
  }
  return requests;
}

}  // namespace

absl::StatusOr<std::string> Dismiss(const DismissFlags& flags) {
  if (flags.replicas.empty() && !flags.all) {
    return Error(kBadArgument, "name the replicas, as `stayline status` does, or give --all");
  }
  ASSIGN_OR_RETURN(const Survey survey, Survey::TakeForUser(flags.lighthouse));
  ASSIGN_OR_RETURN(const std::string job, survey.NamedOrOnlyJob(flags.job));
  std::string text;
  for (const auto& [lighthouse, names] : Divide(survey, job, flags.replicas)) {
    ASSIGN_OR_RETURN(const std::vector<ReplicaName> told,
                     client::Dismiss(survey.lighthouses[lighthouse],
                                     {job, names, flags.kill, flags.force}, kLighthousePatience));
    for (const ReplicaName& name : told) {
      absl::StrAppend(&text, name.text,
                      flags.kill ? " is killed\n" : " leaves at its next step boundary\n");
    }
  }
  return text;
}

}  // namespace stayline::cli
