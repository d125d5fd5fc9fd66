// Checks that a replica and the lighthouse both make.

#ifndef STAYLINE_PROTOCOL_CHECKS_H_
#define STAYLINE_PROTOCOL_CHECKS_H_

#include <cstdint>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

#include "protocol/messages.h"

namespace stayline::protocol {

// Whether the names and numbers in `hello` are within the limits.
absl::Status CheckHello(const Hello& hello);
absl::Status CheckSize(const Layout& layout);
absl::Status CheckReady(const Ready& ready, const Hello& hello);

// kRanksDisagree, naming both, unless the replicas are cut into the same number of shards.
absl::Status CheckShardCount(const Hello& own, const Hello& theirs);

// kRanksDisagree, naming the first difference, unless a replica with the layout `own` is part of
// the same job as `peer`, and can exchange state with it.
absl::Status CheckLayout(const Layout& own, const Layout& theirs, const ReplicaName& peer);

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_CHECKS_H_
