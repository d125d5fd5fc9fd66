// The joiner's side of a heal, under Restoration. For the training thread; it starts one of its own
// for each source.

#ifndef STAYLINE_HEAL_PULL_H_
#define STAYLINE_HEAL_PULL_H_

#include <cstddef>
#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "heal/progress.h"
#include "heal/snapshot.h"
#include "heal/transfer.h"
#include "net/handshake.h"
#include "net/socket.h"
#include "stayline/backend_options.h"

namespace stayline::heal {

struct PullOptions {
  struct Peer {
    ReplicaName name;
    std::string handle;
    Rank rank = {};
  };

  std::vector<Peer> sources;  // At least one.
  QuorumId quorum;
  Version version;
  net::CallOptions call = {};
  // Large buffers come over this from the first source, where both ends have them on a GPU.
  std::optional<GpuLink> gpu_link = {};
  absl::Duration timeout;  // Counts time without progress.
  std::stop_token stop;
  std::function<void()> on_progress = [] {};  // After each chunk, on several threads.
  // Once `stop` is stopped, a transfer goes on from each source until that is silent for this long.
  std::function<absl::Duration()> grace = absl::ZeroDuration;
};

// A joiner's connections to the sources of a version.
class Pull {
 public:
  // Fetches each source's manifest, and checks that all describe the version that was asked for.
  static absl::StatusOr<Pull> Open(PullOptions options);

  // Metadata, and buffers that may differ between replicas, are those of the first source.
  const Snapshot& manifest() const { return manifest_; }

  // Fills `targets`, which are shaped like manifest().Buffers(), from all sources at once. Each
  // takes the next chunk when it has delivered one, so a slow source holds up little. If one is
  // lost the others make up for it, except for the buffers that only the first has.
  //
  // `progress` has begun with manifest(), and is kept up to date. Chunks that it already has are
  // moved only if the target's checksum differs from a source's.
  absl::Status Into(const std::vector<StateBuffer>& targets, Progress& progress) const;

 private:
  Pull() = default;

  PullOptions options_;
  std::vector<net::Socket> sockets_;  // One for each source.
  Snapshot manifest_;
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_PULL_H_
