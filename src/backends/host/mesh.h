// The progress engine of collectives: moves bytes to and from many peers at once, whatever carries
// them. It asks for the channel to a peer when it first has something to move.

#ifndef STAYLINE_BACKENDS_HOST_MESH_H_
#define STAYLINE_BACKENDS_HOST_MESH_H_

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/host/channel.h"
#include "backends/host/links.h"
#include "group/roster.h"

namespace stayline::host {

// An algorithm reads as a plain sequence: it queues sends and receives, and now and then waits in
// Collect or Flush, which advance all queues. What one rank sends to another must be what that one
// receives or collects, in the same order.
//
// For one thread at a time, except for Wake and Shutdown. After an error every wait returns it.
class Mesh {
 public:
  // `roster` outlives the mesh.
  Mesh(const Roster& roster, std::unique_ptr<Links> links);
  ~Mesh() { Close(); }

  const Roster& roster() const { return roster_; }
  // Null until there is a channel to `peer`, and after Close.
  std::shared_ptr<const net::Socket> socket(Rank peer) const;
  // The longest of any channel so far.
  uint32_t round_trip_us() const { return round_trip_us_; }

  // Starts an operation. A `brief` one may outlast Shutdown.
  void Begin(absl::Time now, absl::Duration timeout, bool brief);
  // All ranks are known to have begun it.
  void MarkArrived() { arrived_ = configured_ = true; }
  absl::Time deadline() const { return deadline_; }
  absl::Duration timeout() const { return timeout_; }

  // The memory is in use until Flush returns, or any wait fails.
  void Send(Rank to, Bytes bytes);
  void Receive(Rank from, MutableBytes bytes);

  // Waits for the receives queued for the peers `from`, and then for `size` bytes from each: at
  // most kChunkBytes, and sent as Channel::Peek requires. Until Release, part() points to them.
  absl::Status Collect(std::span<const Rank> from, size_t size);
  const std::byte* part(Rank from) const { return peers_[from].part; }
  void Release();

  // Waits until all that is queued has been sent and received.
  absl::Status Flush();

  // For a caller that listens to several peers, and keeps the deadline itself. Waits until one of
  // them has no more receives queued, or for `until`, or for Wake.
  absl::Status AwaitAnyReceive(absl::Time until);
  bool receiving(Rank from) const { return !peers_[from].receives.empty(); }
  // For receives of which nothing can have come.
  void CancelReceives(Rank from) { peers_[from].receives.clear(); }
  void Wake();

  // Each fails the mesh, and returns the error.
  absl::Status Fail(const absl::Status& error);
  absl::Status TimeOut(const std::vector<Rank>& late);

  // Makes any wait fail. A brief operation still takes what has come, and succeeds if that is all:
  // a member that dropped a vote which the others complete would have to heal. Nothing more is
  // sent, unless all ranks had arrived.
  void Shutdown();
  // Gives the channels back. The peers hear of it, and of the rank that was lost or late, if any.
  void Close();

 private:
  struct Peer {
    bool asked_for = false;
    std::unique_ptr<Channel> channel;
    absl::Status error;  // Why there is none.
    std::optional<Marker> end;
    std::vector<Bytes> sends;
    std::vector<MutableBytes> receives;
    bool collecting = false;
    const std::byte* part = nullptr;
  };

  // What a wait is for.
  enum class Goal : uint8_t { kParts, kEmptyQueues, kAnyReceive };

  Peer& Use(Rank rank);
  absl::Status TakeArrivals();

  absl::Status Await(Goal goal, absl::Time until);
  bool Reached(Goal goal);
  // Moves what can be moved without waiting, and returns whether there was any.
  bool Advance();
  static bool AdvanceSends(Peer& peer);
  bool AdvanceReceives(Peer& peer);
  // Sleeps until some channel may move. Fails if a peer that `goal` needs is gone or late.
  absl::Status Sleep(Goal goal, absl::Time until);

  static bool WantsToRead(const Peer& peer);
  static bool HoldsUp(Goal goal, const Peer& peer);
  // Why `peer` cannot do what it is waited for, if so. Notes the end of its session.
  static absl::Status ErrorOf(Peer& peer);
  absl::Status CheckPeers(Goal goal);
  // For a peer that has closed its mesh.
  absl::Status OnEnded(Rank rank, const Marker& end);

  const Roster& roster_;
  const std::unique_ptr<Links> links_;
  LinkInbox& inbox_;
  std::vector<Peer> peers_;  // By rank.
  std::vector<Rank> used_;   // Those that have been asked for.
  bool all_local_ = true;
  uint32_t round_trip_us_ = 0;
  bool configured_ = false;
  absl::Status error_;
  Marker end_;  // For Close.
  std::atomic<bool> woken_ = false;
  std::atomic<bool> shut_down_ = false;

  // The operation in progress.
  bool brief_ = false;
  bool arrived_ = false;
  absl::Duration timeout_;
  absl::Time deadline_;
  size_t part_size_ = 0;
  bool emptied_ = false;  // Some peer's queue of receives.

  std::vector<pollfd> polled_;  // Sleep's scratch space.
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_MESH_H_
