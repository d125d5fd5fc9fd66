// The lighthouse's rules, under callers that send any message at any time.

#include "codec/lighthouse.h"

#include <array>
#include <limits>
#include <set>

#include "codec/operator.h"
#include "lighthouse/quorum/rules.h"
#include "tests/fuzz/input.h"

namespace stayline::fuzz {
namespace {

using lighthouse::SessionId;

// Values that are mostly few and small, so that they meet.
class Dice {
 public:
  explicit Dice(FuzzedDataProvider& input) : input_(input) {}

  int Below(int limit) { return input_.ConsumeIntegralInRange(0, limit - 1); }
  int64_t Number() {
    using Limits = std::numeric_limits<int64_t>;
    return input_.PickValueInArray<int64_t>(
        {0, 0, 1, 1, 2, 3, 9, -1, Limits::max(), Limits::min()});
  }
  ReplicaName Name() { return {{static_cast<char>('a' + Below(4))}}; }
  std::vector<ReplicaName> Names() {
    std::vector<ReplicaName> names(Below(3));
    for (ReplicaName& name : names) name = Name();
    return names;
  }
  QuorumId Id() { return {static_cast<uint64_t>(Number()), 0}; }
  std::optional<QuorumId> MaybeId() { return Below(2) == 0 ? std::nullopt : std::optional(Id()); }
  std::optional<Version> MaybeVersion() {
    return Below(8) == 7 ? std::nullopt : std::optional(Version{Step(Number()), Id()});
  }
  protocol::Heartbeat Standing() {
    return {MaybeVersion(), MaybeId(), static_cast<uint64_t>(Below(2)), Below(4) == 3};
  }
  protocol::Exit Exit() {
    protocol::Exit exit = {MaybeId()};
    if (Below(2) == 1) exit.failure = {Id(), Names(), Names(), Names()};
    return exit;
  }

  protocol::Hello Hello() {
    protocol::Hello hello = {.job = "job",
                             .replica = Name(),
                             .shard = Below(8) / 7,
                             .shard_count = 1 + (Below(4) / 3),
                             .incarnation = static_cast<uint64_t>(Below(2)),
                             .min_replicas = 1 + Below(2),
                             .standing = Standing(),
                             .members = Names(),
                             .max_replicas = Below(3)};
    if (Below(8) == 7) hello.rendezvous = "handle";
    return hello;
  }

  protocol::Upward Message() {
    switch (Below(9)) {
      case 0:
        return Hello();
      case 1:
        return protocol::Layout{{{"w", Below(4) == 3 ? "other" : "same"}}};
      case 2:
        return Standing();
      case 3:
        return protocol::Withdraw{};
      case 4:
        return protocol::Leaving{};
      case 5:
        return protocol::Leave{Exit(), Below(4) == 3 ? MaybeVersion() : std::nullopt};
      default:
        return protocol::Ready{
            .sequence = ++sequence_,
            .version = MaybeVersion(),
            .intent = {static_cast<protocol::StepKind>(Below(4)), "", MaybeId(), Below(3) == 2},
            .shards = std::vector<protocol::Handles>(1 + (Below(4) / 3)),
            .exit = Exit(),
            .may_resume = Below(4) == 3};
    }
  }

 private:
  FuzzedDataProvider& input_;
  uint64_t sequence_ = 0;
};

void Fuzz(FuzzedDataProvider& input) {
  Dice dice(input);
  absl::Time now = absl::UnixEpoch();
  lighthouse::Rules rules(
      {.join_timeout = absl::Seconds(1), .all_replicas = 2}, [] { return 0; }, now);
  std::array<SessionId, 5> sessions = {};
  std::set<SessionId> open;
  const auto apply = [&](const lighthouse::Effects& effects) {
    for (const auto& [to, message] : effects.deliveries) {
      Require(open.contains(to), "messages go to open sessions only");
      Require(codec::Decode(codec::Encode(message)).has_value(), "and can be sent");
    }
    for (const SessionId session : effects.closures) open.erase(session);
  };
  const auto send = [&](SessionId session, const protocol::Upward& message) {
    apply(rules.OnMessage(session, *codec::Decode(codec::Encode(message)), now));
  };

  for (uint64_t serial = 0; input.remaining_bytes() > 0;) {
    SessionId& session = sessions[dice.Below(sessions.size())];
    const int action = dice.Below(12);
    if (!open.contains(session)) {
      open.insert(session = SessionId(++serial));
      rules.OnConnect(session, now);
      protocol::Hello hello = dice.Hello();
      hello.presence = action >= 10;
      send(session, hello);
      send(session, protocol::Presence{static_cast<uint64_t>(action % 2) + 1});
    } else if (action == 11) {
      apply(rules.OnDisconnect(session, now));
      open.erase(session);
    } else if (action == 10) {
      apply(rules.OnDismiss({"job", dice.Names(), dice.Below(2) == 1}, now).effects);
    } else if (action == 9) {
      apply(rules.OnTick(now += absl::Milliseconds(300 * dice.Below(5))));
      codec::Encode(rules.Status(now));
    } else {
      send(session, dice.Message());
    }
  }
}

}  // namespace
}  // namespace stayline::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  stayline::fuzz::Fuzz(input);
  return 0;
}
