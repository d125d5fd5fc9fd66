// What the lighthouses of a list say of their jobs, for the commands that look at a job. Each knows
// only its own part, so this finds the one that serves a job.

#ifndef STAYLINE_CLI_SURVEY_H_
#define STAYLINE_CLI_SURVEY_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "client/endpoint.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::cli {

inline constexpr absl::Duration kLighthousePatience = absl::Seconds(5);

struct Survey {
  struct Job {
    size_t lighthouse = 0;
    wire::JobStatus status;
  };

  // `list` is as the user typed it. It is an error if no lighthouse answers.
  static absl::StatusOr<Survey> Take(const std::string& list,
                                     absl::Duration timeout = kLighthousePatience);
  // For a command's --lighthouse, which may be empty. Its error says what to try.
  static absl::StatusOr<Survey> TakeForUser(const std::string& flag);

  // The job of a command's --job, or else the only one that has replicas.
  absl::StatusOr<std::string> NamedOrOnlyJob(const std::string& flag) const;
  // Those of Jobs with this name. It is an error if there is none.
  absl::StatusOr<std::vector<Job>> PartsOf(const std::string& job) const;

  // By name. A job is there once for each lighthouse that has replicas of it, the most first. One
  // with no replicas is there once, from the lighthouse that knows most of it.
  std::vector<Job> Jobs() const;
  // What one lighthouse says of `job`; empty if nothing.
  wire::JobStatus JobAt(size_t lighthouse, const std::string& job) const;

  std::vector<client::Endpoint> lighthouses;
  std::vector<absl::StatusOr<wire::StatusReply>> replies;  // One for each.
};

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_SURVEY_H_
