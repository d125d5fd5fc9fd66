// Device memory and pinned memory. A device pointer leads into a PROT_NONE range; its bytes are a
// part of the process's one shared file, which is how other processes can import them.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <iterator>

#include "tests/double/common.h"
#include "tests/double/driver.h"

namespace stayline::test::gpu_double {
namespace {

constexpr size_t kCapacity = size_t{8} << 30;  // Of a device, for each process.
constexpr size_t kPage = 64 << 10;             // A multiple of any machine's page.

// Leaves room after the bytes for one that is 1 until their owner frees them.
size_t Padded(size_t size) { return ((size / kPage) + 1) * kPage; }

std::byte* Map(size_t size, int protection, int fd = -1, off_t offset = 0) {
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
  void* mapped = mmap(nullptr, Padded(size), protection, flags, fd, offset);
  Require(mapped != MAP_FAILED, "mmap", "the process is out of memory");
  return static_cast<std::byte*>(mapped);
}

}  // namespace

// The contents of a CUipcMemHandle.
struct Place {
  SharedFile file;
  off_t offset = 0;  // Never used twice.
  size_t size = 0;
  int device = 0;
};
static_assert(sizeof(Place) <= sizeof(CUipcMemHandle));

struct Allocation {
  enum class Kind : uint8_t { kDevice, kImported, kPinned, kRegistered };

  ~Allocation() {
    if (on_device()) munmap(address, Padded(place.size));
    if (kind != Kind::kRegistered) munmap(bytes, Padded(place.size));
  }

  bool on_device() const { return kind == Kind::kDevice || kind == Kind::kImported; }
  bool live() const { return uses > 0 && (kind != Kind::kImported || owned()); }
  bool owned() const { return bytes[place.size] == std::byte{1}; }

  Kind kind = Kind::kDevice;
  Place place;
  std::byte* address = nullptr;  // What the program sees.
  std::byte* bytes = nullptr;
  std::atomic<int> uses = 1;  // More only for an import that was opened again.
};

namespace {

using Kind = Allocation::Kind;

struct Heap {
  // The allocation with that byte in it, or null.
  std::shared_ptr<Allocation> Find(const void* pointer) const {
    const auto* byte = static_cast<const std::byte*>(pointer);
    const auto after = allocations.upper_bound(byte);
    if (after == allocations.begin()) return nullptr;
    const auto& [start, allocation] = *std::prev(after);
    return byte < start + allocation->place.size ? allocation : nullptr;
  }

  std::shared_ptr<Allocation> RequireBase(const char* call, const void* pointer, Kind kind) const {
    auto found = Find(pointer);
    Require(found != nullptr && found->address == pointer && found->kind == kind, call,
            "the pointer is not the base of a live allocation of the right kind");
    return found;
  }

  // Returns the program's address for `bytes`.
  std::byte* Add(Kind kind, const Place& place, std::byte* bytes) {
    auto added = std::make_shared<Allocation>();
    added->kind = kind;
    added->place = place;
    added->bytes = bytes;
    added->address = added->on_device() ? Map(place.size, PROT_NONE) : bytes;
    Count(*added, 1);
    return allocations.emplace(added->address, added).first->second->address;
  }

  CUresult Release(const char* call, const void* pointer, Kind kind) {
    RequireContext(call);
    const std::lock_guard lock(mutex);
    const auto allocation = RequireBase(call, pointer, kind);
    if (--allocation->uses > 0) return CUDA_SUCCESS;
    if (kind == Kind::kDevice) {
      const Place& place = allocation->place;
      RequireDevice(call, place.device);
      fallocate(file.fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, place.offset,
                static_cast<off_t>(Padded(place.size)));
    }
    Count(*allocation, -1);
    allocations.erase(allocation->address);
    return CUDA_SUCCESS;
  }

  void Count(const Allocation& allocation, int sign) {
    const size_t change = sign * allocation.place.size;
    if (allocation.kind == Kind::kDevice) used[allocation.place.device] += change;
    Tally([&](Census& census) {
      if (allocation.kind == Kind::kDevice) census.device_bytes += change;
      if (allocation.kind == Kind::kImported) census.imports += sign;
      if (!allocation.on_device()) census.pinned_bytes += change;
    });
  }

  std::mutex mutex;
  SharedFile file;
  off_t file_size = 0;
  size_t used[kDevices] = {};
  std::map<const std::byte*, std::shared_ptr<Allocation>> allocations;
};

Heap& heap = *new Heap;

void* Pointer(CUdeviceptr address) { return std::bit_cast<void*>(address); }

}  // namespace

void StartMemory() { heap.file = SharedFile::Create(); }

Range::Range(const char* call, const void* pointer, size_t size) : call_(call), size_(size) {
  if (size == 0) return;
  const std::lock_guard lock(heap.mutex);
  allocation_ = heap.Find(pointer);
  Require(allocation_ != nullptr, call, "the memory is neither live device memory nor pinned");
  offset_ = static_cast<const std::byte*>(pointer) - allocation_->address;
  Require(size <= allocation_->place.size - offset_, call, "the range overruns its allocation");
}

Range Range::OnDevice(const char* call, const void* pointer, size_t count, size_t element_size) {
  if (count == 0) return {};
  Require(count <= kCapacity, call, "the range overruns its allocation");
  Range range(call, pointer, count * element_size);
  Require(range.allocation_->on_device() && range.allocation_->place.device == RequireContext(call),
          call, "the buffer is not memory of this device");
  Require(range.offset_ % element_size == 0, call, "the buffer is not aligned to its elements");
  return range;
}

std::span<std::byte> Range::Access() const {
  if (size_ == 0) return {};
  Require(allocation_->live(), call_, "the memory was freed before the queued work had ended");
  return {allocation_->bytes + offset_, size_};
}

bool Range::on_device() const { return allocation_ != nullptr && allocation_->on_device(); }

bool Range::Overlaps(const Range& other) const {
  return allocation_ == other.allocation_ && offset_ < other.offset_ + other.size_ &&
         other.offset_ < offset_ + size_;
}

extern "C" {

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  const int device = RequireContext(__func__);
  RequireSafeInCapture(__func__);
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  const std::lock_guard lock(heap.mutex);
  if (Fires(Fault::kOutOfMemory) || size > kCapacity - heap.used[device]) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  const Place place = {heap.file, heap.file_size, size, device};
  heap.file_size += static_cast<off_t>(Padded(size));
  if (ftruncate(heap.file.fd, heap.file_size) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  std::byte* bytes = Map(size, PROT_READ | PROT_WRITE, heap.file.fd, place.offset);
  std::memset(bytes, kJunk, size);
  bytes[size] = std::byte{1};
  *address = std::bit_cast<CUdeviceptr>(heap.Add(Kind::kDevice, place, bytes));
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  return address == 0 ? CUDA_SUCCESS : heap.Release(__func__, Pointer(address), Kind::kDevice);
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned /*flags*/) {
  const int device = RequireContext(__func__);
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (Fires(Fault::kOutOfMemory) || size > kCapacity) return CUDA_ERROR_OUT_OF_MEMORY;
  std::byte* bytes = Map(size, PROT_READ | PROT_WRITE);
  std::memset(bytes, kJunk, size);
  const std::lock_guard lock(heap.mutex);
  *pointer = heap.Add(Kind::kPinned, {.size = size, .device = device}, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* pointer) {
  return pointer == nullptr ? CUDA_SUCCESS : heap.Release(__func__, pointer, Kind::kPinned);
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned /*flags*/) {
  const int device = RequireContext(__func__);
  if (pointer == nullptr || size == 0) return CUDA_ERROR_INVALID_VALUE;
  auto* bytes = static_cast<std::byte*>(pointer);
  const std::lock_guard lock(heap.mutex);
  if (heap.Find(bytes) != nullptr ||
      heap.allocations.lower_bound(bytes) != heap.allocations.lower_bound(bytes + size)) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  heap.Add(Kind::kRegistered, {.size = size, .device = device}, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* pointer) {
  return heap.Release(__func__, pointer, Kind::kRegistered);
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  const int device = RequireContext(__func__);
  const std::lock_guard lock(heap.mutex);
  *free = kCapacity - heap.used[device];
  *total = kCapacity;
  return CUDA_SUCCESS;
}

// As with the real driver, pinned memory too has a device.
CUresult cuPointerGetAttribute(void* data, CUpointer_attribute attribute, CUdeviceptr address) {
  RequireDriver(__func__);
  const std::lock_guard lock(heap.mutex);
  const auto found = heap.Find(Pointer(address));
  if (found == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
    *static_cast<unsigned*>(data) = found->on_device() ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
  } else {
    Require(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, __func__, "not in the double");
    *static_cast<int*>(data) = found->place.device;
  }
  return CUDA_SUCCESS;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  const std::lock_guard lock(heap.mutex);
  const Place place = heap.RequireBase(__func__, Pointer(address), Kind::kDevice)->place;
  RequireDevice(__func__, place.device);
  *handle = {};
  std::memcpy(handle->reserved, &place, sizeof(place));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  RequireContext(__func__);
  Require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, __func__,
          "the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS");
  Place place;
  std::memcpy(&place, handle.reserved, sizeof(place));
  Require(place.file.owner != getpid(), __func__, "a process cannot open its own handle");
  const std::lock_guard lock(heap.mutex);
  for (const auto& [start, open] : heap.allocations) {
    if (open->kind != Kind::kImported || open->place.file.inode != place.file.inode) continue;
    if (open->place.offset != place.offset) continue;
    ++open->uses;
    *address = std::bit_cast<CUdeviceptr>(start);
    return CUDA_SUCCESS;
  }
  const int fd = place.file.Open();
  if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
  char owned = 0;
  if (pread(fd, &owned, 1, place.offset + static_cast<off_t>(place.size)) == 1 && owned == 1) {
    std::byte* bytes = Map(place.size, PROT_READ | PROT_WRITE, fd, place.offset);
    *address = std::bit_cast<CUdeviceptr>(heap.Add(Kind::kImported, place, bytes));
  }
  close(fd);
  return owned == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return heap.Release(__func__, Pointer(address), Kind::kImported);
}

}  // extern "C"

}  // namespace stayline::test::gpu_double
