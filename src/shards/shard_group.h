// The shards of one replica, acting as one. Shard 0 takes every decision and the others are told,
// so they cannot take different branches. With a single shard nothing is sent, and no thread runs.

#ifndef STAYLINE_SHARDS_SHARD_GROUP_H_
#define STAYLINE_SHARDS_SHARD_GROUP_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

#include "base/bytes.h"
#include "base/mutex.h"
#include "shards/transport.h"
#include "stayline/ids.h"

namespace stayline::shards {

// A shard's part in a decision, or the decision.
struct Note {
  absl::Status status;
  std::string data;
  // This decision ends the replica in good order. Later ones all give its status.
  bool last = false;
};

// Plain values as the data of a note.
template <WireStruct T>
std::string Pack(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

template <WireStruct T>
std::vector<T> Unpack(const std::string& data) {
  std::vector<T> values(data.size() / sizeof(T));
  std::ranges::copy(BytesOf(data).first(values.size() * sizeof(T)),
                    std::as_writable_bytes(std::span(values)).begin());
  return values;
}

// The numbers are those of shard group.proto.
enum class Request : uint8_t {
  kLeave = 1,
  kShrinkOnly = 2,
  kAllowJoiners = 3,
  kKill = 4,
  kGpuFailed = 5
};

// The error that says the most, with the shard's number if there are several; or OK.
absl::Status MostTelling(std::span<const Note> notes);

class ShardGroup final : ShardTransport::Observer {
 public:
  // Called with no lock held.
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnRequest(Request request) = 0;
    // On shard 0: some shard has moved state.
    virtual void OnShardProgress() = 0;
    // Once, if a shard dies, freezes, hangs or strays. The replica is over.
    virtual void OnLoss(const absl::Status& loss) = 0;
  };

  // A shard may keep the others waiting for `patience`, not counting time in which state moves.
  ShardGroup(ReplicaName replica, int shard, Connections connections, absl::Duration patience);

  void Start(Observer& observer);
  void Stop() { transport_.Stop(); }

  bool leads() const { return shard_ == 0; }
  bool alone() const { return transport_.size() == 0; }
  absl::Status loss() const;

  // For the training threads, which all make the same calls in the same order.
  //
  // Shard 0 calls `decide` on all shards' notes, and all return what it did; or else the loss.
  // `topic` completes "shard 1 is about to".
  using Decider = absl::FunctionRef<Note(std::span<const Note>)>;
  Note Settle(absl::string_view topic, Note own, Decider decide);
  // OK if `own` is on all shards.
  absl::Status Agree(absl::string_view topic, absl::Status own);

  // The rest is for any thread.
  //
  // Settle has no deadline while the training thread `computes`, and so is not kept waiting by it.
  void SetComputing(bool computes);

  // From a sibling to shard 0, or from shard 0 to all siblings.
  void Forward(Request request);

  // Ends the replica, on all shards.
  void Lose(const absl::Status& cause);

  // Stops the token of `quorum` on all shards, also if they have yet to ask for it. So does a loss.
  void Interrupt(QuorumId quorum, const absl::Status& reason);
  std::stop_token Watch(QuorumId quorum);
  absl::Status interruption(QuorumId quorum) const;

  // This shard has moved state; or the lighthouse says that another replica has.
  void NoteProgress();
  void HearProgress();
  absl::Time last_progress() const;

 private:
  struct Received {
    std::string topic;
    Note note;
  };

  void OnMessage(size_t line, const std::string& bytes) override;
  void OnHeartbeatDue() override;
  void OnLost(size_t line, const absl::Status& cause) override;

  // Takes one note from each line.
  absl::StatusOr<std::vector<Note>> Receive(absl::string_view topic);
  void Send(absl::string_view topic, const Note& note);
  void Halt(QuorumId quorum, const absl::Status& reason, bool tell);
  void Turn(QuorumId quorum) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  int ShardAt(size_t line) const { return leads() ? static_cast<int>(line) + 1 : 0; }

  const ReplicaName replica_;
  const int shard_;
  const absl::Duration patience_;
  Observer* observer_ = nullptr;

  mutable Mutex mutex_;
  CondVar received_;
  std::vector<std::deque<Received>> notes_ ABSL_GUARDED_BY(mutex_);  // By line.
  absl::Status loss_ ABSL_GUARDED_BY(mutex_);
  absl::Status end_ ABSL_GUARDED_BY(mutex_);  // The loss, or the status of the last decision.
  bool computing_ ABSL_GUARDED_BY(mutex_) = false;
  bool deciding_ ABSL_GUARDED_BY(mutex_) = false;
  bool progress_to_tell_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Time last_progress_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time last_excuse_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();

  QuorumId quorum_ ABSL_GUARDED_BY(mutex_);
  std::stop_source interrupt_ ABSL_GUARDED_BY(mutex_);
  absl::Status interruption_ ABSL_GUARDED_BY(mutex_);

  ShardTransport transport_;
};

}  // namespace stayline::shards

#endif  // STAYLINE_SHARDS_SHARD_GROUP_H_
