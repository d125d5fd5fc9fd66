// The limit on open files. The usual soft limit of 1,024 is too low for a launcher of 200 replicas.

#ifndef STAYLINE_CLI_DESCRIPTORS_H_
#define STAYLINE_CLI_DESCRIPTORS_H_

#include "absl/status/status.h"

namespace stayline::cli {

// Raises the soft limit to the hard one, for this process and so for those that it starts.
// kExhausted, with what is needed and how to get it, if that is too low for such a job.
absl::Status AllowDescriptorsFor(int replicas, int shards, bool own_lighthouse);
// The most replicas for which that limit is enough.
int ReplicasWithinLimit(int shards, bool own_lighthouse);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_DESCRIPTORS_H_
