// Network addresses: as people type them, and as sockets take them.

#ifndef STAYLINE_NET_ADDRESS_H_
#define STAYLINE_NET_ADDRESS_H_

#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace stayline::net {

inline constexpr const char* kDefaultLighthouse = "127.0.0.1:29510";

struct HostPort {
  std::string host;  // A name or a numeric address, without brackets.
  uint16_t port = 0;

  // Accepts "host:port", "[::1]:port" and "http://host:port/" or https, with stray white space.
  static absl::StatusOr<HostPort> Parse(absl::string_view text);
  std::string ToString() const;
};

// The entries of a list with commas or white space between them, as they were typed.
std::vector<std::string> SplitAddresses(absl::string_view list);

struct SocketAddress {
  sockaddr_storage storage = {};
  socklen_t length = sizeof(sockaddr_storage);

  // Looks the host up, and takes its first address.
  static absl::StatusOr<SocketAddress> Resolve(const HostPort& address);
  // All of its addresses, of which there is at least one.
  static absl::StatusOr<std::vector<SocketAddress>> ResolveAll(const HostPort& address);
  // A name in Linux's abstract namespace, which leaves no file behind.
  static SocketAddress Local(absl::string_view name);
  // The address that `socket` is bound to.
  static absl::StatusOr<SocketAddress> OfSocket(int socket);
  // The address that it is connected to.
  static absl::StatusOr<SocketAddress> OfPeer(int socket);

  // For IPv4 and IPv6 addresses.
  HostPort ToHostPort() const;
  bool is_loopback() const;
  void set_port(uint16_t port);
  // Bytes that are the same for all addresses that one party may easily have: an IPv4 address, or
  // the first half of an IPv6 one.
  std::string Origin() const;

  int family() const { return storage.ss_family; }
  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

}  // namespace stayline::net

#endif  // STAYLINE_NET_ADDRESS_H_
