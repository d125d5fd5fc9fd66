// Tells a connection that the network has broken from one that the peer has ended.

#ifndef STAYLINE_NET_LINK_ERROR_H_
#define STAYLINE_NET_LINK_ERROR_H_

#include "absl/status/status.h"

namespace stayline::net {

// Whether an errno says that the peer cannot be reached.
bool IsLinkError(int number);

// The status for the errno of a send or a receive, and the same question of that.
absl::Status TransferError(int number);
bool IsLinkError(const absl::Status& status);

}  // namespace stayline::net

#endif  // STAYLINE_NET_LINK_ERROR_H_
