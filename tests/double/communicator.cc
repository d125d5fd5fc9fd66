#include "tests/double/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "tests/double/common.h"

namespace stayline::test::gpu_double {

Communicator::Communicator(const ncclUniqueId& id, int size, int rank, int device, bool blocking)
    : fabric_(id, size, rank), device_(device), blocking_(blocking) {
  Tally([&](Census& census) {
    ++census.communicators;
    if (blocking) ++census.blocking_communicators;
  });
  if (Fires(Fault::kInitSystemError, rank)) error_ = ncclSystemError;
  if (Fires(Fault::kInitInternalError, rank)) error_ = ncclInternalError;
  if (error_ != ncclSuccess) return;
  const char* host = std::getenv("NCCL_HOSTID");  // NOLINT(concurrency-mt-unsafe)
  const uint64_t gpu = std::hash<std::string_view>()(host ? host : "") + PhysicalDevice(device);
  if (!Fires(Fault::kInitNeverEnds, rank)) fabric_.Join(gpu);
  if (blocking) {
    fabric_.SleepUntil([&] { return fabric_.AllJoined(); });
  } else {
    StartProgress();
  }
}

ncclRedOp_t Communicator::AddOperator(const void* factor, ncclDataType_t type) {
  const auto op = static_cast<ncclRedOp_t>(next_operator_++);
  const auto* bytes = static_cast<const std::byte*>(factor);
  operators_[op] = {type, {bytes, bytes + SizeOf(type)}};
  return op;
}

void Communicator::RemoveOperator(const char* name, ncclRedOp_t op) {
  Require(operators_.erase(op) == 1, name, "the operator is not this communicator's");
}

void Communicator::ResolveOperator(const char* name, Call& call) const {
  Signature& signature = call.signature;
  if (signature.op < ncclAvg) return;
  const auto found = operators_.find(signature.op);
  Require(found != operators_.end(), name, "the operator is unknown, destroyed or ncclAvg");
  Require(found->second.type == signature.type, name, "the operator was made for another type");
  signature.op = ncclNumOps;
  call.factor = found->second.factor;
}

void Communicator::Add(const char* name, Call call, CUstream handle) {
  auto stream = FindStream(name, handle);
  Require(stream != nullptr, name, "the stream is unknown or destroyed");
  Require(stream_ == nullptr || stream_ == stream, name, "the double has one stream for a group");
  stream_ = std::move(stream);
  calls_.push_back(std::move(call));
  Tally([](Census& census) { ++census.nccl_calls; });
}

ncclResult_t Communicator::EndGroup() {
  Require(std::ranges::count(calls_, rank(), &Call::to) ==
              std::ranges::count(calls_, rank(), &Call::from),
          "ncclGroupEnd", "a send to oneself and its receive must be in one group");
  if (error_ != ncclSuccess) return error_;
  if (!blocking_) return StartProgress();
  Launch();
  return ncclSuccess;
}

ncclResult_t Communicator::StartProgress() {
  polls_left_ = Fires(Fault::kSlowProgress, rank()) ? 22 : 2;
  return ncclInProgress;
}

ncclResult_t Communicator::Poll() {
  if (!in_progress()) return error_;
  if (!fabric_.AllJoined() || --polls_left_ > 0) return ncclInProgress;
  if (fabric_.SharesGpu()) return error_ = ncclInvalidUsage;  // "Duplicate GPU detected"
  if (stream_ != nullptr) Launch();
  return ncclSuccess;
}

void Communicator::Launch() {
  static auto& mutex = *new std::mutex;
  static auto& last_by_device = *new std::map<int, Mark>;
  const std::lock_guard lock(mutex);
  Mark& last_of_any = last_by_device[device_];
  const bool serial = Fires(Fault::kOneAtATime, rank());
  // A communicator's kernels run in order, whichever streams they are on.
  last_kernel_ = Enqueue(
      std::exchange(stream_, nullptr),
      [this, before = serial ? last_of_any : last_kernel_, calls = std::exchange(calls_, {})] {
        before.Await();
        Run(calls);
      });
  if (serial) last_of_any = last_kernel_;
}

void Communicator::Run(const std::vector<Call>& calls) {
  const bool fails = Fires(Fault::kRemoteError, rank());
  const bool spills = Fires(Fault::kJunkOnAbort, rank());
  if (fails) error_ = ncclRemoteError;
  if (Fires(Fault::kStuckKernel, rank()) || fails || spills) {
    fabric_.SleepUntil([&] { return fabric_.aborted(); });
  }
  RunKernel(fabric_, calls, spills);
}

void Communicator::Abort() {
  HangIfStaged(Fault::kAbortHangs, rank());
  fabric_.Abort();
  last_kernel_.Await();
  HangIfStaged(Fault::kAbortLingers, rank());
  Tally([&](Census& census) {
    --census.communicators;
    if (blocking_) --census.blocking_communicators;
  });
}

}  // namespace stayline::test::gpu_double
