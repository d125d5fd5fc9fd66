// What a lighthouse knows, as the JSON that docs/guides/monitoring.md describes.

#ifndef STAYLINE_LIGHTHOUSE_REPORT_JSON_H_
#define STAYLINE_LIGHTHOUSE_REPORT_JSON_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/time/time.h"

#include "lighthouse/quorum/job_history.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::lighthouse {

std::string StatusAsJson(const wire::StatusReply& status);

// Where the jobs in a status are from, if it is that of several lighthouses.
struct Sources {
  struct Lighthouse {
    std::string address;
    std::string error;  // Empty if it has answered.
  };
  std::vector<Lighthouse> lighthouses;
  std::vector<size_t> of_jobs;  // Which of those, for each job.
};
std::string StatusAsJson(const wire::StatusReply& status, const Sources& sources);

std::string HistoryAsJson(const Timeline& history, absl::Time now);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_REPORT_JSON_H_
