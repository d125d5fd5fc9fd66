// The server's end of one replica's stream. Sessions owns these, under the server's lock.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_SESSION_CALL_H_
#define STAYLINE_LIGHTHOUSE_SERVER_SESSION_CALL_H_

#include <list>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "grpcpp/alarm.h"
#include "grpcpp/support/byte_buffer.h"

#include "lighthouse/quorum/effects.h"
#include "lighthouse/server/calls.h"
#include "protocol/messages.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::lighthouse {

// Sessions carry raw bytes, so that all members' offers can share those of their quorum.
using LighthouseService =
    wire::Lighthouse::WithRawMethod_Session<wire::Lighthouse::WithAsyncMethod_GetStatus<
        wire::Lighthouse::WithAsyncMethod_Dismiss<wire::Lighthouse::WithAsyncMethod_Scale<
            wire::Lighthouse::WithAsyncMethod_Report<wire::Lighthouse::Service>>>>>;

// One Session stream, from waiting for a caller to its last event. A caller that sends too much, or
// does not take its messages, is cut off.
class SessionCall {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    virtual void OnOpened(SessionId id, SessionCall& call) = 0;
    virtual void OnMessage(SessionId id, const protocol::Upward& message) = 0;
    // The call must not be used afterwards.
    virtual void OnEnded(SessionId id) = 0;
  };

  SessionCall(SessionId id, Owner& owner, LighthouseService& service, Calls& calls);

  void Send(grpc::ByteBuffer message);
  // Ends the stream after what has been sent.
  void Close(const absl::Status& status = absl::OkStatus());

 private:
  void OnOpened(bool ok);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  // For the message just received. Returns how long the next has to wait.
  absl::Duration Suspicion();
  void End(const absl::Status& status);
  // Starts the next write or the end of the stream, and releases the call when all is done.
  void Pump();

  const SessionId id_;
  Owner& owner_;
  Calls& calls_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_;
  grpc::ByteBuffer received_;
  std::list<grpc::ByteBuffer> outbox_;

  absl::Time charged_until_;
  absl::Time flooding_since_;
  absl::Time paused_at_;
  grpc::Alarm alarm_;

  bool reading_ = false;
  bool writing_ = false;
  std::optional<absl::Status> closing_;
  bool finished_ = false;

  Completion on_opened_ = [this](bool ok) { OnOpened(ok); };
  Completion read_ = [this](bool) { stream_.Read(&received_, &on_read_); };
  Completion on_read_ = [this](bool ok) { OnRead(ok); };
  Completion on_written_ = [this](bool ok) { OnWritten(ok); };
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_SESSION_CALL_H_
