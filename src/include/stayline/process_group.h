// The façade over every backend and variant.

#ifndef STAYLINE_PROCESS_GROUP_H_
#define STAYLINE_PROCESS_GROUP_H_

#include <cstdint>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "stayline/buffer.h"
#include "stayline/errors.h"
#include "stayline/ids.h"
#include "stayline/operation.h"
#include "stayline/work.h"

namespace stayline {

// How long a live peer may keep the others waiting, unless set otherwise.
inline constexpr absl::Duration kDefaultTimeout = absl::Minutes(10);

struct ConfigureOptions {
  // The same on every rank, and never used before with any of these handles. Errors quote it.
  std::string id = {};
  // Every rank's handle(), in rank order. This group's own must be among them.
  std::vector<std::string> handles = {};
  // Bounds Configure, and then each operation.
  absl::Duration timeout = kDefaultTimeout;
  // What errors call each rank besides its number. Empty, or one for each handle.
  std::vector<std::string> names = {};
  // Makes Configure give up with kAborted. Unlike Abort, this also works before the call begins.
  std::stop_token cancel = {};
  // The flight record is logged when an operation fails, unless it was aborted. With this, it is
  // not logged for a lost peer either.
  bool expect_losses = false;
};

// A set of ranks that run collectives together, and that can be rebuilt with other members.
//
// All ranks must submit the same collectives in the same order; they run in that order. A rank
// whose operation fails closes its connections, so the failure reaches the others at once, and the
// group stays failed until the next Configure. The exceptions are kBadArgument and kUnsupported:
// such an operation never starts, and leaves the group as it was.
//
// Thread-safe. Subclassing outside Stayline is not supported.
class ProcessGroup {
 public:
  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  // The innermost group, when its last owner lets go, aborts what is in flight and returns once
  // nothing touches the callers' buffers and the messages that it has sent have arrived. A group
  // that wraps another, or follows a Manager, only lets go.
  virtual ~ProcessGroup() = default;

  // Tells peers how to reach this group, for all its life. It holds a secret: do not log it.
  virtual std::string handle() const = 0;

  // Aborts the present membership and builds a new one, returning when all ranks have joined.
  // An operation submitted meanwhile fails with kAborted.
  virtual absl::Status Configure(const ConfigureOptions& options) = 0;

  // Names the group's GPU, as BackendOptions::device_ids does, so that Configure sets NCCL up and
  // the first operation need not. kBadArgument if it has another.
  virtual absl::Status UseGpu(int /*index*/) { return absl::OkStatus(); }
  // The GPU whose buffers the group gives to NCCL, if it does and knows which.
  virtual std::optional<int> nccl_gpu() const { return std::nullopt; }

  // Starts an operation. Every error comes back through the Work.
  virtual Work Submit(Operation operation) = 0;

  // Fails a Configure in progress and all operations until the next one, with kAborted and
  // `reason`. Does not wait for them. May be called from any thread, any number of times.
  virtual void Abort(const std::string& reason) = 0;

  // The first error since Configure.
  virtual absl::Status status() const = 0;

  // The last operations since Configure and how each went, a line for each, for people to read.
  virtual std::string FlightRecord() const = 0;

  // A group that was never configured is alone: rank 0 of 1.
  virtual Rank rank() const = 0;
  virtual int size() const = 0;

  // Submits an operation and waits for it.
  absl::Status Run(Operation operation);

  // Shorthands for Run(Operation::...).
  absl::Status AllReduce(Buffer buffer, ReduceOp op = ReduceOp::kSum);
  absl::Status Reduce(Buffer buffer, Rank root, ReduceOp op = ReduceOp::kSum);
  absl::Status ReduceScatter(PerRank inputs, Buffer output, ReduceOp op = ReduceOp::kSum);
  absl::Status Broadcast(Buffer buffer, Rank root);
  absl::Status AllGather(Buffer input, PerRank outputs);
  absl::Status Gather(Buffer input, PerRank outputs, Rank root);
  absl::Status Scatter(PerRank inputs, Buffer output, Rank root);
  absl::Status AllToAll(PerRank inputs, PerRank outputs);
  absl::Status Barrier();
  absl::Status Send(Buffer input, Rank to, int64_t tag = 0);
  absl::Status Recv(Buffer output, Rank from, int64_t tag = 0);

 protected:
  ProcessGroup() = default;
};

}  // namespace stayline

#endif  // STAYLINE_PROCESS_GROUP_H_
