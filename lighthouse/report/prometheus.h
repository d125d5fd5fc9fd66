// The dashboard's route /metrics. docs/guides/monitoring.md lists what it gives.

#ifndef STAYLINE_LIGHTHOUSE_REPORT_PROMETHEUS_H_
#define STAYLINE_LIGHTHOUSE_REPORT_PROMETHEUS_H_

#include <string>
#include <vector>

#include "protocol/messages.h"

namespace stayline::lighthouse {

// In Prometheus's text format, version 0.0.4.
std::string StatusAsMetrics(const std::vector<protocol::JobStatus>& jobs);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_REPORT_PROMETHEUS_H_
