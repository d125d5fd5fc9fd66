#include "net/address.h"

#include <netdb.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstddef>
#include <cstring>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::net {
namespace {

bool IsHost(absl::string_view host) {
  for (const char letter : host) {
    if (!absl::ascii_isalnum(letter) && !absl::StrContains(".-_:%", letter)) return false;
  }
  return !host.empty();
}

}  // namespace

absl::StatusOr<HostPort> HostPort::Parse(absl::string_view text) {
  const auto bad = [text](absl::string_view why) {
    return Error(kBadArgument, "'", Printable(text, kMaxNameBytes), "' is not host:port: ", why);
  };
  absl::string_view rest = absl::StripAsciiWhitespace(text);
  for (const absl::string_view scheme : {"http://", "https://"}) {
    if (absl::StartsWithIgnoreCase(rest, scheme)) rest.remove_prefix(scheme.size());
  }
  rest = absl::StripSuffix(rest, "/");
  if (absl::StrContains(rest, "://")) return bad("the schemes allowed are http:// and https://");
  const size_t colon = rest.rfind(':');
  if (colon == absl::string_view::npos || absl::EndsWith(rest, "]")) return bad("it has no port");

  absl::string_view host = absl::StripAsciiWhitespace(rest.substr(0, colon));
  if (absl::StartsWith(host, "[") && absl::EndsWith(host, "]")) {
    host = host.substr(1, host.size() - 2);
  } else if (absl::StrContains(host, ':')) {
    return bad("an IPv6 address goes in brackets, as in [::1]:29510");
  }
  if (!IsHost(host)) return bad("the host is missing or malformed");

  uint32_t port = 0;
  if (!absl::SimpleAtoi(rest.substr(colon + 1), &port) ||
      port > std::numeric_limits<uint16_t>::max()) {
    return bad("the port must be a number up to 65535");
  }
  return HostPort{.host = std::string(host), .port = static_cast<uint16_t>(port)};
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

std::vector<std::string> SplitAddresses(absl::string_view list) {
  std::vector<std::string> entries;
  for (const absl::string_view part : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    // One address may have stray spaces too, as in "host : 29510".
    if (HostPort::Parse(part).ok()) {
      entries.emplace_back(absl::StripAsciiWhitespace(part));
      continue;
    }
    for (const absl::string_view word :
         absl::StrSplit(part, absl::ByAnyChar(" \t\r\n"), absl::SkipEmpty())) {
      entries.emplace_back(word);
    }
  }
  return entries;
}

absl::StatusOr<SocketAddress> SocketAddress::Resolve(const HostPort& address) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> all, ResolveAll(address));
  return all.front();
}

absl::StatusOr<std::vector<SocketAddress>> SocketAddress::ResolveAll(const HostPort& address) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &found);
  if (error != 0) {
    return Error(kPeerLost, "cannot resolve '", address.host, "': ", gai_strerror(error));
  }
  std::vector<SocketAddress> all;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    all.push_back({.length = entry->ai_addrlen});
    std::memcpy(&all.back().storage, entry->ai_addr, entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return all;
}

SocketAddress SocketAddress::Local(absl::string_view name) {
  sockaddr_un local = {.sun_family = AF_UNIX};
  const size_t copied = name.copy(&local.sun_path[1], sizeof(local.sun_path) - 1);
  SocketAddress result = {.length =
                              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied)};
  std::memcpy(&result.storage, &local, sizeof(local));
  return result;
}

absl::StatusOr<SocketAddress> SocketAddress::OfSocket(int socket) {
  SocketAddress result;
  if (getsockname(socket, result.get(), &result.length) != 0) {
    return ErrnoError("getsockname", errno);
  }
  return result;
}

absl::StatusOr<SocketAddress> SocketAddress::OfPeer(int socket) {
  SocketAddress result;
  if (getpeername(socket, result.get(), &result.length) != 0) {
    return ErrnoError("getpeername", errno);
  }
  return result;
}

void SocketAddress::set_port(uint16_t port) {
  reinterpret_cast<sockaddr_in*>(&storage)->sin_port = htons(port);
}

std::string SocketAddress::Origin() const {
  if (family() == AF_INET) {
    const in_addr& v4 = reinterpret_cast<const sockaddr_in*>(&storage)->sin_addr;
    return {reinterpret_cast<const char*>(&v4), sizeof(v4)};
  }
  const in6_addr& v6 = reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_addr;
  const std::string bytes(reinterpret_cast<const char*>(&v6), sizeof(v6));
  return IN6_IS_ADDR_V4MAPPED(&v6) ? bytes.substr(12) : bytes.substr(0, 8);
}

bool SocketAddress::is_loopback() const {
  if (family() == AF_INET6) {
    const in6_addr& v6 = reinterpret_cast<const sockaddr_in6*>(&storage)->sin6_addr;
    return IN6_IS_ADDR_LOOPBACK(&v6) ||
           (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
  }
  const uint32_t address = ntohl(reinterpret_cast<const sockaddr_in*>(&storage)->sin_addr.s_addr);
  return address >> 24 == IN_LOOPBACKNET;
}

HostPort SocketAddress::ToHostPort() const {
  std::array<char, NI_MAXHOST> host = {};
  getnameinfo(get(), length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  // The port lies at the same place in both families.
  return {.host = host.data(),
          .port = ntohs(reinterpret_cast<const sockaddr_in*>(&storage)->sin_port)};
}

}  // namespace stayline::net
