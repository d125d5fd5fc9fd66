#include "lighthouse/dashboard/http.h"

#include <fcntl.h>
#include <microhttpd.h>

#include <array>
#include <utility>

#include "base/status.h"
#include "net/socket.h"

namespace stayline::lighthouse {
namespace {

constexpr intptr_t kMaxConnections = 512;
constexpr intptr_t kIdleSeconds = 10;

MHD_Result TakeArgument(void* request, MHD_ValueKind /*kind*/, const char* key, size_t key_size,
                        const char* value, size_t value_size) {
  static_cast<HttpRequest*>(request)->query.emplace(
      std::string(key, key_size), value == nullptr ? "" : std::string(value, value_size));
  return MHD_YES;
}

MHD_Result Send(MHD_Connection* connection, HttpReply reply) {
  MHD_Response* response =
      MHD_create_response_from_buffer(reply.body.size(), reply.body.data(), MHD_RESPMEM_MUST_COPY);
  if (response == nullptr) return MHD_NO;
  for (const auto& [name, value] : reply.headers) {
    MHD_add_response_header(response, name.c_str(), value.c_str());
  }
  const MHD_Result queued = MHD_queue_response(connection, reply.code, response);
  MHD_destroy_response(response);
  return queued;
}

// Called for a request's headers, for each piece of its body, and at its end.
MHD_Result OnRequest(void* handler, MHD_Connection* connection, const char* path,
                     const char* method, const char* /*version*/, const char* /*body*/,
                     size_t* body_size, void** begun) {
  if (std::exchange(*begun, connection) == nullptr || std::exchange(*body_size, 0) > 0) {
    return MHD_YES;
  }
  HttpRequest request = {.method = method, .path = path};
  MHD_get_connection_values_n(connection, MHD_GET_ARGUMENT_KIND, TakeArgument, &request);
  const char* header = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Authorization");
  if (header != nullptr) request.authorization = header;
  return Send(connection, (*static_cast<HttpServer::Handler*>(handler))(request));
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const net::HostPort& bind,
                                                              const net::Tls& tls,
                                                              Handler handler) {
  ASSIGN_OR_RETURN(const net::SocketAddress wanted, net::SocketAddress::Resolve(bind));
  ASSIGN_OR_RETURN(const net::Socket socket, net::Socket::Listen(wanted));
  ASSIGN_OR_RETURN(const net::SocketAddress bound, net::SocketAddress::OfSocket(socket.fd()));

  std::unique_ptr<HttpServer> server(new HttpServer);
  server->handler_ = std::move(handler);
  server->tls_ = tls;
  const bool secure = !tls.cert.empty();
  const net::HostPort address = {.host = bind.host, .port = bound.ToHostPort().port};
  server->url_ = absl::StrCat(secure ? "https://" : "http://", address.ToString(), "/");

  std::array<MHD_OptionItem, 6> options = {{
      {MHD_OPTION_LISTEN_SOCKET, fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0), nullptr},
      {MHD_OPTION_CONNECTION_LIMIT, kMaxConnections, nullptr},
      {MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, nullptr},
      {secure ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, server->tls_.cert.data()},
      {MHD_OPTION_HTTPS_MEM_KEY, 0, server->tls_.key.data()},
      {MHD_OPTION_END, 0, nullptr},
  }};
  const unsigned flags =
      MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_ITC | (secure ? MHD_USE_TLS : MHD_NO_FLAG);
  server->daemon_ = MHD_start_daemon(flags, 0, nullptr, nullptr, OnRequest, &server->handler_,
                                     MHD_OPTION_ARRAY, options.data(), MHD_OPTION_END);
  if (server->daemon_ == nullptr) return Error(kExhausted, "cannot serve ", server->url_);
  return server;
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace stayline::lighthouse
