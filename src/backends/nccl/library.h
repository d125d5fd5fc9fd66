// All that Stayline asks of NCCL, with none of its types. It is loaded when it is first needed.

#ifndef STAYLINE_BACKENDS_NCCL_LIBRARY_H_
#define STAYLINE_BACKENDS_NCCL_LIBRARY_H_

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "stayline/operation.h"

namespace stayline::nccl {

using UniqueId = std::array<char, 128>;

// One of NCCL's own operations, with a type and an operator that it has. kAvg is not among them.
struct Call {
  OpKind kind;
  const void* input = nullptr;
  void* output = nullptr;
  size_t count = 0;  // In a kReduceScatter or a kAllGather, for one rank.
  int root = 0;      // Or the peer.
  DType dtype = DType::kUint8;
  ReduceOp op = ReduceOp::kSum;
  double scale = 1;
};

// A non-blocking communicator. All calls come from the thread that made it, whose current device is
// its GPU. Errors are kPeerLost for the network's and kGpuFailed for the rest, though a lost peer
// can cause those too.
class Comm {
 public:
  // Aborts, which makes the kernels end as if all were well. It may never return.
  virtual ~Comm() = default;

  // Whether set-up, or the last Issue, is over. Until then call nothing else, and queue nothing on
  // the stream. Also reports what has gone wrong in the background.
  virtual absl::StatusOr<bool> Poll() = 0;

  // Begins to queue `calls` on `stream`, where they make progress together.
  virtual absl::Status Issue(std::span<const Call> calls, void* stream) = 0;
};

// Lives as long as the process. Thread-safe.
class Library {
 public:
  // Prefers the copy that the process already has, then the file `path`, then $STAYLINE_NCCL.
  // Errors are kUnsupported, and include having no GPU driver.
  static absl::StatusOr<const Library*> Load(const std::string& path = "");

  virtual std::string path() const = 0;

  // NCCL keeps a thread and a socket for it until all ranks have used it.
  virtual absl::StatusOr<UniqueId> MakeId() const = 0;

  virtual absl::StatusOr<std::unique_ptr<Comm>> Join(const UniqueId& id, int rank,
                                                     int size) const = 0;

 protected:
  ~Library() = default;
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_LIBRARY_H_
