#include "cli/scale.h"

#include "cli/survey.h"
#include "cli/wording.h"

#include "base/status.h"
#include "client/requests.h"

namespace stayline::cli {

absl::StatusOr<std::string> Scale(const ScaleFlags& flags) {
  ASSIGN_OR_RETURN(const Survey survey, Survey::TakeForUser(flags.lighthouse));
  ASSIGN_OR_RETURN(const std::string name, survey.NamedOrOnlyJob(flags.job));
  ASSIGN_OR_RETURN(const std::vector<Survey::Job> parts, survey.PartsOf(name));
  ASSIGN_OR_RETURN(const wire::ScaleReply reply,
                   client::Scale(survey.lighthouses[parts[0].lighthouse], name, flags.replicas,
                                 kLighthousePatience));
  const int change = flags.replicas - reply.before();
  const std::string total = Count(flags.replicas, "replica");
  if (change == 0) return absl::StrCat("job ", name, " has ", total, " already\n");
  std::string text = absl::StrCat("job ", name, " goes from ", reply.before(), " to ", total);
  text += change > 0 ? "; new ones join as soon as they have started\n"
                     : "; the others leave at their next step boundary\n";
  if (reply.max_replicas() > 0 && flags.replicas > reply.max_replicas()) {
    absl::StrAppend(&text, "--max_replicas is ", reply.max_replicas(), ", so it will have ",
                    Count(flags.replicas - reply.max_replicas(), "spare"), "\n");
  }
  return text;
}

}  // namespace stayline::cli
