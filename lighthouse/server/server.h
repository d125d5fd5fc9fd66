#ifndef STAYLINE_LIGHTHOUSE_SERVER_SERVER_H_
#define STAYLINE_LIGHTHOUSE_SERVER_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"

#include "lighthouse/quorum/settings.h"
#include "net/address.h"

namespace stayline::lighthouse {

// The rules behind gRPC. One thread does all of the work, so the rules need no lock.
class Server {
 public:
  // Port 0 picks a free one.
  static absl::StatusOr<std::unique_ptr<Server>> Start(const net::HostPort& bind,
                                                       const Settings& settings);

  // Stops without revoking anything: running quorums train on.
  virtual ~Server() = default;

  virtual const net::HostPort& address() const = 0;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_SERVER_H_
