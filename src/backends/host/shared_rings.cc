#include "backends/host/shared_rings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>

#include "base/status.h"

namespace stayline::host {

absl::StatusOr<Fd> SharedRings::Allocate(size_t capacity) {
  Fd memory(memfd_create("stayline", MFD_CLOEXEC));
  if (!memory.valid() ||
      ftruncate(memory.get(), static_cast<off_t>(kHeaderBytes + (2 * capacity))) != 0) {
    return ErrnoError("cannot make shared memory", errno);
  }
  return memory;
}

absl::StatusOr<SharedRings> SharedRings::Map(const Fd& memory, size_t capacity) {
  struct stat facts = {};
  if (fstat(memory.get(), &facts) != 0 ||
      static_cast<size_t>(facts.st_size) != kHeaderBytes + (2 * capacity)) {
    return Error(kCorrupt, "the shared memory is missing or has the wrong size");
  }

  const size_t bytes = kHeaderBytes + (4 * capacity);
  void* base = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return ErrnoError("cannot reserve address space", errno);
  SharedRings rings(static_cast<std::byte*>(base), bytes, capacity);

  const auto map = [&memory](void* at, size_t size, size_t offset) {
    return mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memory.get(),
                static_cast<off_t>(offset)) != MAP_FAILED;
  };
  bool mapped = map(base, kHeaderBytes, 0);
  for (const int side : {0, 1}) {
    const size_t offset = kHeaderBytes + (capacity * side);
    mapped = mapped && map(rings.At(side, 0), capacity, offset) &&
             map(rings.At(side, 0) + capacity, capacity, offset);
  }
  if (!mapped) return ErrnoError("cannot map shared memory", errno);
  return rings;
}

void SharedRings::Unmap::operator()(std::byte* base) const { munmap(base, bytes); }

}  // namespace stayline::host
