// The calls in progress on a completion queue. All of this runs under the server's lock.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_CALLS_H_
#define STAYLINE_LIGHTHOUSE_SERVER_CALLS_H_

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "grpcpp/completion_queue.h"
#include "grpcpp/server_context.h"
#include "grpcpp/support/async_unary_call.h"

#include "lighthouse/server/peers.h"

namespace stayline::lighthouse {

// Each tag on the queue points to one of these, which is called with the event's result.
using Completion = std::function<void(bool ok)>;

// Ends a unary call. It must be called exactly once, now or later.
template <typename Reply>
using Respond = std::function<void(const absl::StatusOr<Reply>&)>;

grpc::Status ToGrpc(const absl::Status& status);

// Owns them.
class Calls {
 public:
  Calls(grpc::ServerCompletionQueue& queue, const Peers& peers) : queue_(queue), peers_(peers) {}

  grpc::ServerCompletionQueue* queue() const { return &queue_; }
  // For the log.
  std::string AddressOf(const grpc::ServerContext& call) const {
    return peers_.Find(call.peer()).address;
  }

  template <typename Call, typename... Arguments>
  Call& Start(Arguments&&... arguments) {
    auto call = std::make_shared<Call>(std::forward<Arguments>(arguments)...);
    calls_[call.get()] = call;
    return *call;
  }
  // Nothing on the queue refers to `call` any more. The next Sweep destroys it.
  void Release(const void* call) { released_.push_back(call); }
  // Returns whether any are left.
  bool Sweep();

  // The generated method that waits for a unary call.
  template <typename Service, typename Request, typename Reply>
  using Expect = void (Service::*)(grpc::ServerContext*, Request*,
                                   grpc::ServerAsyncResponseWriter<Reply>*, grpc::CompletionQueue*,
                                   grpc::ServerCompletionQueue*, void*);

  // Has answer(request, respond) deal with each such call, until the server shuts down.
  template <typename Service, typename Request, typename Reply, typename Answer>
  void Serve(std::type_identity_t<Service>& service, Expect<Service, Request, Reply> expect,
             Answer answer) {
    auto& call = Start<Unary<Request, Reply>>();
    call.on_answered = [this, &call](bool) { Release(&call); };
    call.on_request = [=, this, &service, &call](bool ok) {
      if (!ok) return Release(&call);
      Serve<Service>(service, expect, answer);
      const Respond<Reply> respond = std::bind_front(&Unary<Request, Reply>::Finish, &call);
      answer(call.request, respond);
    };
    (service.*expect)(&call.context, &call.request, &call.responder, queue(), queue(),
                      &call.on_request);
  }

 private:
  template <typename Request, typename Reply>
  struct Unary {
    void Finish(const absl::StatusOr<Reply>& reply) {
      reply.ok() ? responder.Finish(*reply, grpc::Status::OK, &on_answered)
                 : responder.FinishWithError(ToGrpc(reply.status()), &on_answered);
    }

    grpc::ServerContext context;
    Request request;
    grpc::ServerAsyncResponseWriter<Reply> responder{&context};
    Completion on_request;
    Completion on_answered;
  };

  grpc::ServerCompletionQueue& queue_;
  const Peers& peers_;
  std::unordered_map<const void*, std::shared_ptr<void>> calls_;
  std::vector<const void*> released_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_CALLS_H_
