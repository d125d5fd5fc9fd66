// Lets torchft's replicas use this lighthouse, as a second Service of its server.

#ifndef STAYLINE_LIGHTHOUSE_TORCHFT_ADAPTER_H_
#define STAYLINE_LIGHTHOUSE_TORCHFT_ADAPTER_H_

#include <memory>

#include "absl/time/time.h"

#include "lighthouse/quorum/settings.h"
#include "lighthouse/server/server.h"

namespace stayline::lighthouse::torchft {

// torchft has no names for jobs, so all its replicas are one job, which is shown as this.
inline constexpr const char* kJob = "torchft";
inline constexpr absl::Duration kDefaultHeartbeatTimeout = absl::Seconds(5);

// Serves torchft's LighthouseService, to anybody: its clients cannot send a token.
std::shared_ptr<Service> MakeAdapter(const Settings& settings);

}  // namespace stayline::lighthouse::torchft

#endif  // STAYLINE_LIGHTHOUSE_TORCHFT_ADAPTER_H_
