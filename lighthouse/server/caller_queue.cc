#include "lighthouse/server/caller_queue.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace stayline::lighthouse {

void CallerQueue::Add(Id id, const std::string& address, absl::Time now) {
  if (callers_.size() - started_ >= limits_.waiting) {
    const Address& most = std::ranges::max_element(addresses_, {}, [](const auto& entry) {
                            return entry.second.silent.size() + entry.second.ready.size();
                          })->second;
    // The latest silent one may be a replica whose first bytes are on their way.
    Evict(*(most.silent.size() > most.ready.size() ? most.silent : most.ready).begin());
  }
  const auto [from, is_new] = addresses_.try_emplace(address);
  if (is_new) from->second.turn = ++last_turn_;
  from->second.silent.insert(id);
  callers_[id] = {.from = from, .added_at = now};
}

void CallerQueue::MarkReady(Id id) {
  const auto found = callers_.find(id);
  if (found == callers_.end() || found->second.from->second.silent.erase(id) == 0) return;
  found->second.from->second.ready.insert(id);
  ++ready_;
}

std::optional<CallerQueue::Id> CallerQueue::StartNext(absl::Time now) {
  const absl::Time charged_until = std::max(charged_until_, now) + limits_.interval;
  if (ready_ == 0 || charged_until > now + limits_.burst * limits_.interval) return std::nullopt;
  // When there is no room, an address that can have some made must not wait behind one that cannot.
  const bool full = started_ >= limits_.started;
  const auto place = [full](const Addresses::value_type& entry) {
    const Address& address = entry.second;
    return std::tuple(address.ready.empty(), full ? address.started.size() : 0, address.turn);
  };
  Address& next = std::ranges::min_element(addresses_, {}, place)->second;
  if (full && !MakeRoom(next, now)) return std::nullopt;
  charged_until_ = charged_until;
  next.turn = ++last_turn_;
  const Id id = next.ready.extract(next.ready.begin()).value();
  next.started.insert(id);
  callers_.at(id).started_at = now;
  --ready_;
  ++started_;
  return id;
}

bool CallerQueue::MakeRoom(const Address& next, absl::Time now) {
  const Address& most = std::ranges::max_element(addresses_, {}, [](const auto& entry) {
                          return entry.second.started.size();
                        })->second;
  const Id oldest = *most.started.begin();
  if (most.started.size() <= 2 * next.started.size() + 1 &&
      now < callers_.at(oldest).started_at + limits_.grace) {
    return false;
  }
  Evict(oldest);
  return true;
}

void CallerQueue::Admit(Id id) {
  const auto found = callers_.find(id);
  if (found == callers_.end()) return;
  // The start goes back to the address that had it.
  charged_until_ -= limits_.interval;
  found->second.from->second.turn = 0;
  Remove(id);
}

void CallerQueue::Remove(Id id) {
  const auto caller = callers_.extract(id);
  if (caller.empty()) return;
  Address& from = caller.mapped().from->second;
  from.silent.erase(id);
  ready_ -= from.ready.erase(id);
  started_ -= from.started.erase(id);
  if (from.silent.empty() && from.ready.empty() && from.started.empty()) {
    addresses_.erase(caller.mapped().from);
  }
}

void CallerQueue::Evict(Id id) {
  evicted_.push_back(id);
  Remove(id);
}

std::vector<CallerQueue::Id> CallerQueue::TakeEvicted(absl::Time now) {
  while (!callers_.empty() && callers_.begin()->second.added_at + limits_.lifetime <= now) {
    Evict(callers_.begin()->first);
  }
  return std::exchange(evicted_, {});
}

absl::Time CallerQueue::NextDeadline(absl::Time now) const {
  if (ready_ > 0) return now + limits_.interval;
  return callers_.empty() ? absl::InfiniteFuture()
                          : callers_.begin()->second.added_at + limits_.lifetime;
}

}  // namespace stayline::lighthouse
