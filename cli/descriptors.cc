#include "cli/descriptors.h"

#include <sys/resource.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <utility>

#include "base/fd.h"
#include "base/status.h"
#include "net/credentials.h"

namespace stayline::cli {
namespace {

// The log, the snapshots, the fork server, gRPC, and the pipes of a process that is being started.
constexpr int64_t kForTheLauncher = 64;
// Two pipes of output, the lifeline, and handles of the process and of a trainer inside a script.
constexpr int64_t kForEachProcess = 5;
// The socket, and the pair by which the lighthouse passes on what it has decrypted.
constexpr int64_t kForAConnectionWithTls = 3;
// What one process of a replica holds, however large the job. Shard 0 adds one for each sibling.
constexpr int64_t kInAReplica = 128;

// A replica has a status page, and at its start each shard has a connection to the lighthouse.
absl::StatusOr<int64_t> ForEachReplica(int shards, bool own_lighthouse) {
  ASSIGN_OR_RETURN(const net::Token token, net::Token::FromEnvironment());
  const int64_t for_a_connection = token.empty() ? 1 : kForAConnectionWithTls;
  return 1 + (shards * (kForEachProcess + (own_lighthouse ? for_a_connection : 0)));
}

}  // namespace

absl::Status AllowDescriptorsFor(int replicas, int shards, bool own_lighthouse) {
  const rlim_t limit = RaiseDescriptorLimit();
  ASSIGN_OR_RETURN(const int64_t for_each_replica, ForEachReplica(shards, own_lighthouse));
  const int64_t needed =
      std::max(kForTheLauncher + (replicas * for_each_replica), kInAReplica + shards - 1);
  if (std::cmp_less_equal(needed, limit)) return absl::OkStatus();
  return Error(kExhausted, "this job needs up to ", needed, " open files in one process, and the ",
               "hard limit is ", limit, "; raise it with `ulimit -n ", needed,
               "` as root, with nofile in /etc/security/limits.conf, LimitNOFILE in a systemd ",
               "unit or `docker run --ulimit nofile=", needed, "`",
               replicas > 1 ? ", or divide the replicas among several launchers" : "");
}

int ReplicasWithinLimit(int shards, bool own_lighthouse) {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  const auto spare =
      static_cast<int64_t>(std::min<rlim_t>(limit.rlim_cur, INT_MAX)) - kForTheLauncher;
  return static_cast<int>(spare / ForEachReplica(shards, own_lighthouse).value_or(INT_MAX));
}

}  // namespace stayline::cli
