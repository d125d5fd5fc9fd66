// The Link of a replica that has a list of lighthouses. It has a link to each for the replica's
// presence, and one more for the session, which goes where protocol::Failover says. To its observer
// a move is a stream that ends, and a new one.

#ifndef STAYLINE_CLIENT_FAILOVER_LINK_H_
#define STAYLINE_CLIENT_FAILOVER_LINK_H_

#include <functional>
#include <memory>
#include <vector>

#include "client/endpoint.h"
#include "client/link.h"

namespace stayline::client {

using LinkFactory = std::function<std::unique_ptr<Link>(const Endpoint& lighthouse)>;

// With a single lighthouse, this is just what `make_link` gives.
std::unique_ptr<Link> MakeFailoverLink(std::vector<Endpoint> lighthouses, LinkFactory make_link);

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_FAILOVER_LINK_H_
