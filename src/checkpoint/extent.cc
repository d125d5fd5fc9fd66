#include "checkpoint/extent.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/shared_memory.h"
#include "base/status.h"

namespace stayline::checkpoint {

absl::StatusOr<Extent> Extent::OfFile(const std::string& path) {
  const auto file = std::make_shared<Fd>(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts = {};
  if (!file->valid() || fstat(file->get(), &facts) != 0) return ErrnoError("cannot open it", errno);
  return Extent{file, 0, static_cast<uint64_t>(facts.st_size)};
}

absl::Status Extent::Read(uint64_t at, MutableBytes bytes) const {
  while (!bytes.empty()) {
    const auto position = static_cast<off_t>(offset + at);
    const ssize_t count =
        at + bytes.size() > size
            ? 0
            : TEMP_FAILURE_RETRY(pread(file->get(), bytes.data(), bytes.size(), position));
    if (count == 0) return Error(kCorrupt, "it is cut short");
    if (count < 0) {
      return Error(kCorrupt, "it cannot be read: ", std::generic_category().message(errno));
    }
    at += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

absl::Status Extent::Write(uint64_t at, Bytes bytes) const {
  while (!bytes.empty()) {
    const auto position = static_cast<off_t>(offset + at);
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(file->get(), bytes.data(), bytes.size(), position));
    if (count < 0) return ErrnoError("cannot write", errno);
    at += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

// It changes no byte, so that a snapshot may be taken meanwhile.
void Extent::Allocate(const std::stop_token& stop) const {
  constexpr uint64_t kAtOnce = uint64_t{16} << 20;
  for (uint64_t at = 0; at < size && !stop.stop_requested(); at += kAtOnce) {
    const absl::StatusOr<SharedMemory> memory =
        SharedMemory::Map(*file, std::min(kAtOnce, size - at), offset + at);
    if (!memory.ok()) return;
    madvise(memory->bytes().data(), memory->bytes().size(), MADV_POPULATE_WRITE);
  }
}

void Extents::Append(Extent next) {
  ends_.push_back(size() + next.size);
  extents_.push_back(std::move(next));
}

absl::Status Extents::Read(uint64_t at, MutableBytes bytes) const {
  while (!bytes.empty()) {
    const auto end = std::ranges::upper_bound(ends_, at);
    if (end == ends_.end()) return Error(kCorrupt, "it is cut short");
    const Extent& extent = extents_[end - ends_.begin()];
    const uint64_t count = std::min<uint64_t>(bytes.size(), *end - at);
    RETURN_IF_ERROR(extent.Read(at - (*end - extent.size), bytes.first(count)));
    at += count;
    bytes = bytes.subspan(count);
  }
  return absl::OkStatus();
}

}  // namespace stayline::checkpoint
