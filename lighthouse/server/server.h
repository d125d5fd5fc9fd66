// The lighthouse's gRPC port, which gives its rules their events, their clock and their lock.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_SERVER_H_
#define STAYLINE_LIGHTHOUSE_SERVER_SERVER_H_

#include <memory>

#include "absl/status/statusor.h"

#include "lighthouse/quorum/monitor.h"
#include "lighthouse/quorum/settings.h"
#include "net/address.h"
#include "net/credentials.h"
#include "stayline/wire/lighthouse.pb.h"

namespace stayline::lighthouse {

class Service;

// The rules behind gRPC, with one thread for all calls. With a token or a certificate, a Gate
// stands in front. Destroying it revokes nothing: running quorums train on.
class Server : public Monitor {
 public:
  struct Options {
    net::HostPort bind;  // Port 0 picks a free one.
    net::Token token;
    net::Tls tls;  // Used if it has a certificate.
    Settings settings;
    std::shared_ptr<Service> adapter;  // A further service, if any. It is open to all.
  };

  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);

  virtual const net::HostPort& address() const = 0;
  // As the call of that name, for a launcher in this process.
  virtual wire::LauncherReply Report(const wire::LauncherReport& report) = 0;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_SERVER_H_
