#include "client/endpoints.h"

#include <set>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::client {

absl::StatusOr<std::vector<Endpoint>> ParseEndpoints(absl::string_view list) {
  std::vector<Endpoint> lighthouses;
  std::set<std::string> seen;
  for (const std::string& entry : net::SplitAddresses(list)) {
    ASSIGN_OR_RETURN(Endpoint lighthouse, Endpoint::Of(entry));
    if (!seen.insert(absl::AsciiStrToLower(lighthouse.address.ToString())).second) continue;
    lighthouses.push_back(std::move(lighthouse));
  }
  if (lighthouses.empty()) {
    return Error(kBadArgument, "the list of lighthouses, '", Printable(list, kMaxNameBytes),
                 "', has no host:port in it");
  }
  if (lighthouses.size() > kMaxLighthouses) {
    return Error(kBadArgument, "the list has ", lighthouses.size(), " lighthouses; the limit is ",
                 kMaxLighthouses);
  }
  return lighthouses;
}

std::string AddressesOf(const std::vector<Endpoint>& lighthouses) {
  return absl::StrJoin(lighthouses, ",", [](std::string* out, const Endpoint& lighthouse) {
    *out += lighthouse.address.ToString();
  });
}

}  // namespace stayline::client
