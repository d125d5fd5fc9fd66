#include "lighthouse/dashboard/host_names.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::lighthouse {
namespace {

// None of these is a domain of the public DNS.
constexpr std::array kPrivateSuffixes = {".localhost", ".local", ".internal", ".svc", ".home.arpa"};

// The host of "host" or "host:port", in one spelling.
absl::StatusOr<std::string> HostIn(absl::string_view text) {
  absl::StatusOr<net::HostPort> parsed = net::HostPort::Parse(text);
  if (!parsed.ok()) parsed = net::HostPort::Parse(absl::StrCat(absl::StripSuffix(text, "/"), ":0"));
  RETURN_IF_ERROR(parsed.status());
  return absl::AsciiStrToLower(absl::StripSuffix(parsed->host, "."));
}

// As `hostname` and `hostname --fqdn` print it.
std::vector<std::string> NamesOfThisHost() {
  std::array<char, NI_MAXHOST> name = {};
  gethostname(name.data(), name.size() - 1);
  std::vector<std::string> names = {name.data()};
  const addrinfo hints = {.ai_flags = AI_CANONNAME};
  addrinfo* found = nullptr;
  if (getaddrinfo(name.data(), nullptr, &hints, &found) != 0) return names;
  if (found->ai_canonname != nullptr) names.emplace_back(found->ai_canonname);
  freeaddrinfo(found);
  return names;
}

}  // namespace

absl::StatusOr<HostNames> HostNames::Create(const net::HostPort& bind,
                                            const std::vector<std::string>& further) {
  HostNames all;
  all.names_.insert(absl::AsciiStrToLower(absl::StripSuffix(bind.host, ".")));
  for (const std::string& name : NamesOfThisHost()) all.names_.insert(absl::AsciiStrToLower(name));
  for (const std::string& text : further) {
    const absl::StatusOr<std::string> name = HostIn(text);
    if (!name.ok()) {
      return Error(kBadArgument, "--http_host is '", Printable(text, kMaxNameBytes),
                   "', which is not a name such as head.example.com");
    }
    all.names_.insert(*name);
  }
  return all;
}

bool HostNames::Has(absl::string_view header) const {
  if (header.empty()) return true;
  const absl::StatusOr<std::string> name = HostIn(header);
  if (!name.ok()) return false;
  in6_addr number = {};
  const auto ends_name = [&name](const char* suffix) { return absl::EndsWith(*name, suffix); };
  return names_.contains(*name) || !absl::StrContains(*name, '.') ||
         inet_pton(AF_INET, name->c_str(), &number) == 1 ||
         inet_pton(AF_INET6, name->c_str(), &number) == 1 ||
         std::ranges::any_of(kPrivateSuffixes, ends_name);
}

}  // namespace stayline::lighthouse
