// Runs sends and receives. They have their own channels and their own thread, so that they and the
// collectives never hold each other up.

#ifndef STAYLINE_BACKENDS_HOST_P2P_ENGINE_H_
#define STAYLINE_BACKENDS_HOST_P2P_ENGINE_H_

#include <functional>
#include <map>
#include <memory>
#include <stop_token>
#include <thread>
#include <vector>

#include "backends/host/links.h"
#include "backends/host/peer_messages.h"
#include "base/mutex.h"
#include "group/communicator_state.h"

namespace stayline::host {

// Thread-safe.
class P2pEngine {
 public:
  // `comm_state` outlives the P2P engine. Once it fails the channels are closed, and all transfers
  // fail.
  P2pEngine(const CommunicatorState& comm_state, std::unique_ptr<Links> links);
  // Returns when all transfers have ended. The communicator must have failed, unless there were
  // none.
  ~P2pEngine();

  void Post(Transfer transfer);

 private:
  void Shutdown();
  void Serve();
  // Takes what has been posted, and the channels that have arrived. Returns false if it is time to
  // stop.
  bool TakeNews();
  // Asks for the channel to `rank`, the first time.
  PeerMessages& Peer(Rank rank);
  bool Advance();
  // Gives each receive from any peer to the first that has a message for it, if one does.
  bool Assign();
  absl::Status Check(Rank peer, const Transfer& urgent) const;
  absl::Status CheckUnassigned(const Transfer& receive) const;
  // Sleeps until something may move, or fails if some transfer never will.
  absl::Status Sleep();
  // Whether to take in messages that nobody has asked for, as the price of getting on.
  bool NeedsRoom(const PeerMessages& peer) const;

  const Roster& roster_;
  const std::unique_ptr<Links> links_;

  // The serving thread's.
  std::map<Rank, PeerMessages> peers_;
  Transfers unassigned_;  // Receives from any peer.
  Transfers done_;
  absl::Status error_;
  bool sending_ = false;

  Mutex mutex_;
  std::vector<std::unique_ptr<Channel>> channels_ ABSL_GUARDED_BY(mutex_);
  Transfers posted_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;  // Started by the first Post, under the lock.

  const std::stop_callback<std::function<void()>> on_failure_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_P2P_ENGINE_H_
