// The progress engine: moves bytes to and from all peers at once, whatever carries them.

#ifndef STAYLINE_BACKENDS_HOST_MESH_H_
#define STAYLINE_BACKENDS_HOST_MESH_H_

#include <poll.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "backends/host/channel.h"
#include "backends/host/lane.h"
#include "group/descriptor.h"
#include "group/roster.h"

namespace stayline::host {

// An algorithm reads as a plain sequence: it queues sends and receives, and now and then waits in
// Collect or Flush, which advance all queues. What one rank sends to another must be what that one
// receives or collects, in the same order.
//
// For one thread at a time, except for Shutdown. After an error it is good for nothing else.
class Mesh {
 public:
  // `roster` outlives the mesh.
  Mesh(const Roster& roster, Channels channels, size_t chunk_bytes);

  const Roster& roster() const { return roster_; }
  size_t chunk_bytes() const { return chunk_bytes_; }

  // Starts an operation. Sending may begin at once, but nothing is received until every peer has
  // sent a descriptor that matches.
  void Begin(const Descriptor& descriptor, absl::Time now, absl::Duration timeout);

  // The memory is in use until Flush returns.
  void Send(Rank to, Bytes bytes);
  void Receive(Rank from, MutableBytes bytes);

  // Waits for the receives queued so far, and then for as many bytes from every peer as `own` has:
  // at most chunk_bytes(), and sent as Channel::Peek requires. Until Release, parts() points to
  // them, rank by rank.
  absl::Status Collect(Bytes own);
  std::span<const std::byte* const> parts() const { return parts_; }
  void Release();

  // Waits for descriptors that match, as Collect and Flush do first.
  absl::Status Agree();
  // Every rank's, once they do.
  std::span<const Descriptor> descriptors() const { return descriptors_; }

  // Waits until all that is queued has been sent and received.
  absl::Status Flush();

  // Closes all channels, and makes any wait fail. May be called from any thread.
  //
  // Nothing more is sent. An operation of at most a chunk still takes what has come, and succeeds
  // if that is all: a member that dropped a vote which the others complete would have to heal.
  void Shutdown();

 private:
  struct Peer {
    std::unique_ptr<Channel> channel;
    std::vector<Bytes> sends;
    std::vector<MutableBytes> receives;
  };

  // What a wait is for.
  enum class Goal : uint8_t { kParts, kEmptyQueues };

  absl::Status AwaitParts(size_t size);
  absl::Status Await(Goal goal);

  // Moves what can be moved without waiting, and returns whether there was any.
  bool Advance();
  bool AdvanceAllReceives();
  static bool AdvanceSends(Peer& peer);
  bool AdvanceReceives(Rank rank);
  // Sleeps until some channel may move. Fails if a peer that `goal` needs is gone or late.
  absl::Status Sleep(Goal goal);

  bool WantsToRead(Rank rank) const;
  bool HoldsUp(Goal goal, Rank rank) const;
  absl::Status CheckPeers(Goal goal) const;

  const Roster& roster_;
  const size_t chunk_bytes_;
  std::vector<Peer> peers_;  // By rank.
  std::atomic<bool> shut_down_ = false;

  // The operation in progress.
  std::vector<Descriptor> descriptors_;
  bool agreed_ = false;
  absl::Duration timeout_;
  absl::Time deadline_;
  size_t part_size_ = 0;  // Not 0 from Collect to Release.
  std::vector<const std::byte*> parts_;

  std::vector<pollfd> polled_;  // Sleep's scratch space.
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_MESH_H_
