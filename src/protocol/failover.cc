#include "protocol/failover.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <variant>

namespace stayline::protocol {
namespace {

// In heartbeat intervals. So a lighthouse that freezes is given up within 5/8 of a heartbeat
// timeout.
constexpr int kBetweenBeats = 2;
constexpr int kTimeToReply = 3;
// Answers are of different ages, so a lighthouse may seem better for two of them and not be.
constexpr int kTimesOutrankedToMove = 3;
constexpr absl::Duration kLongestWaitForOthers = absl::Milliseconds(500);

// A lighthouse that knows the run as finished comes first, or a late restart would train it again.
// Then one that more replicas can reach, so that a replica which is cut off draws the job to it.
auto Standing(const PresenceReply& reply) {
  return std::tuple(reply.finished, reply.heard, reply.users, reply.lighthouse);
}

// A choice that cannot wait leaves `heard` aside, which a replica that comes or goes changes at
// each lighthouse at another moment. Only at the start does the list's order break a tie.
auto AtTheStart(const PresenceReply& reply) { return std::tuple(reply.finished, reply.users); }
auto AfterALoss(const PresenceReply& reply) {
  return std::tuple(reply.finished, reply.users, reply.lighthouse);
}

}  // namespace

Hello PresenceHello(Hello identity) {
  identity.presence = true;
  return identity;
}

template <typename Rank>
std::optional<int> Failover::Best(Rank rank) const {
  std::optional<int> best;
  for (int i = 0; i < std::ssize(lighthouses_); ++i) {
    if (!answers(i)) continue;
    if (!best || rank(*lighthouses_[i].reply) > rank(*lighthouses_[*best].reply)) best = i;
  }
  return best;
}

void Failover::OnMessage(int lighthouse, const Downward& message) {
  Lighthouse& from = lighthouses_[lighthouse];
  if (const auto* welcome = std::get_if<Welcome>(&message)) {
    from.interval = std::max(welcome->heartbeat_interval, absl::Milliseconds(1));
  }
  const auto* reply = std::get_if<PresenceReply>(&message);
  if (reply == nullptr || !std::exchange(from.owes_reply, false)) return;
  from.reply = *reply;
  from.id = reply->lighthouse;
  if (lighthouse == in_use_) times_outranked_ = IsOutranked() ? times_outranked_ + 1 : 0;
}

void Failover::OnDisconnected(int lighthouse) {
  lighthouses_[lighthouse] = {.id = lighthouses_[lighthouse].id};
}

std::vector<Failover::Beat> Failover::Advance(absl::Time now) {
  // This process was stopped, so the silence was its own, and its streams may all be about to end.
  const bool was_paused = now > wake_at_ + Interval();
  if (was_paused) choose_at_ = now + TimeForOthers();
  for (Lighthouse& lighthouse : lighthouses_) {
    if (!lighthouse.owes_reply) continue;
    if (was_paused) lighthouse.asked_at = now;
    if (now >= lighthouse.asked_at + kTimeToReply * *lighthouse.interval) lighthouse.reply.reset();
  }
  Choose(now);

  // A beat waits for the answer to the one before. So a lighthouse that hears this replica is also
  // heard by it, and never waits for one that cannot come.
  std::vector<Beat> beats;
  const uint64_t uses = in_use_.has_value() ? lighthouses_[*in_use_].id : 0;
  wake_at_ = choose_at_ > now ? choose_at_ : absl::InfiniteFuture();
  for (int i = 0; i < std::ssize(lighthouses_); ++i) {
    Lighthouse& to = lighthouses_[i];
    if (!to.interval.has_value()) continue;
    if (!to.owes_reply && (to.told != uses || now >= to.asked_at + kBetweenBeats * *to.interval)) {
      beats.push_back({i, {uses}});
      to.owes_reply = true;
      to.asked_at = now;
      to.told = uses;
    }
    const absl::Time due =
        to.asked_at + (to.owes_reply ? kTimeToReply : kBetweenBeats) * *to.interval;
    if (due > now) wake_at_ = std::min(wake_at_, due);
  }
  return beats;
}

void Failover::Choose(absl::Time now) {
  const int64_t answering = std::ranges::count_if(
      lighthouses_, [](const Lighthouse& one) { return one.reply.has_value(); });
  if (answering == 0) {
    choose_at_ = absl::InfiniteFuture();
    return;
  }
  // The first to answer need not be the one that the others use.
  if (choose_at_ == absl::InfiniteFuture()) choose_at_ = now + TimeForOthers();
  if (answering == std::ssize(lighthouses_)) choose_at_ = absl::InfinitePast();
  if (now < choose_at_) return;

  if (!in_use_.has_value()) {
    in_use_ = Best(AtTheStart);
  } else if (!answers(*in_use_)) {
    in_use_ = Best(AfterALoss);
  } else if (times_outranked_ >= kTimesOutrankedToMove && IsOutranked()) {
    in_use_ = Best(Standing);
  } else {
    return;
  }
  times_outranked_ = 0;
}

bool Failover::IsOutranked() const {
  return Standing(*lighthouses_[*Best(Standing)].reply) > Standing(*lighthouses_[*in_use_].reply);
}

absl::Duration Failover::Interval() const {
  absl::Duration shortest = absl::InfiniteDuration();
  for (const Lighthouse& lighthouse : lighthouses_) {
    shortest = std::min(shortest, lighthouse.interval.value_or(shortest));
  }
  return shortest;
}

absl::Duration Failover::TimeForOthers() const {
  return std::min(kBetweenBeats * Interval(), kLongestWaitForOthers);
}

}  // namespace stayline::protocol
