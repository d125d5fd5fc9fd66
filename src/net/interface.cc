#include "net/interface.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

#include "base/environment.h"
#include "base/fd.h"
#include "base/status.h"
#include "base/text.h"

namespace stayline::net {
namespace {

struct Interface {
  std::string name;
  SocketAddress address;
  bool loopback = false;
};

// Every usable address of every interface that is up: loopback last, and IPv4 before IPv6.
absl::StatusOr<std::vector<Interface>> ListInterfaces() {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return ErrnoError("listing network interfaces", errno);
  std::vector<Interface> usable;
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_RUNNING) == 0) continue;
    SocketAddress address;
    if (entry->ifa_addr->sa_family == AF_INET) {
      address.length = sizeof(sockaddr_in);
    } else if (entry->ifa_addr->sa_family == AF_INET6 &&
               reinterpret_cast<const sockaddr_in6*>(entry->ifa_addr)->sin6_scope_id == 0) {
      address.length = sizeof(sockaddr_in6);
    } else {
      continue;
    }
    std::memcpy(&address.storage, entry->ifa_addr, address.length);
    usable.push_back({entry->ifa_name, address, (entry->ifa_flags & IFF_LOOPBACK) != 0});
  }
  freeifaddrs(all);
  std::ranges::stable_sort(usable, {}, [](const Interface& interface) {
    return std::tuple(interface.loopback, interface.address.family());
  });
  return usable;
}

absl::StatusOr<SocketAddress> RouteTo(const std::string& destination) {
  ASSIGN_OR_RETURN(const HostPort parsed, HostPort::Parse(destination));
  ASSIGN_OR_RETURN(const SocketAddress remote, SocketAddress::Resolve(parsed));
  // Connecting a datagram socket only consults the routing table.
  const Fd probe(socket(remote.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!probe.valid() || connect(probe.get(), remote.get(), remote.length) != 0) {
    return ErrnoError(parsed.ToString(), errno);
  }
  ASSIGN_OR_RETURN(const SocketAddress source, SocketAddress::OfSocket(probe.get()));
  return SocketAddress::Resolve({.host = source.ToHostPort().host});
}

// Entries that have no route are passed over. So is one on loopback, if another is not: peers on
// other hosts may be using that.
absl::StatusOr<SocketAddress> RouteToAny(const std::vector<std::string>& destinations) {
  absl::StatusOr<SocketAddress> best = RouteTo(destinations[0]);
  for (size_t i = 1; i < destinations.size() && (!best.ok() || best->is_loopback()); ++i) {
    const absl::StatusOr<SocketAddress> source = RouteTo(destinations[i]);
    if (source.ok() && (!best.ok() || !source->is_loopback())) best = source;
  }
  return best;
}

// Debian lists a host's own name as 127.0.1.1. So on the lighthouse's host, the name by which all
// hosts know it leads to loopback, where their replicas would find nobody.
bool MayServeOtherHosts(const std::string& destination) {
  const absl::StatusOr<HostPort> given = HostPort::Parse(destination);
  if (!given.ok() || absl::StrContains(absl::AsciiStrToLower(given->host), "localhost"))
    return false;
  const absl::StatusOr<SocketAddress> resolved = SocketAddress::Resolve(*given);
  return resolved.ok() && resolved->ToHostPort().host != given->host;
}

}  // namespace

absl::StatusOr<SocketAddress> ChooseAddress(const NetworkOptions& options) {
  const std::string wanted = Setting(options.interface, kInterfaceVariable);
  const std::vector<std::string> destinations =
      SplitAddresses(Setting(options.route_to, kLighthouseVariable));
  if (wanted.empty() && !destinations.empty()) {
    absl::StatusOr<SocketAddress> source = RouteToAny(destinations);
    RETURN_IF_ERROR(Annotate(source.status(), "no route to the lighthouse"));
    // With no token, nothing is opened to other hosts on a guess.
    if (!source->is_loopback() || Environment(kTokenVariable).empty() ||
        std::ranges::none_of(destinations, MayServeOtherHosts)) {
      return source;
    }
  }

  ASSIGN_OR_RETURN(const std::vector<Interface> interfaces, ListInterfaces());
  std::vector<std::string> choices;
  for (const Interface& interface : interfaces) {
    const std::string host = interface.address.ToHostPort().host;
    if (wanted.empty() || wanted == interface.name || wanted == host) return interface.address;
    choices.push_back(absl::StrCat(interface.name, " (", host, ")"));
  }
  return Error(kBadArgument, "no network interface '", Printable(wanted, kMaxNameBytes),
               "' is up (see ", kInterfaceVariable, "); this host has ", JoinNames(choices));
}

std::string HostName() {
  utsname names = {};
  uname(&names);
  return &names.nodename[0];
}

absl::StatusOr<Transport> ChooseTransport(const NetworkOptions& options) {
  if (options.transport.has_value()) return *options.transport;
  const std::string text = absl::AsciiStrToLower(Environment(kTransportVariable));
  if (text.empty() || text == "auto") return Transport::kAuto;
  if (text == "tcp") return Transport::kTcp;
  return Error(kBadArgument, kTransportVariable, " is '", Printable(text, kMaxNameBytes),
               "'; expected auto or tcp");
}

}  // namespace stayline::net
