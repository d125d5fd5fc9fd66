// Plain values that choose a backend and set it up.

#ifndef STAYLINE_BACKEND_OPTIONS_H_
#define STAYLINE_BACKEND_OPTIONS_H_

#include <cstdint>
#include <optional>
#include <string>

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
  // A host:port on the network that peers are on. Default: $STAYLINE_LIGHTHOUSE.
  std::string route_to = {};
};

enum class BackendKind : uint8_t {
  kHost,  // Host memory, over shared memory and TCP.
};

struct BackendOptions {
  BackendKind kind = BackendKind::kHost;
  NetworkOptions network = {};
};

}  // namespace stayline

#endif  // STAYLINE_BACKEND_OPTIONS_H_
