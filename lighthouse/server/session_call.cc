#include "lighthouse/server/session_call.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "codec/lighthouse.h"

namespace stayline::lighthouse {
namespace {

constexpr size_t kMaxUnsent = 256;

// gRPC looks at no socket while its queue has events, so a caller with many messages in hand would
// keep all others from being heard. A message has a price in time, and one more for each so many
// bytes; past a burst, the next is read only once that time is over.
constexpr absl::Duration kPrice = absl::Milliseconds(1);
constexpr size_t kBytesForThePrice = 64 << 10;
constexpr absl::Duration kBurst = absl::Milliseconds(16);
// A caller that has been held back all this time, with no gap, is cut off.
constexpr absl::Duration kLongestFlood = absl::Seconds(5);
constexpr absl::Duration kGap = absl::Seconds(1);

}  // namespace

SessionCall::SessionCall(SessionId id, Owner& owner, LighthouseService& service, Calls& calls)
    : id_(id), owner_(owner), calls_(calls), stream_(&context_) {
  service.RequestSession(&context_, &stream_, calls.queue(), calls.queue(), &on_opened_);
}

void SessionCall::Send(grpc::ByteBuffer message) {
  if (closing_.has_value()) return;
  if (outbox_.size() >= kMaxUnsent) {
    context_.TryCancel();
    return;
  }
  outbox_.emplace_back().Swap(&message);
  Pump();
}

void SessionCall::Close(const absl::Status& status) {
  if (!closing_.has_value()) closing_ = status;
  Pump();
}

void SessionCall::OnOpened(bool ok) {
  if (!ok) return calls_.Release(this);
  reading_ = true;
  owner_.OnOpened(id_, *this);
  read_(true);
}

void SessionCall::OnRead(bool ok) {
  if (!ok) return End(absl::OkStatus());
  const absl::Duration pause = Suspicion();
  if (paused_at_ - flooding_since_ > kLongestFlood) {
    LogWarning("cut off ", calls_.AddressOf(context_), ", which sends without pause");
    return End(Error(kExhausted, "the session sends too much"));
  }
  wire::Upward parsed;
  if (!grpc::SerializationTraits<wire::Upward>::Deserialize(&received_, &parsed).ok()) {
    return End(Error(kCorrupt, "a message does not parse"));
  }
  if (pause == absl::ZeroDuration()) {
    read_(true);
  } else {
    alarm_.Set(calls_.queue(), absl::ToChronoTime(absl::Now() + pause), &read_);
  }
  if (const std::optional<protocol::Upward> message = codec::Decode(parsed)) {
    owner_.OnMessage(id_, *message);
  }
}

absl::Duration SessionCall::Suspicion() {
  const absl::Time now = SteadyNow();
  const auto prices = static_cast<int64_t>(1 + (received_.Length() / kBytesForThePrice));
  charged_until_ = std::max(charged_until_, now) + prices * kPrice;
  if (charged_until_ <= now + kBurst) return absl::ZeroDuration();
  if (now - std::exchange(paused_at_, now) > kGap) flooding_since_ = now;
  return charged_until_ - now;
}

void SessionCall::End(const absl::Status& status) {
  if (!closing_.has_value()) closing_ = status;
  owner_.OnEnded(id_);
  reading_ = false;
  Pump();
}

void SessionCall::OnWritten(bool ok) {
  writing_ = false;
  if (!ok) outbox_.clear();
  Pump();
}

void SessionCall::Pump() {
  if (writing_) return;
  if (!outbox_.empty()) {
    writing_ = true;
    stream_.Write(outbox_.front(), &on_written_);
    outbox_.pop_front();
  } else if (closing_.has_value() && !finished_) {
    writing_ = finished_ = true;
    stream_.Finish(ToGrpc(*closing_), &on_written_);
  } else if (finished_ && !reading_) {
    calls_.Release(this);
  }
}

}  // namespace stayline::lighthouse
