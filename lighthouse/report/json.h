// What a lighthouse knows, as the JSON that docs/monitoring.md describes.

#ifndef STAYLINE_LIGHTHOUSE_REPORT_JSON_H_
#define STAYLINE_LIGHTHOUSE_REPORT_JSON_H_

#include <string>
#include <vector>

#include "absl/time/time.h"

#include "lighthouse/quorum/job_history.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

std::string StatusAsJson(const std::vector<protocol::JobStatus>& jobs);
std::string HistoryAsJson(const Timeline& history, absl::Time now);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_REPORT_JSON_H_
