// The calls in progress on a completion queue. All of this runs on the thread that polls it.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_CALLS_H_
#define STAYLINE_LIGHTHOUSE_SERVER_CALLS_H_

#include <deque>
#include <functional>

#include "grpcpp/completion_queue.h"
#include "grpcpp/server_context.h"

#include "lighthouse/quorum/effects.h"
#include "protocol/messages.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::lighthouse {

// Each tag on the queue points to one of these, which is called with the event's result.
using Completion = std::function<void(bool ok)>;

// One Session stream, from waiting for a caller to its last event.
class SessionCall {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void OnOpened(SessionId id) = 0;
    virtual void OnMessage(SessionId id, const protocol::Upward& message) = 0;
    virtual void OnEnded(SessionId id) = 0;
    // Nothing on the queue refers to the call any more. Destroy it after this event.
    virtual void OnDone(SessionId id) = 0;
  };

  SessionCall(SessionId id, Owner& owner, wire::Lighthouse::AsyncService& service,
              grpc::ServerCompletionQueue& queue);

  // A caller that does not take its messages is cut off.
  void Send(const protocol::Downward& message);
  // Ends the stream after what has been sent.
  void Close();

 private:
  void OnOpened(bool ok);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  // Starts the next write or the end of the stream, and reports when all is done.
  void Pump();

  const SessionId id_;
  Owner& owner_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<wire::Downward, wire::Upward> stream_;
  wire::Upward received_;
  std::deque<protocol::Downward> outbox_;

  bool reading_ = false;
  bool writing_ = false;
  bool closing_ = false;
  bool finished_ = false;

  Completion on_opened_ = [this](bool ok) { OnOpened(ok); };
  Completion on_read_ = [this](bool ok) { OnRead(ok); };
  Completion on_written_ = [this](bool ok) { OnWritten(ok); };
};

// One GetStatus call.
class StatusCall {
 public:
  // `answer` is called when a request comes, and `done` when the call may be destroyed.
  StatusCall(std::function<wire::StatusReply()> answer, std::function<void()> done,
             wire::Lighthouse::AsyncService& service, grpc::ServerCompletionQueue& queue);

 private:
  grpc::ServerContext context_;
  wire::StatusRequest request_;
  grpc::ServerAsyncResponseWriter<wire::StatusReply> responder_;
  Completion on_answered_;
  Completion on_request_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_CALLS_H_
