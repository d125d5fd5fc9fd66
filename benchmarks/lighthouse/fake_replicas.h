// Many sessions with a lighthouse, each on a connection of its own, and all on one thread.

#ifndef STAYLINE_BENCHMARKS_LIGHTHOUSE_FAKE_REPLICAS_H_
#define STAYLINE_BENCHMARKS_LIGHTHOUSE_FAKE_REPLICAS_H_

#include <functional>
#include <list>
#include <memory>

#include "absl/time/time.h"
#include "grpcpp/generic/generic_stub.h"

#include "client/endpoint.h"
#include "codec/offers.h"
#include "protocol/messages.h"

namespace stayline::bench {

class FakeReplicas {
 public:
  // It sends heartbeats once it is welcomed, unless it only waits for its shards.
  class Session {
   public:
    Session(FakeReplicas& fakes, protocol::Hello identity);
    void Send(const protocol::Upward& message);
    // As when its process is killed.
    void Close();

    const protocol::Hello hello;
    int offers = 0;
    absl::Time offered_at;
    size_t offer_bytes = 0;
    bool told_of_change = false;
    Session* presence = nullptr;  // The same replica's, if it has one.
    // The latest, for incarnation 0 only: real replicas each rebuild theirs on a machine of its
    // own.
    protocol::Offer offer;

   private:
    friend class FakeReplicas;
    void OnRead(bool ok);
    void Pump();

    FakeReplicas& fakes_;
    grpc::GenericStub stub_;
    grpc::ClientContext context_;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
    grpc::ByteBuffer received_;
    codec::StreamDecoder decoder_;
    std::list<grpc::ByteBuffer> outbox_;
    bool writing_ = true;
    bool closed_ = false;
    absl::Duration interval_;
    protocol::Upward beat_;
    absl::Time beat_at_ = absl::InfiniteFuture();
    std::function<void(bool)> on_opened_;
    std::function<void(bool)> on_read_;
    std::function<void(bool)> on_written_;
  };

  explicit FakeReplicas(client::Endpoint lighthouse) : lighthouse_(std::move(lighthouse)) {}

  // Waits only if many others have yet to be welcomed.
  Session& Connect(const protocol::Hello& hello);
  void AwaitWelcomes();
  // Ends the program if `done` has not come true within a minute.
  void RunUntil(const std::function<bool()>& done);
  void RunFor(absl::Duration span);

  size_t size() const { return sessions_.size(); }
  // The sessions that the lighthouse has ended.
  int evicted() const { return evicted_; }

 private:
  const client::Endpoint lighthouse_;
  grpc::CompletionQueue queue_;
  std::list<Session> sessions_;
  absl::Time beats_at_ = absl::InfinitePast();
  int unwelcomed_ = 0;
  int evicted_ = 0;
};

}  // namespace stayline::bench

#endif  // STAYLINE_BENCHMARKS_LIGHTHOUSE_FAKE_REPLICAS_H_
