#include "lighthouse/server/sessions.h"

#include <array>

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "codec/lighthouse.h"

namespace stayline::lighthouse {
namespace {

// A quorum is large and goes to each of its members, so it is encoded once. Each offer is those
// bytes and then its own number: Protobuf reads two messages in a row as one with the fields of
// both.
class Encoder {
 public:
  grpc::ByteBuffer Encode(const protocol::Downward& message) {
    const auto* offer = std::get_if<protocol::Offer>(&message);
    if (offer == nullptr) {
      const grpc::Slice whole = SliceOf(codec::Encode(message));
      return {&whole, 1};
    }
    if (quorum_ != offer->quorum.get()) {
      quorum_ = offer->quorum.get();
      shared_ = SliceOf(codec::Encode(protocol::Offer{.quorum = offer->quorum}));
    }
    wire::Downward own;
    own.mutable_offer()->set_sequence(offer->sequence);
    const std::array parts = {shared_, SliceOf(own)};
    return {parts.data(), parts.size()};
  }

 private:
  static grpc::Slice SliceOf(const wire::Downward& message) {
    return {message.SerializeAsString()};
  }

  const protocol::Quorum* quorum_ = nullptr;
  grpc::Slice shared_;
};

}  // namespace

Sessions::Sessions(const Settings& settings) : rules_(settings, RandomNonce, SteadyNow()) {}

void Sessions::Open(Calls& calls) {
  calls_ = &calls;
  ExpectSession();
}

absl::StatusOr<std::vector<ReplicaName>> Sessions::Dismiss(
    const protocol::DismissRequest& request) {
  const auto [told, effects] = rules_.OnDismiss(request, SteadyNow());
  Apply(effects);
  return told;
}

void Sessions::OnOpened(SessionId id, SessionCall& call) {
  ExpectSession();
  open_[id] = &call;
  rules_.OnConnect(id, SteadyNow());
}

void Sessions::OnMessage(SessionId id, const protocol::Upward& message) {
  if (!closed_) Apply(rules_.OnMessage(id, message, SteadyNow()));
}

void Sessions::OnEnded(SessionId id) {
  if (!closed_) Apply(rules_.OnDisconnect(id, SteadyNow()));
  open_.erase(id);
}

void Sessions::ExpectSession() {
  SessionCall::Owner& owner = *this;
  calls_->Start<SessionCall>(SessionId(++last_id_), owner, service_, *calls_);
}

void Sessions::Apply(const Effects& effects) {
  Encoder encoder;
  for (const auto& [to, message] : effects.deliveries) open_.at(to)->Send(encoder.Encode(message));
  for (const SessionId id : effects.closures) open_.at(id)->Close();
  for (const std::string& line : effects.log) LogInfo(line);
}

}  // namespace stayline::lighthouse
