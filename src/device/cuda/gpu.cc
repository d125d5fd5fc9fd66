#include "device/gpu.h"

#include <algorithm>
#include <bit>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/memory/memory.h"

#include "base/mutex.h"
#include "base/status.h"
#include "device/cuda/driver.h"

// kernels.cu, as bin2c writes it out: compiled for each architecture, and as PTX for older drivers.
extern "C" const long long stayline_kernel_image[];
extern "C" const long long stayline_kernel_image_ptx[];

namespace stayline {
namespace {

CUdeviceptr Address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }
std::byte* Pointer(CUdeviceptr address) { return std::bit_cast<std::byte*>(address); }

class CudaGpu final : public Gpu {
 public:
  CudaGpu(const cuda::Driver& driver, int index, CUdevice device, CUcontext context)
      : cu_(driver), index_(index), device_(device), context_(context) {}

  int index() const override { return index_; }

  std::string name() const override {
    std::array<char, 256> text = {};
    cu_.cuDeviceGetName(text.data(), text.size() - 1, device_);
    return text.data();
  }

  std::array<char, 16> uuid() const override {
    CUuuid uuid = {};
    cu_.cuDeviceGetUuid(&uuid, device_);
    return std::bit_cast<std::array<char, 16>>(uuid);
  }

  absl::Status MakeCurrent() const override {
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    return cu_.Check(cu_.cuCtxSetCurrent(context_), "choosing the GPU");
  }

  absl::Status CheckOwns(const void* pointer) const override {
    int owner = -1;
    absl::Status found = Call("looking a pointer up", cu_.cuPointerGetAttribute, &owner,
                              CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, Address(pointer));
    if (owner == index_ || (!found.ok() && found.code() != kBadArgument)) return found;
    return Error(kBadArgument, "a buffer says that it is on GPU ", index_, ", but its memory is ",
                 found.ok() ? absl::StrCat("on GPU ", owner) : "on no GPU");
  }

  absl::StatusOr<Memory> Allocate(size_t bytes) override {
    CUdeviceptr address = 0;
    RETURN_IF_ERROR(Call("allocating GPU memory", cu_.cuMemAlloc, &address, bytes));
    return Own(Pointer(address), cu_.cuMemFree, address);
  }

  absl::StatusOr<Memory> Borrow(Place place, size_t bytes) override {
    const Size size = {place, bytes};
    std::byte* memory = TakeFromPool(size);
    if (memory == nullptr && place == Place::kDevice) {
      CUdeviceptr address = 0;
      RETURN_IF_ERROR(Call("allocating GPU memory", cu_.cuMemAlloc, &address, bytes));
      memory = Pointer(address);
    } else if (memory == nullptr) {
      void* pinned = nullptr;
      RETURN_IF_ERROR(Call("allocating pinned memory", cu_.cuMemHostAlloc, &pinned, bytes, 0));
      memory = static_cast<std::byte*>(pinned);
    }
    return Memory(memory, [this, size](std::byte* used) {
      const MutexLock lock(mutex_);
      pool_.emplace(size, used);
    });
  }

  absl::StatusOr<Memory> Pin(MutableBytes bytes) override {
    RETURN_IF_ERROR(Call("pinning memory", cu_.cuMemHostRegister, bytes.data(), bytes.size(), 0));
    return Own(bytes.data(), cu_.cuMemHostUnregister, bytes.data());
  }

  absl::StatusOr<IpcHandle> Export(const Memory& memory) override {
    CUipcMemHandle handle = {};
    RETURN_IF_ERROR(
        Call("exporting GPU memory", cu_.cuIpcGetMemHandle, &handle, Address(memory.get())));
    return std::bit_cast<IpcHandle>(handle);
  }

  absl::StatusOr<Memory> Import(const IpcHandle& handle) override {
    CUdeviceptr address = 0;
    RETURN_IF_ERROR(Call("importing GPU memory", cu_.cuIpcOpenMemHandle, &address,
                         std::bit_cast<CUipcMemHandle>(handle),
                         CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    return Own(Pointer(address), cu_.cuIpcCloseMemHandle, address);
  }

  absl::StatusOr<Stream> NewStream() override {
    CUstream stream = nullptr;
    RETURN_IF_ERROR(Call("making a stream", cu_.cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING));
    return Own(stream, cu_.cuStreamDestroy, stream);
  }

  absl::StatusOr<Event> Record(void* stream) override {
    CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
    RETURN_IF_ERROR(
        Call("marking a stream", cu_.cuStreamIsCapturing, static_cast<CUstream>(stream), &capture));
    if (capture != CU_STREAM_CAPTURE_STATUS_NONE) {
      return Error(kUnsupported, "a buffer's stream is being captured into a CUDA graph, whose ",
                   "replay would not communicate; keep Stayline's operations outside the graph");
    }
    CUevent event = TakeIdleEvent();
    if (event == nullptr) {
      RETURN_IF_ERROR(Call("making an event", cu_.cuEventCreate, &event, CU_EVENT_DISABLE_TIMING));
    }
    Event owner(event, [this](CUevent used) {
      const MutexLock lock(mutex_);
      idle_events_.push_back(used);
    });
    RETURN_IF_ERROR(
        Call("marking a stream", cu_.cuEventRecord, event, static_cast<CUstream>(stream)));
    return owner;
  }

  absl::StatusOr<bool> HasHappened(const Event& event) override {
    const CUresult result = InContext(cu_.cuEventQuery, static_cast<CUevent>(event.get()));
    if (result == CUDA_ERROR_NOT_READY) return false;
    RETURN_IF_ERROR(cu_.Check(result, "waiting for a stream"));
    return true;
  }

  absl::Status Synchronize(void* stream) override {
    return Call("waiting for a stream", cu_.cuStreamSynchronize, static_cast<CUstream>(stream));
  }

  absl::Status WaitFor(const Event& event, void* stream) override {
    return Call("ordering a stream", cu_.cuStreamWaitEvent, static_cast<CUstream>(stream),
                static_cast<CUevent>(event.get()), 0);
  }

  absl::Status Copy(void* to, const void* from, size_t bytes, void* stream) override {
    if (to == from || bytes == 0) return absl::OkStatus();
    return Call("copying GPU memory", cu_.cuMemcpyAsync, Address(to), Address(from), bytes,
                static_cast<CUstream>(stream));
  }

  absl::Status Notify(std::function<void()> callback, void* stream) override {
    using Callback = std::function<void()>;
    auto owner = std::make_unique<Callback>(std::move(callback));
    const CUhostFn run = [](void* data) { (*absl::WrapUnique(static_cast<Callback*>(data)))(); };
    RETURN_IF_ERROR(Call("watching a stream", cu_.cuLaunchHostFunc, static_cast<CUstream>(stream),
                         run, owner.get()));
    std::ignore = owner.release();
    return absl::OkStatus();
  }

  absl::Status Launch(const ChecksumKernel& kernel, void* stream) override {
    RETURN_IF_ERROR(LoadKernels());
    return LaunchOver(checksum_, kernel, stream);
  }

  absl::Status Launch(const CombineKernel& kernel, void* stream) override {
    RETURN_IF_ERROR(LoadKernels());
    return LaunchOver(combine_, kernel, stream);
  }

  absl::Status Launch(const FillKernel& kernel, void* stream) override {
    RETURN_IF_ERROR(LoadKernels());
    return LaunchOver(fill_, kernel, stream);
  }

  absl::Status Launch(const FiniteKernel& kernel, void* stream) override {
    RETURN_IF_ERROR(LoadKernels());
    return LaunchOver(finite_, kernel, stream);
  }

  absl::Status Launch(const QuantizeKernel& kernel, void* stream) override {
    RETURN_IF_ERROR(LoadKernels());
    return LaunchOver(quantize_, kernel, stream);
  }

  absl::Status LoadKernels() override {
    const MutexLock lock(loading_);
    if (fill_ != nullptr) return absl::OkStatus();
    constexpr const char* kWhat = "loading Stayline's kernels";
    CUmodule module = nullptr;
    if (InContext(cu_.cuModuleLoadData, &module, &stayline_kernel_image[0]) != CUDA_SUCCESS) {
      RETURN_IF_ERROR(
          Call("compiling Stayline's kernels, which were built for a newer driver or "
               "another GPU",
               cu_.cuModuleLoadData, &module, &stayline_kernel_image_ptx[0]));
    }
    RETURN_IF_ERROR(Call(kWhat, cu_.cuModuleGetFunction, &checksum_, module, "StaylineChecksum"));
    RETURN_IF_ERROR(Call(kWhat, cu_.cuModuleGetFunction, &combine_, module, "StaylineCombine"));
    RETURN_IF_ERROR(Call(kWhat, cu_.cuModuleGetFunction, &quantize_, module, "StaylineQuantize"));
    RETURN_IF_ERROR(Call(kWhat, cu_.cuModuleGetFunction, &finite_, module, "StaylineFinite"));
    return Call(kWhat, cu_.cuModuleGetFunction, &fill_, module, "StaylineFill");
  }

 private:
  using Size = std::pair<Place, size_t>;

  template <typename Function, typename... Arguments>
  CUresult InContext(Function function, Arguments... arguments) const {
    if (const CUresult pushed = cu_.cuCtxPushCurrent(context_); pushed != CUDA_SUCCESS) {
      return pushed;
    }
    // Else a query or an allocation would invalidate any graph that the program is capturing.
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = function(arguments...);
    cu_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    cu_.cuCtxPopCurrent(&popped);
    return result;
  }

  template <typename Function, typename... Arguments>
  absl::Status Call(const char* what, Function function, Arguments... arguments) const {
    return cu_.Check(InContext(function, arguments...), what);
  }

  template <typename T, typename Release, typename Handle>
  std::shared_ptr<T> Own(T* pointer, Release release, Handle handle) const {
    return {pointer, [this, release, handle](T*) { InContext(release, handle); }};
  }

  std::byte* TakeFromPool(const Size& size) {
    const MutexLock lock(mutex_);
    const auto node = pool_.extract(size);
    return node.empty() ? nullptr : node.mapped();
  }

  CUevent TakeIdleEvent() {
    const MutexLock lock(mutex_);
    if (idle_events_.empty()) return nullptr;
    CUevent event = idle_events_.back();
    idle_events_.pop_back();
    return event;
  }

  // A thread for every four elements, up to a grid that fills the largest device.
  template <typename Kernel>
  absl::Status LaunchOver(CUfunction function, Kernel kernel, void* stream) const {
    constexpr unsigned kThreads = 256;
    if (kernel.count == 0) return absl::OkStatus();
    const auto blocks = static_cast<unsigned>(std::min<uint64_t>(kernel.count / 1024 + 1, 4096));
    std::array<void*, 1> arguments = {&kernel};
    return Call("launching a kernel", cu_.cuLaunchKernel, function, blocks, 1, 1, kThreads, 1, 1, 0,
                static_cast<CUstream>(stream), arguments.data(), nullptr);
  }

  const cuda::Driver& cu_;
  const int index_;
  const CUdevice device_;
  CUcontext context_;

  Mutex mutex_;
  std::multimap<Size, std::byte*> pool_ ABSL_GUARDED_BY(mutex_);
  std::vector<CUevent> idle_events_ ABSL_GUARDED_BY(mutex_);

  Mutex loading_;  // The functions are written under it, and constant once `fill_` is set.
  CUfunction checksum_ = nullptr;
  CUfunction combine_ = nullptr;
  CUfunction quantize_ = nullptr;
  CUfunction finite_ = nullptr;
  CUfunction fill_ = nullptr;
};

struct OpenGpus {
  // Never destroyed: an abandoned thread may use them while the process exits.
  static OpenGpus& Get() {
    static auto& open = *new OpenGpus;
    return open;
  }

  Mutex mutex;
  std::map<int, Gpu*> gpus;
};

absl::StatusOr<Gpu*> OpenAnew(int index) {
  ASSIGN_OR_RETURN(const cuda::Driver* cu, cuda::Driver::Get());
  ASSIGN_OR_RETURN(const int count, Gpu::Count());
  if (index < 0 || index >= count) {
    return Error(kBadArgument, "there is no GPU ", index, "; this process sees ", count);
  }
  CUdevice device = 0;
  CUcontext context = nullptr;
  RETURN_IF_ERROR(cu->Check(cu->cuDeviceGet(&device, index), "opening the GPU"));
  RETURN_IF_ERROR(cu->Check(cu->cuDevicePrimaryCtxRetain(&context, device), "opening the GPU"));
  return new CudaGpu(*cu, index, device, context);
}

}  // namespace

absl::Status Gpu::CheckDriver() {
  return Annotate(cuda::Driver::Get().status(), "no GPU can be used");
}

absl::StatusOr<int> Gpu::Count() {
  ASSIGN_OR_RETURN(const cuda::Driver* cu, cuda::Driver::Get());
  int count = 0;
  RETURN_IF_ERROR(cu->Check(cu->cuDeviceGetCount(&count), "counting GPUs"));
  return count;
}

absl::StatusOr<Gpu*> Gpu::Open(int index) {
  RETURN_IF_ERROR(CheckDriver());
  auto& [mutex, gpus] = OpenGpus::Get();
  const MutexLock lock(mutex);
  if (!gpus.contains(index)) {
    ASSIGN_OR_RETURN(Gpu* const gpu, OpenAnew(index));
    gpus[index] = gpu;
  }
  return gpus[index];
}

std::vector<Gpu*> Gpu::Opened() {
  auto& [mutex, gpus] = OpenGpus::Get();
  const MutexLock lock(mutex);
  std::vector<Gpu*> all;
  for (const auto& [index, gpu] : gpus) all.push_back(gpu);
  return all;
}

}  // namespace stayline
