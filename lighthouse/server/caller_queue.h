// The Gate's rules for connections that have proved nothing yet: how many there may be, for how
// long, and whose turn it is. There is no socket or clock here.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_CALLER_QUEUE_H_
#define STAYLINE_LIGHTHOUSE_SERVER_CALLER_QUEUE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/time/time.h"

namespace stayline::lighthouse {

// A caller is silent until it has sent something, and then ready. So far it has cost a descriptor.
// Once started it costs memory and time, so starts are paced. One that is admitted gives its start
// back, and the pace therefore holds back only those that fail. Addresses take turns, and when
// there is no room, the address that has most loses its oldest.
class CallerQueue {
 public:
  using Id = uint64_t;  // A later caller has a greater one.

  struct Limits {
    size_t waiting = 1024;  // Silent or ready.
    size_t started = 128;
    int burst = 64;
    absl::Duration interval = absl::Milliseconds(20);  // Between starts, after the burst.
    absl::Duration lifetime = absl::Seconds(5);
    // For so long, a started caller does not make room for one whose address has about as many.
    absl::Duration grace = absl::Seconds(1);
  };

  explicit CallerQueue(const Limits& limits) : limits_(limits) {}

  void Add(Id id, const std::string& address, absl::Time now);
  void MarkReady(Id id);
  // The caller to start now, if any.
  std::optional<Id> StartNext(absl::Time now);
  // Each forgets the caller.
  void Admit(Id id);
  void Remove(Id id);
  // Those that are out of time or had to make room. They are forgotten, and are to be closed.
  std::vector<Id> TakeEvicted(absl::Time now);

  // When to call StartNext and TakeEvicted again, if nothing else happens.
  absl::Time NextDeadline(absl::Time now) const;

 private:
  struct Address {
    std::set<Id> silent;
    std::set<Id> ready;
    std::set<Id> started;
    uint64_t turn = 0;  // The lowest goes first.
  };
  using Addresses = std::map<std::string, Address>;
  struct Caller {
    Addresses::iterator from;
    absl::Time added_at;
    absl::Time started_at;
  };

  // Evicts a started caller for one from `next`, or returns false.
  bool MakeRoom(const Address& next, absl::Time now);
  void Evict(Id id);

  const Limits limits_;
  Addresses addresses_;
  std::map<Id, Caller> callers_;
  size_t ready_ = 0;
  size_t started_ = 0;
  uint64_t last_turn_ = 0;
  absl::Time charged_until_ = absl::InfinitePast();
  std::vector<Id> evicted_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_CALLER_QUEUE_H_
