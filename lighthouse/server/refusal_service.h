// What the public server answers to every call that it has no service for: why the Gate did not
// admit the caller.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_REFUSAL_SERVICE_H_
#define STAYLINE_LIGHTHOUSE_SERVER_REFUSAL_SERVICE_H_

#include "grpcpp/generic/async_generic_service.h"

#include "base/environment.h"
#include "base/status.h"
#include "lighthouse/server/calls.h"
#include "lighthouse/server/peers.h"

namespace stayline::lighthouse {

// It ends the call with an error, and does not send `refused`, after which a replica would give up.
// So a quorum trains on past a lighthouse that is set up wrongly, as it would past one that is
// down.
class RefusalService final : public grpc::CallbackGenericService {
 public:
  explicit RefusalService(Peers& peers) : peers_(peers) {}

  grpc::ServerGenericBidiReactor* CreateReactor(grpc::GenericCallbackServerContext* call) override {
    Peers::Peer peer = peers_.Find(call->peer());
    peer.verdict.Update(Error(absl::StatusCode::kUnauthenticated, "it wants its ", kTokenVariable,
                              ", or other certificates"));
    peers_.LogRefusal(peer.address,
                      absl::StrCat("the caller was told \"", peer.verdict.message(), "\""));
    return new Reactor(peer.verdict);
  }

 private:
  class Reactor final : public grpc::ServerGenericBidiReactor {
   public:
    explicit Reactor(const absl::Status& refusal) { Finish(ToGrpc(refusal)); }
    void OnDone() override { delete this; }
  };

  Peers& peers_;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_REFUSAL_SERVICE_H_
