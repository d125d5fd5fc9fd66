// The gRPC port of a lighthouse that has a token or a certificate. It stands in front of two gRPC
// servers, so that the one with the jobs never sees a byte from a caller that has not proved
// itself.
//
//   accept ─► CallerQueue ─► TLS handshake ─► admitted ─► Relay ─► the server with the jobs
//                  └─► no TLS ─────┴─► not admitted ─► the public server: health checks, a refusal

#ifndef STAYLINE_LIGHTHOUSE_SERVER_GATE_H_
#define STAYLINE_LIGHTHOUSE_SERVER_GATE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/server.h"

#include "base/cpu_limit.h"
#include "lighthouse/server/caller_queue.h"
#include "lighthouse/server/peers.h"
#include "lighthouse/server/poller.h"
#include "lighthouse/server/relay.h"
#include "lighthouse/server/server_tls.h"
#include "lighthouse/server/tunnel.h"
#include "net/address.h"
#include "net/socket.h"

namespace stayline::lighthouse {

// One thread accepts, shakes hands and carries the strangers, within a CpuLimit.
class Gate {
 public:
  // All must live until StopAccepting.
  struct Servers {
    grpc::Server& for_admitted;
    grpc::Server& for_strangers;
    Peers& peers;
    // Whether callers without TLS have business here, and are exempt from all limits.
    bool serves_plaintext = false;
  };

  // Listens as gRPC would: on all addresses of a name, and for 0.0.0.0 or [::] on both families.
  static absl::StatusOr<std::unique_ptr<Gate>> Open(const net::HostPort& bind, ServerTls tls,
                                                    const Servers& servers);

  uint16_t port() const { return port_; }
  // Admitted connections last until the Gate is destroyed.
  void StopAccepting() { thread_ = {}; }

 private:
  using Id = CallerQueue::Id;
  static constexpr Id kListenerId = 1;
  struct Stranger {
    std::string address;
    net::Socket socket;            // Until it is started.
    std::optional<Tunnel> tunnel;  // From then on.
  };

  Gate(ServerTls tls, const Servers& servers, Poller own, Poller relay);

  absl::Status Listen(const net::HostPort& bind);
  void Run(const std::stop_token& stop);
  // Each deals with a batch, and returns when to do the next, if no event comes.
  absl::Time StartSome();
  absl::Time Accept(const net::Socket& listener);
  // Each returns false if the stranger is to be dropped.
  bool OnEvent(Id id, Stranger& stranger);
  bool Start(Id id, Stranger& stranger);
  bool Advance(Id id, Stranger& stranger);
  // Joins the tunnel to the server that `verdict` calls for.
  absl::Status Attach(Stranger& stranger, const absl::Status& verdict);
  absl::Status HandOver(const net::Socket& socket, grpc::Server& server, Peers::Peer peer);
  void Drop(Id id);

  const ServerTls tls_;
  const Servers servers_;
  const Poller poller_;
  std::vector<net::Socket> listeners_;
  uint16_t port_ = 0;
  Relay relay_;

  CallerQueue queue_;
  std::unordered_map<Id, Stranger> strangers_;
  Id last_id_ = kListenerId;
  CpuLimit cpu_limit_;
  std::jthread thread_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_GATE_H_
