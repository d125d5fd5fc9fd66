#include "lighthouse/dashboard/http.h"

#include <fcntl.h>
#include <microhttpd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "base/cpu_limit.h"
#include "base/status.h"
#include "net/socket.h"

namespace stayline::lighthouse {

// All that the server's thread uses.
struct HttpState {
  HttpServer::Handler handler;
  bool over_tls = false;
  CpuLimit cpu_limit;
  // The sockets that are open and not yet shut down, by origin and oldest first.
  std::map<std::string, std::vector<int>> sockets;
  size_t socket_count = 0;
};

namespace {

constexpr size_t kMaxConnections = 256;
// libmicrohttpd stops accepting at its own limit, which counts those that are about to close.
constexpr intptr_t kMaxOpenConnections = 2 * kMaxConnections;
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
  // Or one caller could fill the thread's time with requests that it has sent ahead.
  MHD_add_response_header(response, "Connection", "close");
  const MHD_Result queued = MHD_queue_response(connection, reply.code, response);
  MHD_destroy_response(response);
  return queued;
}

int SocketOf(MHD_Connection* connection) {
  return MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

net::SocketAddress CallerOf(MHD_Connection* connection) {
  const sockaddr* from =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
  net::SocketAddress address = {.length = static_cast<socklen_t>(from->sa_family == AF_INET
                                                                     ? sizeof(sockaddr_in)
                                                                     : sizeof(sockaddr_in6))};
  std::memcpy(&address.storage, from, address.length);
  return address;
}

void Forget(HttpState& state, const std::string& origin, int socket) {
  const auto found = state.sockets.find(origin);
  if (found == state.sockets.end()) return;
  state.socket_count -= std::erase(found->second, socket);
  if (found->second.empty()) state.sockets.erase(found);
}

void OnConnection(void* argument, MHD_Connection* connection, void** /*context*/,
                  MHD_ConnectionNotificationCode what) {
  HttpState& state = *static_cast<HttpState*>(argument);
  state.cpu_limit.Enforce();
  const std::string origin = CallerOf(connection).Origin();
  if (what == MHD_CONNECTION_NOTIFY_CLOSED) return Forget(state, origin, SocketOf(connection));
  state.sockets[origin].push_back(SocketOf(connection));
  if (++state.socket_count <= kMaxConnections) return;
  const auto most = std::ranges::max_element(state.sockets, {},
                                             [](const auto& entry) { return entry.second.size(); });
  shutdown(most->second.front(), SHUT_RDWR);
  Forget(state, most->first, most->second.front());
}

std::string HeaderOf(MHD_Connection* connection, const char* name) {
  const char* value = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
  return value == nullptr ? "" : value;
}

// Called for a request's headers, for each piece of its body, and at its end.
MHD_Result OnRequest(void* argument, MHD_Connection* connection, const char* path,
                     const char* method, const char* /*version*/, const char* /*body*/,
                     size_t* body_size, void** begun) {
  HttpState& state = *static_cast<HttpState*>(argument);
  state.cpu_limit.Enforce();
  if (std::exchange(*begun, connection) == nullptr || std::exchange(*body_size, 0) > 0) {
    return MHD_YES;
  }
  HttpRequest request = {.method = method,
                         .path = path,
                         .authorization = HeaderOf(connection, "Authorization"),
                         .host = HeaderOf(connection, "Host"),
                         .over_tls = state.over_tls,
                         .from_this_host = CallerOf(connection).is_loopback()};
  MHD_get_connection_values_n(connection, MHD_GET_ARGUMENT_KIND, TakeArgument, &request);
  return Send(connection, state.handler(request));
}

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const net::HostPort& bind,
                                                              const net::Tls& tls,
                                                              Handler handler) {
  ASSIGN_OR_RETURN(const net::SocketAddress wanted, net::SocketAddress::Resolve(bind));
  ASSIGN_OR_RETURN(const net::Socket socket, net::Socket::Listen(wanted));
  ASSIGN_OR_RETURN(const net::SocketAddress bound, net::SocketAddress::OfSocket(socket.fd()));

  std::unique_ptr<HttpServer> server(new HttpServer);
  server->state_->handler = std::move(handler);
  server->tls_ = tls;
  const bool secure = !tls.cert.empty();
  server->state_->over_tls = secure;
  const net::HostPort address = {.host = bind.host, .port = bound.ToHostPort().port};
  server->url_ = absl::StrCat(secure ? "https://" : "http://", address.ToString(), "/");

  std::array<MHD_OptionItem, 7> options = {{
      {MHD_OPTION_LISTEN_SOCKET, fcntl(socket.fd(), F_DUPFD_CLOEXEC, 0), nullptr},
      {MHD_OPTION_CONNECTION_LIMIT, kMaxOpenConnections, nullptr},
      {MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds, nullptr},
      {MHD_OPTION_NOTIFY_CONNECTION, reinterpret_cast<intptr_t>(OnConnection),
       server->state_.get()},
      {secure ? MHD_OPTION_HTTPS_MEM_CERT : MHD_OPTION_END, 0, server->tls_.cert.data()},
      {MHD_OPTION_HTTPS_MEM_KEY, 0, server->tls_.key.data()},
      {MHD_OPTION_END, 0, nullptr},
  }};
  const unsigned flags =
      MHD_USE_EPOLL_INTERNAL_THREAD | MHD_USE_ITC | (secure ? MHD_USE_TLS : MHD_NO_FLAG);
  server->daemon_ = MHD_start_daemon(flags, 0, nullptr, nullptr, OnRequest, server->state_.get(),
                                     MHD_OPTION_ARRAY, options.data(), MHD_OPTION_END);
  if (server->daemon_ == nullptr) return Error(kExhausted, "cannot serve ", server->url_);
  return server;
}

HttpServer::HttpServer() : state_(std::make_unique<HttpState>()) {}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

}  // namespace stayline::lighthouse
