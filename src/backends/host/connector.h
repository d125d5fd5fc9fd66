// The first half of each Configure, for both backends and for the Manager's votes: from handles to
// connections.

#ifndef STAYLINE_BACKENDS_HOST_CONNECTOR_H_
#define STAYLINE_BACKENDS_HOST_CONNECTOR_H_

#include <memory>
#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "backends/host/lane.h"
#include "group/communicator.h"
#include "net/listener.h"
#include "stayline/backend_options.h"
#include "stayline/process_group.h"

namespace stayline::host {

// Each kind of traffic has its own connection to each peer, so that none holds up another.
enum Lane : uint8_t { kCollectiveLane, kMessageLane, kSignalLane };

// What a communicator is made from.
struct Connections {
  std::shared_ptr<CommunicatorState> comm_state;
  std::vector<PeerSockets> lanes;  // By Lane.
  // These bound the rest of Configure.
  absl::Time deadline;
  std::stop_token cancel;
};

// What outlasts a group's communicators: the listener behind its handle.
class Connector {
 public:
  // Its communicators get the lanes up to `last`.
  static absl::StatusOr<Connector> Open(const NetworkOptions& network, BackendKind backend,
                                        Lane last);

  const std::string& handle() const { return listener_.handle(); }
  BackendKind backend() const { return backend_; }

  // Connects to all ranks, and has `open` make a communicator of that. One thread at a time.
  using Opener = absl::FunctionRef<absl::StatusOr<std::unique_ptr<Communicator>>(Connections)>;
  absl::StatusOr<std::unique_ptr<Communicator>> Connect(const ConfigureOptions& options,
                                                        Opener open);

 private:
  Connector(net::Listener listener, BackendKind backend, Lane last)
      : listener_(std::move(listener)), backend_(backend), last_(last) {}

  absl::StatusOr<Connections> Dial(const ConfigureOptions& options);
  absl::Status CheckHandle(const std::string& handle) const;

  net::Listener listener_;
  BackendKind backend_;
  Lane last_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CONNECTOR_H_
