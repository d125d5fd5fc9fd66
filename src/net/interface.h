// Chooses how this process presents itself on the network.

#ifndef STAYLINE_NET_INTERFACE_H_
#define STAYLINE_NET_INTERFACE_H_

#include <string>

#include "absl/status/statusor.h"

#include "net/address.h"
#include "stayline/backend_options.h"

namespace stayline::net {

// The address to listen on and to tell peers, by the rules in NetworkOptions; its port is 0. Sends
// nothing. The host's own name plays no part, for peers often cannot resolve it.
absl::StatusOr<SocketAddress> ChooseAddress(const NetworkOptions& options);

// What this machine calls itself. Good for naming things, not for reaching them.
std::string HostName();

absl::StatusOr<Transport> ChooseTransport(const NetworkOptions& options);

}  // namespace stayline::net

#endif  // STAYLINE_NET_INTERFACE_H_
