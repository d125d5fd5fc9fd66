#include "lighthouse/server/sessions.h"

#include <array>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "codec/lighthouse.h"
#include "codec/offers.h"

namespace stayline::lighthouse {
namespace {

grpc::Slice SliceOf(const wire::Downward& message) { return {message.SerializeAsString()}; }

// Nearly all members of a quorum were last offered the same one, so what has changed since then is
// encoded once. Each offer is those bytes and then its own number: Protobuf reads two messages in a
// row as one with the fields of both.
class Encoder {
 public:
  using SharedQuorum = std::shared_ptr<const protocol::Quorum>;

  // `base` is the quorum that was last offered on the stream, and is kept up to date.
  grpc::ByteBuffer Encode(const protocol::Downward& message, SharedQuorum& base) {
    const auto* offer = std::get_if<protocol::Offer>(&message);
    if (offer == nullptr) {
      const grpc::Slice whole = SliceOf(codec::Encode(message));
      return {&whole, 1};
    }
    const auto [shared, is_new] = shared_.try_emplace({base, offer->quorum});
    if (is_new) shared->second = SliceOf(codec::EncodeOffer({.quorum = offer->quorum}, base.get()));
    base = offer->quorum;
    wire::Downward own;
    own.mutable_offer()->set_sequence(offer->sequence);
    const std::array parts = {shared->second, SliceOf(own)};
    return {parts.data(), parts.size()};
  }

 private:
  std::map<std::pair<SharedQuorum, SharedQuorum>, grpc::Slice> shared_;  // By base and quorum.
};

}  // namespace

Sessions::Sessions(const Settings& settings)
    : rules_(settings, RandomNonce, SteadyNow()),
      launchers_(
          [this](const std::string& job, absl::Time now) { return rules_.Status(job, now); }) {}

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

absl::StatusOr<wire::ScaleReply> Sessions::Scale(const wire::ScaleRequest& request) {
  RETURN_IF_ERROR(CheckName("job's name", request.job()));
  ASSIGN_OR_RETURN(wire::ScaleReply reply,
                   launchers_.Scale(request.job(), request.replicas(), SteadyNow()));
  LogInfo("job ", request.job(), ": an operator scales it to ", request.replicas(), " replicas");
  return reply;
}

wire::LauncherReply Sessions::Report(const wire::LauncherReport& report) {
  return launchers_.OnReport(report, SteadyNow());
}

void Sessions::OnOpened(SessionId id, SessionCall& call) {
  ExpectSession();
  open_[id] = {.call = &call};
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
  for (const auto& [to, message] : effects.deliveries) {
    Stream& stream = open_.at(to);
    stream.call->Send(encoder.Encode(message, stream.offered));
  }
  for (const SessionId id : effects.closures) open_.at(id).call->Close();
  for (const std::string& line : effects.log) LogInfo(line);
}

}  // namespace stayline::lighthouse
