// What `stayline-lighthouse` runs, and what `stayline run` starts when no lighthouse is named.

#ifndef STAYLINE_LIGHTHOUSE_LIGHTHOUSE_H_
#define STAYLINE_LIGHTHOUSE_LIGHTHOUSE_H_

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "lighthouse/dashboard/http.h"
#include "lighthouse/quorum/settings.h"
#include "lighthouse/server/server.h"
#include "net/address.h"

namespace stayline::lighthouse {

// The flags of stayline-lighthouse, as they were typed. The token comes from the environment.
struct Options {
  std::string bind = net::kDefaultLighthouse;
  std::string http_bind;
  std::vector<std::string> http_hosts;
  bool insecure = false;
  std::string tls_cert;
  std::string tls_key;
  std::string tls_client_ca;
  Settings settings;
  // If set, torchft's replicas are served too, with this heartbeat timeout.
  std::optional<absl::Duration> torchft;
};

// A whole lighthouse: the gRPC server, and the dashboard over it.
class Lighthouse {
 public:
  static absl::StatusOr<Lighthouse> Start(const Options& options);

  const net::HostPort& address() const { return server_->address(); }
  Server& server() const { return *server_; }
  // Empty if there is no dashboard.
  std::string url() const { return dashboard_ == nullptr ? "" : dashboard_->url(); }

 private:
  std::unique_ptr<Server> server_;
  std::unique_ptr<HttpServer> dashboard_;  // It uses the server, and so ends first.
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_LIGHTHOUSE_H_
