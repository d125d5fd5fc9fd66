#include "protocol/checks.h"

#include "base/status.h"
#include "base/text.h"

namespace stayline::protocol {

absl::Status CheckHello(const Hello& hello) {
  RETURN_IF_ERROR(CheckName("job's name", hello.job));
  RETURN_IF_ERROR(CheckName("replica's name", hello.replica.text));
  if (!hello.run_id.empty()) RETURN_IF_ERROR(CheckName("run id", hello.run_id));
  if (hello.min_replicas < 1 || hello.min_replicas > kMaxReplicas) {
    return Error(kBadArgument, "min_replicas is ", hello.min_replicas, "; it must be from 1 to ",
                 kMaxReplicas);
  }
  if (hello.shard < 0 || hello.shard >= hello.shard_count) {
    return Error(kBadArgument, "there is no shard ", hello.shard, " of ", hello.shard_count);
  }
  if (hello.shard_count != 1) {
    return Error(kUnsupported, "replicas of ", hello.shard_count, " shards are not supported");
  }
  return absl::OkStatus();
}

absl::Status CheckLayout(const Layout& own, const Layout& theirs, const ReplicaName& peer) {
  const auto differs = [](const auto&... pieces) {
    return Error(kRanksDisagree, "this replica's state differs from the job's: ", pieces...);
  };
  for (const auto& [name, signature] : theirs.signatures) {
    const auto found = own.signatures.find(name);
    if (found == own.signatures.end()) {
      return differs(peer.text, " has '", name, "', which is not registered here");
    }
    if (found->second != signature) {
      return differs("'", name, "' is ", found->second, " here, and ", signature, " on ",
                     peer.text);
    }
  }
  for (const auto& [name, signature] : own.signatures) {
    if (!theirs.signatures.contains(name)) {
      return differs("'", name, "' is registered here, but not on ", peer.text);
    }
  }
  return absl::OkStatus();
}

}  // namespace stayline::protocol
