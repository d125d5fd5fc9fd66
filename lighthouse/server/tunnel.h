// One connection on its way through the Gate: the caller's socket on one side, with or without
// TLS, and on the other a socket pair whose far end gRPC has.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_TUNNEL_H_
#define STAYLINE_LIGHTHOUSE_SERVER_TUNNEL_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"

#include "lighthouse/server/server_tls.h"
#include "net/socket.h"

namespace stayline::lighthouse {

// It reads from one side only when the other has taken all that came before. Until it is trusted,
// it passes on only a few small calls: gRPC would buffer a request of any size, and take any number
// of streams from a caller that does not acknowledge its settings.
class Tunnel {
 public:
  Tunnel(net::Socket caller, std::optional<ServerTls::Session> tls)
      : caller_(std::move(caller)), tls_(std::move(tls)) {}

  // Until then, only the handshake moves.
  void Attach(net::Socket server) { server_ = std::move(server); }
  void Trust() { trusted_ = true; }

  // Moves all that it can without waiting. Returns false once the connection is over.
  bool Pump();

  const std::optional<ServerTls::Session>& tls() const { return tls_; }
  const net::Socket& caller() const { return caller_; }
  const net::Socket& server() const { return server_; }

 private:
  enum class Progress : uint8_t { kBlocked, kMoved, kEnded };

  Progress ReadCaller();
  Progress ReadServer();
  // Takes note of the HTTP/2 frames in what an untrusted caller has sent.
  void CountCalls(absl::string_view plain);

  net::Socket caller_;
  std::optional<ServerTls::Session> tls_;
  net::Socket server_;
  std::string to_caller_;
  std::string to_server_;

  bool trusted_ = false;
  size_t received_ = 0;
  int calls_ = 0;
  size_t to_next_frame_ = 24;  // The preface comes first.
  std::string frame_header_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_TUNNEL_H_
