// What an operator asks of a lighthouse.

#ifndef STAYLINE_CLIENT_REQUESTS_H_
#define STAYLINE_CLIENT_REQUESTS_H_

#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "client/endpoint.h"
#include "protocol/messages.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::client {

// All of its jobs.
absl::StatusOr<wire::StatusReply> FetchStatus(const Endpoint& lighthouse, absl::Duration timeout);

// Has it drain or kill replicas, and returns their names.
absl::StatusOr<std::vector<ReplicaName>> Dismiss(const Endpoint& lighthouse,
                                                 const protocol::DismissRequest& request,
                                                 absl::Duration timeout);

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_REQUESTS_H_
