// gRPC's way to a lighthouse, and its errors.

#ifndef STAYLINE_CLIENT_CHANNEL_H_
#define STAYLINE_CLIENT_CHANNEL_H_

#include <memory>

#include "absl/status/status.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

#include "client/endpoint.h"

namespace stayline::client {

// A connection of its own. Using one for each attempt escapes gRPC's back-off and cache of names.
std::shared_ptr<grpc::Channel> Dial(const Endpoint& lighthouse);

// Why a call has ended, as kPeerLost.
absl::Status Translate(const grpc::Status& status, const Endpoint& lighthouse);

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_CHANNEL_H_
