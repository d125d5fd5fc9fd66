// What a lighthouse knows, as the JSON that docs/monitoring.md describes.

#ifndef STAYLINE_LIGHTHOUSE_REPORT_JSON_H_
#define STAYLINE_LIGHTHOUSE_REPORT_JSON_H_

#include <string>

#include "absl/time/time.h"

#include "lighthouse/quorum/job_history.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::lighthouse {

std::string StatusAsJson(const wire::StatusReply& status);
std::string HistoryAsJson(const Timeline& history, absl::Time now);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_REPORT_JSON_H_
