// A forked child, such as a data loader's worker, inherits its parent's sockets. If it kept
// them, peers would not see them close when the parent dies, and new calls would ring for ever.

#ifndef STAYLINE_NET_FORKS_H_
#define STAYLINE_NET_FORKS_H_

#include "absl/functional/function_ref.h"

#include "net/address.h"

namespace stayline::net {

// In children that are forked from now on, `fd` refers to /dev/null.
void KeepFromForks(int fd);

// The same, for the connections of another library: those whose other end `matches`.
void KeepFromForks(absl::FunctionRef<bool(const HostPort&)> matches);

}  // namespace stayline::net

#endif  // STAYLINE_NET_FORKS_H_
