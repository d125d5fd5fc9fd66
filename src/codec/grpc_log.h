// gRPC writes to standard error by itself, and a peer can make it do so at will. Both the
// lighthouse and its callers rein that in.

#ifndef STAYLINE_CODEC_GRPC_LOG_H_
#define STAYLINE_CODEC_GRPC_LOG_H_

#include <atomic>
#include <cstdint>

#include "absl/strings/match.h"
#include "grpcpp/version_info.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/log.h"
#include "grpc/support/log.h"

namespace stayline::codec {

// From now on gRPC's lines go to our log, at most one in ten seconds, unless $GRPC_VERBOSITY is
// set. A failed handshake gets none, since the error of its call says more. Later versions of gRPC
// have no such hook, and log through Abseil.
inline void LimitGrpcLog() {
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65
  if (!Environment("GRPC_VERBOSITY").empty()) return;
  gpr_set_log_function([](gpr_log_func_args* line) {
    static std::atomic<int64_t> quiet_until = 0;
    const int64_t now = absl::ToUnixSeconds(SteadyNow());
    if (absl::StartsWith(line->message, "Handshake failed")) return;
    if (now < quiet_until && !absl::StartsWithIgnoreCase(line->message, "assert")) return;
    quiet_until = now + 10;
    LogWarning("gRPC: ", line->message);
  });
#endif
}

}  // namespace stayline::codec

#endif  // STAYLINE_CODEC_GRPC_LOG_H_
