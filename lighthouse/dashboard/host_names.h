// Guards a dashboard that has no token against DNS rebinding, in which a site points its own name
// at the lighthouse so that a browser lets its page read the replies. The Host header gives that
// away.

#ifndef STAYLINE_LIGHTHOUSE_DASHBOARD_HOST_NAMES_H_
#define STAYLINE_LIGHTHOUSE_DASHBOARD_HOST_NAMES_H_

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

#include "net/address.h"

namespace stayline::lighthouse {

// The names that no site on the internet can own, and those that are known to be this host's.
class HostNames {
 public:
  // `further` are the values of --http_host.
  static absl::StatusOr<HostNames> Create(const net::HostPort& bind,
                                          const std::vector<std::string>& further);

  // `header` may have a port. A request with none is not a browser's.
  bool Has(absl::string_view header) const;

 private:
  std::set<std::string> names_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_DASHBOARD_HOST_NAMES_H_
