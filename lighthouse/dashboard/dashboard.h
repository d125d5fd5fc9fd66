// The lighthouse's HTTP side: the page, the status, the metrics and the operator's commands, all
// over a Monitor.

#ifndef STAYLINE_LIGHTHOUSE_DASHBOARD_DASHBOARD_H_
#define STAYLINE_LIGHTHOUSE_DASHBOARD_DASHBOARD_H_

#include "lighthouse/dashboard/host_names.h"
#include "lighthouse/dashboard/http.h"
#include "lighthouse/quorum/monitor.h"
#include "net/credentials.h"

namespace stayline::lighthouse {

// Answers the routes of docs/guides/monitoring.md. `monitor` must outlive it.
HttpServer::Handler MakeDashboard(Monitor& monitor, const net::Token& token,
                                  const HostNames& names);

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_DASHBOARD_DASHBOARD_H_
