#include "client/requests.h"

#include "base/status.h"
#include "client/channel.h"
#include "codec/operator.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::client {
namespace {

template <typename Request, typename Reply>
absl::StatusOr<Reply> Ask(const Endpoint& lighthouse, absl::Duration timeout,
                          grpc::Status (wire::Lighthouse::Stub::*method)(grpc::ClientContext*,
                                                                         const Request&, Reply*),
                          const Request& request) {
  grpc::ClientContext call;
  Authorize(call, lighthouse);
  call.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  Reply reply;
  const grpc::Status status =
      (*wire::Lighthouse::NewStub(Dial(lighthouse)).*method)(&call, request, &reply);
  if (!status.ok()) return Translate(status, lighthouse);
  return reply;
}

}  // namespace

absl::StatusOr<wire::StatusReply> FetchStatus(const Endpoint& lighthouse, absl::Duration timeout) {
  return Ask(lighthouse, timeout, &wire::Lighthouse::Stub::GetStatus, {});
}

absl::StatusOr<std::vector<ReplicaName>> Dismiss(const Endpoint& lighthouse,
                                                 const protocol::DismissRequest& request,
                                                 absl::Duration timeout) {
  ASSIGN_OR_RETURN(
      const wire::DismissReply reply,
      Ask(lighthouse, timeout, &wire::Lighthouse::Stub::Dismiss, codec::Encode(request)));
  return codec::Decode(reply);
}

}  // namespace stayline::client
