// Every error of the library is an absl::Status with one of the codes below.

#ifndef STAYLINE_ERRORS_H_
#define STAYLINE_ERRORS_H_

#include "absl/status/status.h"

namespace stayline {

// A peer, a shard, the lighthouse or a Baby group's child died, closed its connection or cannot be
// reached.
inline constexpr absl::StatusCode kPeerLost = absl::StatusCode::kUnavailable;

// A wait ran out of time.
inline constexpr absl::StatusCode kDeadline = absl::StatusCode::kDeadlineExceeded;

// The group was aborted or is being rebuilt, the quorum was revoked, the step was vetoed, or it
// has failed too often.
inline constexpr absl::StatusCode kAborted = absl::StatusCode::kAborted;

// Ranks issued different operations; replicas have different state or settings, and healing cannot
// put that right; or a checkpoint belongs to another job.
inline constexpr absl::StatusCode kRanksDisagree = absl::StatusCode::kFailedPrecondition;

// The request is well formed, but has no meaning or no implementation.
inline constexpr absl::StatusCode kUnsupported = absl::StatusCode::kUnimplemented;

// An argument or a setting is wrong, or the call came out of turn.
inline constexpr absl::StatusCode kBadArgument = absl::StatusCode::kInvalidArgument;

// Bytes from a peer or a checkpoint fail their checksum or make no sense, or the audit has found
// damaged state.
inline constexpr absl::StatusCode kCorrupt = absl::StatusCode::kDataLoss;

// A step's gradient has a NaN or an infinity.
inline constexpr absl::StatusCode kNotFinite = absl::StatusCode::kNotFound;

// The job has stopped for a sample that fails on whichever replica it is tried.
inline constexpr absl::StatusCode kBadSample = absl::StatusCode::kUnknown;

// The machine or the lighthouse is out of memory, disk, descriptors, ports or places.
inline constexpr absl::StatusCode kExhausted = absl::StatusCode::kResourceExhausted;

// CUDA or NCCL reported a fault of this process or its GPU.
inline constexpr absl::StatusCode kGpuFailed = absl::StatusCode::kInternal;

// Another live replica of the job has this name.
inline constexpr absl::StatusCode kNameTaken = absl::StatusCode::kAlreadyExists;

// The job has finished. Not a failure: a replica that gets this should exit with success.
inline constexpr absl::StatusCode kJobFinished = absl::StatusCode::kOutOfRange;

// This replica has left the job, as Manager::Leave or a drain asked. Not a failure either.
inline constexpr absl::StatusCode kLeft = absl::StatusCode::kCancelled;

// The exit status of a replica that has left a job which is not finished: EX_TEMPFAIL.
inline constexpr int kExitDrained = 75;

// What a program should exit with when its training loop ends with `status`: 0 if the job has
// finished, kExitDrained if this replica has left it, and otherwise 1.
inline int ExitCode(const absl::Status& status) {
  if (status.ok() || status.code() == kJobFinished) return 0;
  return status.code() == kLeft ? kExitDrained : 1;
}

}  // namespace stayline

#endif  // STAYLINE_ERRORS_H_
