// Connects every pair of ranks: each calls the ranks below it and answers those above.

#ifndef STAYLINE_BACKENDS_HOST_CONNECT_H_
#define STAYLINE_BACKENDS_HOST_CONNECT_H_

#include <cstddef>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"

#include "backends/host/channel.h"
#include "group/roster.h"
#include "net/listener.h"
#include "stayline/process_group.h"

namespace stayline::host {

struct Connections {
  std::vector<std::unique_ptr<Channel>> channels;  // By rank; null for this one.
  // The most that an algorithm may Peek at once. All ranks have the same.
  size_t chunk_bytes = 0;
};

absl::StatusOr<Connections> ConnectAll(net::Listener& listener, const Roster& roster,
                                       const ConfigureOptions& options);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CONNECT_H_
