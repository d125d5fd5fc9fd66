// Which of its lighthouses a replica uses, if it has a list. Like ReplicaMachine it has no clock or
// socket; client::FailoverLink and the simulator drive it.
//
// The replica has a stream to each lighthouse, on which it says that it is present and which one it
// uses. Each answer says how many of the job's replicas that lighthouse hears, and how many use it.
// All replicas rank the lighthouses by those answers in the same way, and so end up at one, with
// no agreement among the lighthouses. A wrong choice costs time and never safety.

#ifndef STAYLINE_PROTOCOL_FAILOVER_H_
#define STAYLINE_PROTOCOL_FAILOVER_H_

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/time/time.h"

#include "protocol/messages.h"

namespace stayline::protocol {

// What opens each of those streams.
Hello PresenceHello(Hello identity);

// A lighthouse is named by its place in the list.
class Failover {
 public:
  struct Beat {
    int lighthouse = 0;
    Presence presence;
  };

  explicit Failover(int lighthouses) : lighthouses_(lighthouses) {}

  // Events of the streams. Advance follows each.
  void OnMessage(int lighthouse, const Downward& message);
  void OnDisconnected(int lighthouse);

  // Chooses, and returns what to send. It is due again at `wake_at`.
  std::vector<Beat> Advance(absl::Time now);
  absl::Time wake_at() const { return wake_at_; }

  // Where the session belongs. Empty until some lighthouse has answered. It stays at one that has
  // stopped answering for as long as no other does.
  std::optional<int> in_use() const { return in_use_; }
  bool answers(int lighthouse) const { return lighthouses_[lighthouse].reply.has_value(); }

 private:
  struct Lighthouse {
    std::optional<absl::Duration> interval;  // Its heartbeats', from the welcome on a stream.
    std::optional<PresenceReply> reply;      // The latest, unless the next is overdue.
    uint64_t id = 0;                         // The latest that it has had.
    bool owes_reply = false;
    absl::Time asked_at = absl::InfinitePast();
    uint64_t told = 0;  // Which one is in use.
  };

  void Choose(absl::Time now);
  // Of those that answer, the first that `rank` puts highest.
  template <typename Rank>
  std::optional<int> Best(Rank rank) const;
  bool IsOutranked() const;
  // The shortest that any lighthouse has asked for.
  absl::Duration Interval() const;
  absl::Duration TimeForOthers() const;

  std::vector<Lighthouse> lighthouses_;
  std::optional<int> in_use_;
  int times_outranked_ = 0;  // In a row, counted at each answer of the one in use.
  // No choice is made before this, unless all lighthouses answer.
  absl::Time choose_at_ = absl::InfiniteFuture();
  absl::Time wake_at_ = absl::InfiniteFuture();
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_FAILOVER_H_
