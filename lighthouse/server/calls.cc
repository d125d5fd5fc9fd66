#include "lighthouse/server/calls.h"

#include <string>

#include "base/clock.h"
#include "base/log.h"

namespace stayline::lighthouse {

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

absl::Status Calls::Authenticate(const grpc::ServerContext& call) {
  const auto header = call.client_metadata().find("authorization");
  absl::Status status =
      token_.Check(header == call.client_metadata().end()
                       ? absl::string_view()
                       : absl::string_view(header->second.data(), header->second.size()));
  // A replica that is refused tries ten times a second.
  if (!status.ok() && SteadyNow() >= refusal_logged_at_ + absl::Seconds(10)) {
    refusal_logged_at_ = SteadyNow();
    LogWarning("refused ", call.peer(), ", which lacks the token");
  }
  return status;
}

bool Calls::Sweep() {
  for (const void* call : released_) calls_.erase(call);
  released_.clear();
  return !calls_.empty();
}

}  // namespace stayline::lighthouse
