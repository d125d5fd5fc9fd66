// A job's lighthouses, from the list that the user has typed.

#ifndef STAYLINE_CLIENT_ENDPOINTS_H_
#define STAYLINE_CLIENT_ENDPOINTS_H_

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

#include "client/endpoint.h"

namespace stayline::client {

// A replica has a connection and two threads for each.
inline constexpr size_t kMaxLighthouses = 8;

// At least one, in the list's order, and none twice.
absl::StatusOr<std::vector<Endpoint>> ParseEndpoints(absl::string_view list);

// "a:1,b:1".
std::string AddressesOf(const std::vector<Endpoint>& lighthouses);

}  // namespace stayline::client

#endif  // STAYLINE_CLIENT_ENDPOINTS_H_
