#include "base/shared_memory.h"

#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/status.h"

namespace stayline {

absl::StatusOr<Fd> SharedMemory::Allocate(size_t size, const char* name) {
  Fd memory(memfd_create(name, MFD_CLOEXEC));
  if (!memory.valid() || ftruncate(memory.get(), static_cast<off_t>(size)) != 0) {
    return ErrnoError("cannot make shared memory", errno);
  }
  return memory;
}

absl::StatusOr<SharedMemory> SharedMemory::Map(const Fd& memory, size_t size, size_t offset) {
  struct stat facts = {};
  if (fstat(memory.get(), &facts) != 0 || static_cast<size_t>(facts.st_size) < offset + size) {
    return Error(kCorrupt, "the shared memory is missing or too small");
  }
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(),
                    static_cast<off_t>(offset));
  if (base == MAP_FAILED) return ErrnoError("cannot map shared memory", errno);
  return SharedMemory(static_cast<std::byte*>(base), size);
}

void SharedMemory::Unmap::operator()(std::byte* base) const { munmap(base, size); }

}  // namespace stayline
