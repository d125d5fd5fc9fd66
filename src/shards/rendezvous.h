// How the shards of a replica find each other: all call the lighthouse, which tells the siblings
// how to reach shard 0. With a list of lighthouses they call all, and the first to have all shards
// tells them.

#ifndef STAYLINE_SHARDS_RENDEZVOUS_H_
#define STAYLINE_SHARDS_RENDEZVOUS_H_

#include <stop_token>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "client/failover_link.h"
#include "protocol/messages.h"
#include "shards/transport.h"
#include "stayline/backend_options.h"

namespace stayline::shards {

struct RendezvousOptions {
  protocol::Hello identity;
  NetworkOptions network;
  absl::Duration connect_timeout;  // For the lighthouse to answer.
  absl::Duration timeout;          // For the other shards to start.
  std::stop_token cancel;
};

absl::StatusOr<Connections> Rendezvous(const RendezvousOptions& options,
                                       const std::vector<client::Endpoint>& lighthouses,
                                       const client::LinkFactory& make_link);

}  // namespace stayline::shards

#endif  // STAYLINE_SHARDS_RENDEZVOUS_H_
