#include "backends/nccl/library.h"

#include <nccl.h>

#include <bit>
#include <optional>
#include <utility>

#include "base/environment.h"
#include "base/library.h"
#include "base/mutex.h"
#include "base/status.h"
#include "device/gpu.h"
#include "device/reduce.h"

namespace stayline::nccl {
namespace {

// Non-blocking communicators came in 2.14.
constexpr int kOldestVersion = NCCL_VERSION(2, 14, 0);

struct Api {
  stayline::Library library;
  STAYLINE_IMPORT(ncclGetVersion);
  STAYLINE_IMPORT(ncclGetErrorString);
  STAYLINE_IMPORT(ncclGetLastError);
  STAYLINE_IMPORT(ncclGetUniqueId);
  STAYLINE_IMPORT(ncclCommInitRankConfig);
  STAYLINE_IMPORT(ncclCommGetAsyncError);
  STAYLINE_IMPORT(ncclCommAbort);
  STAYLINE_IMPORT(ncclRedOpCreatePreMulSum);
  STAYLINE_IMPORT(ncclRedOpDestroy);
  STAYLINE_IMPORT(ncclGroupStart);
  STAYLINE_IMPORT(ncclGroupEnd);
  STAYLINE_IMPORT(ncclAllReduce);
  STAYLINE_IMPORT(ncclReduce);
  STAYLINE_IMPORT(ncclReduceScatter);
  STAYLINE_IMPORT(ncclBroadcast);
  STAYLINE_IMPORT(ncclAllGather);
  STAYLINE_IMPORT(ncclSend);
  STAYLINE_IMPORT(ncclRecv);

  absl::Status Check(ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
    const bool network = result == ncclRemoteError;
    const std::string detail = ncclGetLastError(nullptr);
    return Error(network ? kPeerLost : kGpuFailed, "NCCL: ", ncclGetErrorString(result),
                 detail.empty() ? "" : ": ", detail);
  }
};

ncclDataType_t TypeOf(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kInt8:
      return ncclInt8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kUint32:
      return ncclUint32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUint64:
      return ncclUint64;
    default:
      return ncclUint8;
  }
}

// The bits of `scale` as an element of `dtype`.
uint64_t ScalarOf(double scale, DType dtype) {
  uint64_t bits = 0;
  const Buffer element = {.data = &bits, .count = 1, .dtype = dtype};
  Reduce({}, ReduceOp::kProduct, element);
  const Addend one = {.data = static_cast<const std::byte*>(element.data), .scale = scale};
  Reduce({&one, 1}, ReduceOp::kPremulSum, element);
  return bits;
}

class NcclComm final : public Comm {
 public:
  NcclComm(const Api& api, ncclComm_t comm) : api_(api), comm_(comm) {}
  ~NcclComm() override { api_.ncclCommAbort(comm_); }

  absl::StatusOr<bool> Poll() override {
    ncclResult_t state = ncclSuccess;
    RETURN_IF_ERROR(api_.Check(api_.ncclCommGetAsyncError(comm_, &state)));
    RETURN_IF_ERROR(api_.Check(state));
    if (state == ncclInProgress) return false;
    if (const std::optional<ncclRedOp_t> used = std::exchange(premul_sum_, std::nullopt)) {
      RETURN_IF_ERROR(api_.Check(api_.ncclRedOpDestroy(*used, comm_)));
    }
    return true;
  }

  // The reductions among `calls` all have the same operator.
  absl::Status Issue(std::span<const Call> calls, void* stream) override {
    ASSIGN_OR_RETURN(const ncclRedOp_t op, OperatorOf(calls.front()));
    RETURN_IF_ERROR(api_.Check(api_.ncclGroupStart()));
    absl::Status status;
    for (const Call& call : calls) {
      if (status.ok()) status = api_.Check(IssueOne(call, op, static_cast<cudaStream_t>(stream)));
    }
    status.Update(api_.Check(api_.ncclGroupEnd()));
    return status;
  }

 private:
  absl::StatusOr<ncclRedOp_t> OperatorOf(const Call& call) {
    if (call.op == ReduceOp::kProduct) return ncclProd;
    if (call.op == ReduceOp::kMin) return ncclMin;
    if (call.op == ReduceOp::kMax) return ncclMax;
    if (call.op != ReduceOp::kPremulSum) return ncclSum;
    uint64_t scalar = ScalarOf(call.scale, call.dtype);
    RETURN_IF_ERROR(api_.Check(api_.ncclRedOpCreatePreMulSum(
        &premul_sum_.emplace(), &scalar, TypeOf(call.dtype), ncclScalarHostImmediate, comm_)));
    return *premul_sum_;
  }

  ncclResult_t IssueOne(const Call& call, ncclRedOp_t op, cudaStream_t stream) const {
    const ncclDataType_t type = TypeOf(call.dtype);
    const void* in = call.input;
    void* out = call.output;
    switch (call.kind) {
      case OpKind::kAllReduce:
        return api_.ncclAllReduce(in, out, call.count, type, op, comm_, stream);
      case OpKind::kReduce:
        return api_.ncclReduce(in, out, call.count, type, op, call.root, comm_, stream);
      case OpKind::kReduceScatter:
        return api_.ncclReduceScatter(in, out, call.count, type, op, comm_, stream);
      case OpKind::kBroadcast:
        return api_.ncclBroadcast(in, out, call.count, type, call.root, comm_, stream);
      case OpKind::kAllGather:
        return api_.ncclAllGather(in, out, call.count, type, comm_, stream);
      case OpKind::kSend:
        return api_.ncclSend(in, call.count, type, call.root, comm_, stream);
      case OpKind::kRecv:
        return api_.ncclRecv(out, call.count, type, call.root, comm_, stream);
      default:
        return ncclInvalidArgument;
    }
  }

  const Api& api_;
  ncclComm_t comm_;
  std::optional<ncclRedOp_t> premul_sum_;  // Made for the last Issue.
};

class NcclLibrary final : public Library {
 public:
  explicit NcclLibrary(Api api) : api_(std::move(api)) {}

  std::string path() const override { return api_.library.path(); }

  absl::StatusOr<UniqueId> MakeId() const override {
    ncclUniqueId id = {};
    RETURN_IF_ERROR(api_.Check(api_.ncclGetUniqueId(&id)));
    return std::bit_cast<UniqueId>(id);
  }

  absl::StatusOr<std::unique_ptr<Comm>> Join(const UniqueId& id, int rank,
                                             int size) const override {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const absl::Status begun = api_.Check(
        api_.ncclCommInitRankConfig(&comm, size, std::bit_cast<ncclUniqueId>(id), rank, &config));
    std::unique_ptr<Comm> owner =
        comm != nullptr ? std::make_unique<NcclComm>(api_, comm) : nullptr;
    RETURN_IF_ERROR(begun);
    return owner;
  }

 private:
  const Api api_;
};

absl::StatusOr<const Library*> LoadAnew(const std::string& path) {
  RETURN_IF_ERROR(Gpu::CheckDriver());
  absl::StatusOr<stayline::Library> library =
      stayline::Library::Load("libnccl.so.2", Setting(path, kNcclVariable));
  RETURN_IF_ERROR(Annotate(library.status(), "it is not installed, or ", kNcclVariable,
                           " has to name its library"));
  Api api = {*std::move(library)};
  RETURN_IF_ERROR(api.library.status());
  int version = 0;
  if (api.ncclGetVersion(&version) != ncclSuccess || version < kOldestVersion) {
    return Error(kUnsupported, api.library.path(),
                 " is older than version 2.14; name a newer NCCL in ", kNcclVariable);
  }
  return new NcclLibrary(std::move(api));
}

}  // namespace

absl::StatusOr<const Library*> Library::Load(const std::string& path) {
  static Mutex mutex;
  static const Library* loaded = nullptr;
  const MutexLock lock(mutex);
  if (loaded != nullptr) return loaded;
  const absl::StatusOr<const Library*> library = LoadAnew(path);
  RETURN_IF_ERROR(Annotate(library.status(), "NCCL cannot be used"));
  return loaded = *library;
}

}  // namespace stayline::nccl
