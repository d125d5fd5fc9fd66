// The Link of production. The tests have one that stays in the process.

#ifndef STAYLINE_CLIENT_GRPC_LINK_H_
#define STAYLINE_CLIENT_GRPC_LINK_H_

#include <memory>

#include "client/endpoint.h"
#include "client/link.h"

namespace stayline::client {

std::unique_ptr<Link> MakeGrpcLink(const Endpoint& lighthouse);

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_GRPC_LINK_H_
