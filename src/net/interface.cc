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

}  // namespace

absl::StatusOr<SocketAddress> ChooseAddress(const NetworkOptions& options) {
  const std::string wanted = Setting(options.interface, kInterfaceVariable);
  const std::string destination = Setting(options.route_to, kLighthouseVariable);
  if (wanted.empty() && !destination.empty()) {
    absl::StatusOr<SocketAddress> source = RouteTo(destination);
    RETURN_IF_ERROR(Annotate(source.status(), "no route to the lighthouse"));
    return source;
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
