#include "client/grpc_link.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"

#include "base/mutex.h"
#include "base/status.h"
#include "client/channel.h"
#include "codec/lighthouse.h"
#include "codec/offers.h"
#include "net/forks.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::client {
namespace {

// Well within the time that a restarted lighthouse gives replicas to come back.
constexpr absl::Duration kReconnectDelay = absl::Milliseconds(100);

using Stream = grpc::ClientReaderWriter<wire::Upward, wire::Downward>;

// gRPC does not give its socket away, but says where it leads: "ipv4:10.0.0.1:29510".
void KeepFromForks(const grpc::ClientContext& call) {
  net::KeepFromForks([uri = call.peer()](const net::HostPort& end) {
    return absl::EndsWith(uri, absl::StrCat(":", end.port)) &&
           absl::StrContains(uri, absl::StripPrefix(end.host, "::ffff:"));
  });
}

// One thread connects and reads. While there is a stream, a second one writes.
class GrpcLink final : public Link {
 public:
  explicit GrpcLink(Endpoint lighthouse) : lighthouse_(std::move(lighthouse)) {}

  ~GrpcLink() override {
    {
      const MutexLock lock(mutex_);
      over_ = true;
      if (call_ != nullptr) call_->TryCancel();
    }
    changed_.NotifyAll();
    if (reader_.joinable()) reader_.join();
  }

  void Start(LinkObserver& observer) override {
    reader_ = std::thread([this, &observer] {
      do {
        observer.OnDisconnected(RunStream(observer));
      } while (PauseBeforeRetry());
    });
  }

  void Send(protocol::Upward message) override {
    const MutexLock lock(mutex_);
    over_ |= std::holds_alternative<protocol::Leave>(message);
    if (streaming_) outbox_.push_back(std::move(message));
    changed_.NotifyAll();
  }

 private:
  absl::Status RunStream(LinkObserver& observer) {
    const std::unique_ptr<wire::Lighthouse::Stub> stub =
        wire::Lighthouse::NewStub(Dial(lighthouse_));
    grpc::ClientContext call;
    SetCall(&call);
    const std::unique_ptr<Stream> stream = stub->Session(&call);
    SetStreaming(true);
    observer.OnConnected();
    std::thread writer([&] { Write(*stream, observer); });
    const absl::Status read = Read(call, *stream, observer);
    if (!read.ok()) call.TryCancel();
    const bool was_welcomed = IsWelcomed();
    SetStreaming(false);
    writer.join();
    SetCall(nullptr);
    const grpc::Status end = stream->Finish();
    // The certificates have worked then, so advice on them would mislead.
    if (read.ok())
      return Translate(end, was_welcomed ? Endpoint{lighthouse_.address} : lighthouse_);
    return Annotate(read, "cannot understand the lighthouse at ", lighthouse_.address.ToString());
  }

  // Until the stream ends, which is OK, or has to be ended.
  absl::Status Read(const grpc::ClientContext& call, Stream& stream, LinkObserver& observer) {
    codec::StreamDecoder decoder;
    for (wire::Downward received; stream.Read(&received);) {
      ASSIGN_OR_RETURN(const std::optional<protocol::Downward> message, decoder.Decode(received));
      if (!message.has_value()) continue;
      if (received.has_welcome()) KeepFromForks(call);
      {
        const MutexLock lock(mutex_);
        over_ |= received.has_finished() || received.has_refused() || received.has_shards_met();
        if (const auto* welcome = std::get_if<protocol::Welcome>(&*message)) {
          heartbeat_interval_ = std::max(welcome->heartbeat_interval, absl::Milliseconds(1));
          changed_.NotifyAll();
        }
      }
      observer.OnMessage(*message);
    }
    return absl::OkStatus();
  }

  void Write(Stream& stream, LinkObserver& observer) {
    for (absl::Time last_beat = SteadyNow();;) {
      std::deque<protocol::Upward> batch;
      {
        const MutexLock lock(mutex_);
        while (streaming_ && outbox_.empty() &&
               changed_.Wait(mutex_, last_beat + heartbeat_interval_)) {
        }
        if (!streaming_) return;
        batch.swap(outbox_);
      }
      if (batch.empty()) {
        last_beat = SteadyNow();
        observer.OnHeartbeatDue();
      }
      for (const protocol::Upward& message : batch) {
        if (!stream.Write(codec::Encode(message))) return;
      }
    }
  }

  bool IsWelcomed() {
    const MutexLock lock(mutex_);
    return heartbeat_interval_ != absl::InfiniteDuration();
  }

  void SetCall(grpc::ClientContext* call) {
    const MutexLock lock(mutex_);
    call_ = call;
    if (over_ && call_ != nullptr) call_->TryCancel();
  }

  void SetStreaming(bool streaming) {
    const MutexLock lock(mutex_);
    streaming_ = streaming;
    heartbeat_interval_ = absl::InfiniteDuration();
    outbox_.clear();
    changed_.NotifyAll();
  }

  // Returns false if there is to be no further attempt.
  bool PauseBeforeRetry() {
    const MutexLock lock(mutex_);
    const absl::Time deadline = SteadyNow() + kReconnectDelay;
    while (!over_ && changed_.Wait(mutex_, deadline)) {
    }
    return !over_;
  }

  const Endpoint lighthouse_;

  Mutex mutex_;
  CondVar changed_;
  bool over_ ABSL_GUARDED_BY(mutex_) = false;
  bool streaming_ ABSL_GUARDED_BY(mutex_) = false;
  grpc::ClientContext* call_ ABSL_GUARDED_BY(mutex_) = nullptr;
  absl::Duration heartbeat_interval_ ABSL_GUARDED_BY(mutex_);
  std::deque<protocol::Upward> outbox_ ABSL_GUARDED_BY(mutex_);

  std::thread reader_;
};

}  // namespace

std::unique_ptr<Link> MakeGrpcLink(const Endpoint& lighthouse) {
  return std::make_unique<GrpcLink>(lighthouse);
}

}  // namespace stayline::client
