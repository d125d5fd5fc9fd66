// What an operator or a launcher asks of a lighthouse.

#ifndef STAYLINE_CLIENT_REQUESTS_H_
#define STAYLINE_CLIENT_REQUESTS_H_

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "client/endpoint.h"
#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::client {

// All jobs of each, asked for together. Once one has answered, the rest get a fifth of `timeout`.
std::vector<absl::StatusOr<wire::StatusReply>> FetchStatus(const std::vector<Endpoint>& lighthouses,
                                                           absl::Duration timeout);

// Has it drain or kill replicas, and returns their names.
absl::StatusOr<std::vector<ReplicaName>> Dismiss(const Endpoint& lighthouse,
                                                 const protocol::DismissRequest& request,
                                                 absl::Duration timeout);

// Has the job's launchers run so many replicas in all.
absl::StatusOr<wire::ScaleReply> Scale(const Endpoint& lighthouse, const std::string& job,
                                       int replicas, absl::Duration timeout);

// Sends a launcher's report, and returns the answer. For one thread at a time.
using ReportCall = std::function<absl::StatusOr<wire::LauncherReply>(
    const wire::LauncherReport& report, absl::Duration timeout, const std::stop_token& stop)>;
// One that keeps its connection for as long as that works.
ReportCall ReportTo(const Endpoint& lighthouse);

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_REQUESTS_H_
