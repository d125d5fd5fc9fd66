// The first half of each Configure, for both backends and for the Manager's votes: from handles to
// the lanes on which connections will arrive.

#ifndef STAYLINE_BACKENDS_HOST_CONNECTOR_H_
#define STAYLINE_BACKENDS_HOST_CONNECTOR_H_

#include <array>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "backends/host/link_pool.h"
#include "backends/host/topology.h"
#include "group/communicator.h"
#include "stayline/process_group.h"

namespace stayline::host {

// ConfigureOptions that have been checked.
struct Configuration {
  // `own_handle` is that of this rank's listener.
  static absl::StatusOr<Configuration> Check(const ConfigureOptions& options,
                                             const std::string& own_handle);

  std::shared_ptr<CommunicatorState> comm_state;
  std::shared_ptr<const Members> members;
  Topology topology;
  // These bound the rest of Configure.
  absl::Time deadline;
  std::stop_token cancel;
};

// What a communicator is made from.
struct Connections {
  // Joins the lanes up to `last`.
  static absl::StatusOr<Connections> Join(LinkPool& pool, Configuration configuration, Lane last,
                                          const SocketObserver& on_lent = {});

  Configuration configuration;
  std::array<std::unique_ptr<Links>, kLanes> lanes = {};
};

// Checks `options`, and has `open` make a communicator of them.
absl::StatusOr<std::unique_ptr<Communicator>> Connect(
    const ConfigureOptions& options, const std::string& own_handle,
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<Communicator>>(Configuration)> open);

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CONNECTOR_H_
