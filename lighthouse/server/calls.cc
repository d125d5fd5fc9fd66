#include "lighthouse/server/calls.h"

#include <string>

namespace stayline::lighthouse {

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

bool Calls::Sweep() {
  for (const void* call : released_) calls_.erase(call);
  released_.clear();
  return !calls_.empty();
}

}  // namespace stayline::lighthouse
