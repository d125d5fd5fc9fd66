#include "benchmarks/lighthouse/fake_replicas.h"

#include <cstdlib>
#include <iostream>
#include <utility>

#include "base/clock.h"
#include "client/channel.h"
#include "codec/lighthouse.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::bench {
namespace {

constexpr int kMostUnwelcomed = 64;
constexpr size_t kLargerOnlyOffers = 1500;
constexpr absl::Duration kBeatScan = absl::Milliseconds(25);

}  // namespace

FakeReplicas::Session::Session(FakeReplicas& fakes, protocol::Hello identity)
    : hello(std::move(identity)),
      fakes_(fakes),
      stub_(client::Dial(fakes.lighthouse_)),
      on_opened_([this](bool ok) {
        stream_->Read(&received_, &on_read_);
        on_written_(ok);
      }),
      on_read_([this](bool ok) { OnRead(ok); }),
      on_written_([this](bool ok) {
        writing_ = !ok;
        Pump();
      }) {
  stream_ = stub_.PrepareCall(&context_, "/stayline.wire.Lighthouse/Session", &fakes.queue_);
  stream_->StartCall(&on_opened_);
  Send(hello);
}

void FakeReplicas::Session::Send(const protocol::Upward& message) {
  const grpc::Slice bytes(codec::Encode(message).SerializeAsString());
  outbox_.emplace_back(&bytes, 1);
  Pump();
}

void FakeReplicas::Session::Close() {
  closed_ = true;
  beat_at_ = absl::InfiniteFuture();
  context_.TryCancel();
  if (presence != nullptr) presence->Close();
}

void FakeReplicas::Session::OnRead(bool ok) {
  if (!ok) {
    if (!closed_) ++fakes_.evicted_;
    return;
  }
  const size_t bytes = received_.Length();
  const bool checks = hello.incarnation == 0;
  wire::Downward message;
  if (bytes > kLargerOnlyOffers && !checks) {
    message.mutable_offer();
  } else {
    (void)grpc::SerializationTraits<wire::Downward>::Deserialize(&received_, &message);
  }
  received_.Clear();
  if (message.has_offer()) {
    ++offers;
    offered_at = SteadyNow();
    offer_bytes = bytes;
    if (checks) offer = std::get<protocol::Offer>(decoder_.Decode(message).value().value());
  } else if (message.has_welcome()) {
    --fakes_.unwelcomed_;
    interval_ = absl::Milliseconds(message.welcome().heartbeat_interval_ms());
    beat_ = hello.standing;
    if (hello.presence) {
      interval_ *= 2;
      beat_ = protocol::Presence{};
    }
    if (!hello.rendezvous.has_value()) beat_at_ = SteadyNow() + interval_;
  } else if (message.has_presence_reply()) {
    beat_ = protocol::Presence{message.presence_reply().lighthouse()};
  } else if (message.has_revoked() || message.has_change_wanted()) {
    told_of_change = true;
  }
  stream_->Read(&received_, &on_read_);
}

void FakeReplicas::Session::Pump() {
  if (writing_ || outbox_.empty()) return;
  writing_ = true;
  stream_->Write(outbox_.front(), &on_written_);
  outbox_.pop_front();
}

FakeReplicas::Session& FakeReplicas::Connect(const protocol::Hello& hello) {
  RunUntil([this] { return unwelcomed_ < kMostUnwelcomed; });
  ++unwelcomed_;
  return sessions_.emplace_back(*this, hello);
}

void FakeReplicas::AwaitWelcomes() {
  RunUntil([this] { return unwelcomed_ == 0; });
}

void FakeReplicas::RunUntil(const std::function<bool()>& done) {
  const absl::Time deadline = SteadyNow() + absl::Minutes(1);
  while (!done()) {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, gpr_time_from_millis(5, GPR_TIMESPAN)) ==
        grpc::CompletionQueue::GOT_EVENT) {
      (*static_cast<std::function<void(bool)>*>(tag))(ok);
    }
    const absl::Time now = SteadyNow();
    if (now >= deadline) {
      std::cerr << "stuck, with " << evicted_ << " of " << size() << " sessions ended\n";
      std::_Exit(EXIT_FAILURE);
    }
    if (now < beats_at_) continue;
    for (Session& session : sessions_) {
      if (now < session.beat_at_) continue;
      session.beat_at_ = std::max(session.beat_at_ + session.interval_, now);
      if (!session.writing_) session.Send(session.beat_);
    }
    beats_at_ = SteadyNow() + kBeatScan;
  }
}

void FakeReplicas::RunFor(absl::Duration span) {
  RunUntil([end = SteadyNow() + span] { return SteadyNow() >= end; });
}

}  // namespace stayline::bench
