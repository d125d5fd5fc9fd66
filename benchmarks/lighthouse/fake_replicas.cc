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

std::optional<protocol::Downward> Parse(grpc::ByteBuffer& bytes) {
  wire::Downward message;
  if (!grpc::SerializationTraits<wire::Downward>::Deserialize(&bytes, &message).ok()) return {};
  return codec::Decode(message);
}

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
  client::Authorize(context_, fakes.lighthouse_);
  stream_ = stub_.PrepareCall(&context_, "/stayline.wire.Lighthouse/Session", &fakes.queue_);
  stream_->StartCall(&on_opened_);
  Send(hello);
}

void FakeReplicas::Session::Send(const protocol::Upward& message) {
  const grpc::Slice bytes(codec::Encode(message).SerializeAsString());
  outbox_.emplace_back(&bytes, 1);
  Pump();
}

protocol::Offer FakeReplicas::Session::ParseOffer() {
  return std::get<protocol::Offer>(Parse(offer_).value());
}

void FakeReplicas::Session::OnRead(bool ok) {
  if (!ok) {
    ++fakes_.evicted_;
    return;
  }
  if (received_.Length() > kLargerOnlyOffers) {
    ++offers;
    offered_at = SteadyNow();
    offer_bytes = received_.Length();
    // One member of each job keeps it, to check.
    if (hello.incarnation == 0) offer_.Swap(&received_);
    received_.Clear();
  } else if (const std::optional<protocol::Downward> message = Parse(received_)) {
    if (const auto* welcome = std::get_if<protocol::Welcome>(&*message)) {
      --fakes_.unwelcomed_;
      interval_ = welcome->heartbeat_interval;
      if (!hello.rendezvous.has_value()) beat_at_ = SteadyNow() + interval_;
    }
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
      if (!session.writing_) session.Send(session.hello.standing);
    }
    beats_at_ = SteadyNow() + kBeatScan;
  }
}

void FakeReplicas::RunFor(absl::Duration span) {
  RunUntil([end = SteadyNow() + span] { return SteadyNow() >= end; });
}

}  // namespace stayline::bench
