// Plain values that choose a backend and set it up.

#ifndef STAYLINE_BACKEND_OPTIONS_H_
#define STAYLINE_BACKEND_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace stayline {

enum class Transport : uint8_t {
  kAuto,  // Shared memory with each peer that turns out to share it, TCP with the rest.
  kTcp,
};

// How peers reach this process.
struct NetworkOptions {
  // Default: $STAYLINE_TRANSPORT ("auto" or "tcp"), else kAuto.
  std::optional<Transport> transport = {};
  // The interface to listen on, by name or by address. Default: $STAYLINE_INTERFACE, else the one
  // that routes to `route_to`, else the first that is up and not loopback, else loopback.
  std::string interface = {};
  // A host:port on the network that peers are on, or a list of them. Default: $STAYLINE_LIGHTHOUSE.
  std::string route_to = {};
  // Whether TCP connections use TLS, with keys that follow from $STAYLINE_TOKEN. The same on all
  // ranks. Default: $STAYLINE_ENCRYPT ("1" or "0"), else whether there is a token.
  std::optional<bool> encrypt = {};
};

enum class BackendKind : uint8_t {
  kHost,  // Shared memory and TCP. GPU buffers pass through pinned host memory.
  kNccl,  // NCCL for GPU buffers. Host buffers go as in kHost.
};

struct BackendOptions {
  // The same on all ranks.
  BackendKind kind = BackendKind::kHost;
  // For all but NCCL's own connections, which its NCCL_* variables steer.
  NetworkOptions network = {};
  // The GPU that this process drives: one index, or none for that of the first GPU buffer that the
  // group is given. A buffer on any other is refused.
  std::vector<int> device_ids = {};
  // How long to wait for NCCL's abort, for a killed child to end, or for TCP to deliver a closing
  // group's last messages, before going on without it.
  absl::Duration abort_timeout = absl::Seconds(10);
};

}  // namespace stayline

#endif  // STAYLINE_BACKEND_OPTIONS_H_
