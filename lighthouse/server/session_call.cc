#include "lighthouse/server/session_call.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "codec/lighthouse.h"

namespace stayline::lighthouse {
namespace {

constexpr size_t kMaxUnsent = 256;

// A message counts once, and once more for each kBytesPerCount of its size.
constexpr int kCountsPerSecond = 5000;
constexpr int kCountsInABurst = 2000;
constexpr size_t kBytesPerCount = 16 << 10;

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
  // Not `refused`, after which a replica gives up. It trains on past a lighthouse that is set up
  // wrongly, as it would past one that is down.
  if (const absl::Status known = calls_.Authenticate(context_); !known.ok()) return End(known);
  stream_.Read(&received_, &on_read_);
}

void SessionCall::OnRead(bool ok) {
  if (!ok) return End(absl::OkStatus());
  if (const absl::Status allowed = Charge(); !allowed.ok()) {
    LogWarning("cut off ", context_.peer(), ": ", allowed.message());
    return End(allowed);
  }
  wire::Upward parsed;
  if (!grpc::SerializationTraits<wire::Upward>::Deserialize(&received_, &parsed).ok()) {
    return End(Error(kCorrupt, "a message does not parse"));
  }
  stream_.Read(&received_, &on_read_);
  if (const std::optional<protocol::Upward> message = codec::Decode(parsed)) {
    owner_.OnMessage(id_, *message);
  }
}

absl::Status SessionCall::Charge() {
  constexpr absl::Duration kOneCount = absl::Microseconds(1'000'000 / kCountsPerSecond);
  const absl::Time now = SteadyNow();
  const auto counts = static_cast<int64_t>(1 + (received_.Length() / kBytesPerCount));
  charged_until_ = std::max(charged_until_, now) + counts * kOneCount;
  if (charged_until_ <= now + kCountsInABurst * kOneCount) return absl::OkStatus();
  return Error(kExhausted, "the session sent more than ", kCountsPerSecond, " messages a second");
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
