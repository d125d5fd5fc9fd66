// Puts a group's messages into one order with each other and with its collectives, since ranks that
// launch in opposite orders may deadlock. It needs no word from ranks that a message does not
// involve.
//
// Collectives are in order by themselves. For messages the method is Skeen's atomic multicast. Once
// both ends are known to be there, each bids its logical clock, and the higher bid becomes the
// message's place. A place is never below a rank's own bid, so what has the lowest number here, and
// is settled, can go.

#ifndef STAYLINE_BACKENDS_NCCL_SEQUENCER_H_
#define STAYLINE_BACKENDS_NCCL_SEQUENCER_H_

#include <algorithm>
#include <compare>
#include <cstdint>
#include <map>
#include <vector>

#include "base/mutex.h"
#include "group/roster.h"

namespace stayline::nccl {

// It is sent as it is.
struct Place {
  int64_t after = 0;  // So many collectives, all of which every rank has submitted.
  uint64_t tick = 0;

  friend auto operator<=>(const Place&, const Place&) = default;
};

// Thread-safe.
class Sequencer {
 public:
  explicit Sequencer(Rank rank) : rank_(rank) {}

  // All ranks are known to have submitted this many collectives.
  void OnCompared(int64_t count) {
    const MutexLock lock(mutex_);
    clock_.after = std::max(clock_.after, count);
  }

  // No two bids in a group are equal.
  Place Bid() {
    const MutexLock lock(mutex_);
    const Place bid = {clock_.after, (++clock_.tick * Roster::kMaxRanks) + rank_};
    messages_.emplace(bid, Stage::kBid);
    return bid;
  }

  // `place` is the higher of the bids. Returns, in order, the places before which no message can
  // come any more; each only once.
  std::vector<Place> Settle(Place bid, Place place) {
    const MutexLock lock(mutex_);
    messages_.erase(bid);
    messages_.emplace(place, Stage::kSettled);
    clock_ = {std::max(clock_.after, place.after),
              std::max(clock_.tick, place.tick / Roster::kMaxRanks)};
    std::vector<Place> final;
    for (auto& [its_place, stage] : messages_) {
      if (stage == Stage::kBid) break;
      if (stage == Stage::kSettled) final.push_back(its_place);
      stage = Stage::kFinal;
    }
    return final;
  }

  // Whether all that comes before the next collective, or before that message, has been launched.
  bool MayLaunchCollective() const {
    const MutexLock lock(mutex_);
    return messages_.empty() || messages_.begin()->first.after > launched_;
  }
  bool MayLaunch(Place message) const {
    const MutexLock lock(mutex_);
    return messages_.begin()->first == message && message.after <= launched_;
  }

  void OnLaunchedCollective() {
    const MutexLock lock(mutex_);
    ++launched_;
  }
  void OnLaunched(Place message) {
    const MutexLock lock(mutex_);
    messages_.erase(message);
  }

 private:
  enum class Stage : uint8_t { kBid, kSettled, kFinal };

  const Rank rank_;
  mutable Mutex mutex_;
  Place clock_ ABSL_GUARDED_BY(mutex_);
  int64_t launched_ ABSL_GUARDED_BY(mutex_) = 0;  // Collectives.
  // Those that are not launched: by bid, and then by place.
  std::map<Place, Stage> messages_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_SEQUENCER_H_
