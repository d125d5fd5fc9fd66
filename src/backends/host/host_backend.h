#ifndef STAYLINE_BACKENDS_HOST_HOST_BACKEND_H_
#define STAYLINE_BACKENDS_HOST_HOST_BACKEND_H_

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

#include "group/backend.h"
#include "stayline/backend_options.h"

namespace stayline::host {

enum class Traffic : uint8_t {
  kAll,
  kCollectivesOnly,  // Saves a second connection to each peer.
};

// The backend for host memory: shared memory between ranks that can share it, TCP otherwise.
absl::StatusOr<std::unique_ptr<Backend>> CreateBackend(const NetworkOptions& options,
                                                       Traffic traffic);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_HOST_BACKEND_H_
