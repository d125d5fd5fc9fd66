// NCCL's functions, and the rules for calling them.

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "tests/double/common.h"
#include "tests/double/communicator.h"

namespace stayline::test::gpu_double {
namespace {

auto& communicators = *new Registry<ncclComm_t, Communicator>;

thread_local int group_depth = 0;
thread_local std::vector<Communicator*> grouped;

Communicator& Find(const char* name, ncclComm_t comm) {
  const auto found = communicators.Find(comm);
  Require(found != nullptr, name, "the communicator is unknown or aborted");
  Require(found->thread() == gettid(), name, "the communicator belongs to another thread");
  return *found;
}

Communicator& FindReady(const char* name, ncclComm_t comm) {
  Communicator& found = Find(name, comm);
  RequireDevice(name, found.device());
  Require(!found.in_progress(), name, "the communicator is still in progress");
  return found;
}

// Elements of a buffer, in units of the call's count. None if this rank does not use it.
struct Blocks {
  const void* data = nullptr;
  int number = 0;
};

ncclResult_t Submit(const char* name, Communicator& communicator, Call call, Blocks input,
                    Blocks output, cudaStream_t stream) {
  const Signature& signature = call.signature;
  const size_t element = SizeOf(signature.type);
  Require(element != 0, name, "the type is not in the double");
  Require(signature.root >= 0 && signature.root < communicator.size(), name, "no such root");
  communicator.ResolveOperator(name, call);
  call.input = Range::OnDevice(name, input.data, signature.count * input.number, element);
  call.output = Range::OnDevice(name, output.data, signature.count * output.number, element);
  if (call.input.Overlaps(call.output)) {
    const auto [part, whole] =
        input.number < output.number ? std::pair(input, output) : std::pair(output, input);
    const size_t block = part.number == whole.number ? 0 : communicator.rank();
    Require(part.data == static_cast<const char*>(whole.data) + (block * signature.count * element),
            name, "the buffers overlap, but not in the documented in-place form");
    if (signature.verb == Verb::kBroadcast) call.output = {};
  }
  ncclGroupStart();
  communicator.Add(name, std::move(call), stream);
  if (std::ranges::count(grouped, &communicator) == 0) grouped.push_back(&communicator);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array kTexts = {"no error",       "unhandled cuda error", "unhandled system error",
                                 "internal error", "invalid argument",     "invalid usage",
                                 "remote error",   "operation in progress"};
  return result < kTexts.size() ? kTexts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t comm) {
  if (comm != nullptr) Find(__func__, comm);
  return Fired(Fault::kRemoteError) > 0 ? "a staged remote error" : "";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = Fabric::NewId();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
  Require(config == nullptr || config->magic == fresh.magic, __func__,
          "the config must start as NCCL_CONFIG_INITIALIZER");
  Require(group_depth == 0, __func__, "a group is open");
  const int device = RequireContext(__func__);
  const bool blocking = config == nullptr || config->blocking != 0;
  *comm = communicators.Add(std::make_shared<Communicator>(id, size, rank, device, blocking));
  return blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = Find(__func__, comm).Poll();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  RequireDevice(__func__, Find(__func__, comm).device());
  Require(group_depth == 0, __func__, "a group is open");
  communicators.Remove(comm)->Abort();
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  Require(residence == ncclScalarHostImmediate, __func__, "the double takes only host scalars");
  *op = FindReady(__func__, comm).AddOperator(scalar, type);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  FindReady(__func__, comm).RemoveOperator(__func__, op);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Require(group_depth > 0, __func__, "no group is open");
  ncclResult_t result = ncclSuccess;
  if (--group_depth > 0) return result;
  for (Communicator* communicator : std::exchange(grouped, {})) {
    const ncclResult_t own = communicator->EndGroup();
    if (own != ncclSuccess && result != ncclRemoteError) result = own;
  }
  return result;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Submit(__func__, FindReady(__func__, comm), {{Verb::kAllReduce, count, type, op}},
                {input, 1}, {output, 1}, stream);
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  Communicator& self = FindReady(__func__, comm);
  return Submit(__func__, self, {{Verb::kReduce, count, type, op, root}}, {input, 1},
                {output, self.rank() == root ? 1 : 0}, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  Communicator& self = FindReady(__func__, comm);
  return Submit(__func__, self, {{Verb::kReduceScatter, count, type, op}}, {input, self.size()},
                {output, 1}, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  Communicator& self = FindReady(__func__, comm);
  return Submit(__func__, self, {{Verb::kBroadcast, count, type, ncclSum, root}},
                {input, self.rank() == root ? 1 : 0}, {output, 1}, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  Communicator& self = FindReady(__func__, comm);
  return Submit(__func__, self, {{Verb::kAllGather, count, type}}, {input, 1},
                {output, self.size()}, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  Communicator& self = FindReady(__func__, comm);
  Require(peer >= 0 && peer < self.size(), __func__, "no such peer");
  return Submit(__func__, self, {.signature = {Verb::kMessage, count, type}, .to = peer},
                {input, 1}, {}, stream);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  Communicator& self = FindReady(__func__, comm);
  Require(peer >= 0 && peer < self.size(), __func__, "no such peer");
  return Submit(__func__, self, {.signature = {Verb::kMessage, count, type}, .from = peer}, {},
                {output, 1}, stream);
}

}  // extern "C"

}  // namespace stayline::test::gpu_double
