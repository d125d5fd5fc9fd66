#include "checkpoint/snapshot_store.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>

#include "base/clock.h"
#include "base/random.h"
#include "base/shared_memory.h"
#include "base/status.h"
#include "protocol/messages.h"

namespace stayline::checkpoint {
namespace {

// Two take turns. The others are for while a slow disk or a frozen process holds one of those.
constexpr int kSlots = 4;
constexpr int kSlotsKept = 2;
constexpr uint64_t kSlotBytes = uint64_t{1} << 42;
constexpr uint64_t kHeaderBytes = uint64_t{64} << 10;
constexpr uint64_t kShareOfMemory = 4;

// The store's id comes before the first.
uint64_t SlotAt(int shard, int index) { return ((shard * kSlots) + index + 1) * kSlotBytes; }

// Such a limit holds for memory too, and a write past it would end the process.
bool LimitsFileSize() {
  rlimit limit = {};
  return getrlimit(RLIMIT_FSIZE, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
}

bool SetLock(const Fd& file, uint64_t slot, int16_t type) {
  struct flock lock = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(slot), .l_len = 1};
  return fcntl(file.get(), F_OFD_SETLK, &lock) == 0;
}

}  // namespace

// At the start of a slot.
struct SnapshotStore::Header {
  Label label(int shard) const {
    return {job, shard, static_cast<int>(shard_count), version,
            std::string(folder.data(), strnlen(folder.data(), folder.size()))};
  }

  int64_t sealed_at = 0;  // On the steady clock. 0 if it holds no snapshot.
  uint64_t slot = 0;
  uint64_t capacity = 0;  // The memory that it has.
  uint64_t size = 0;
  uint64_t job = 0;
  int64_t shard_count = 0;
  Version version;
  std::array<char, PATH_MAX> folder = {};
};

absl::StatusOr<SnapshotStore> SnapshotStore::Create() {
  if (LimitsFileSize()) return Error(kExhausted, "the size of files is limited");
  ASSIGN_OR_RETURN(Fd memory,
                   SharedMemory::Allocate(SlotAt(protocol::kMaxShards, 0), "stayline-snapshots"));
  const Extent file = {std::make_shared<Fd>(std::move(memory))};
  const uint32_t id = static_cast<uint32_t>(RandomNonce()) | 1;
  RETURN_IF_ERROR(file.Write(0, BytesOf(id)));
  return SnapshotStore(file.file, id);
}

absl::StatusOr<SnapshotStore> SnapshotStore::Attach(const std::string& path) {
  if (LimitsFileSize()) return Error(kExhausted, "the size of files is limited");
  ASSIGN_OR_RETURN(const Extent file, Extent::OfFile(path));
  // In a container the path may lead to some other process's file.
  if (file.size != SlotAt(protocol::kMaxShards, 0)) return Error(kCorrupt, "it is another file");
  uint32_t id = 0;
  RETURN_IF_ERROR(file.Read(0, MutableBytesOf(id)));
  return SnapshotStore(file.file, id);
}

std::string SnapshotStore::path() const {
  return absl::StrCat("/proc/", getpid(), "/fd/", file_->get());
}

absl::StatusOr<SnapshotStore::Snapshot> SnapshotStore::Claim(
    const Label& label, uint64_t size, absl::FunctionRef<uint64_t()> available) const {
  std::vector<Header> headers = HeadersOf(label.shard);
  if (headers[0].sealed_at != 0) headers.erase(headers.begin());
  std::ranges::sort(headers, {}, &Header::slot);
  for (Header& header : headers) {
    const Extent slot = {Lock(header.slot, true), header.slot, kHeaderBytes};
    if (slot.file == nullptr) continue;
    // Another process may have sealed it before it was locked.
    if (const Header newest = HeadersOf(label.shard)[0];
        newest.sealed_at != 0 && newest.slot == header.slot) {
      continue;
    }
    if (size > header.capacity) {
      struct stat facts = {};
      fstat(file_->get(), &facts);
      const uint64_t held = facts.st_blocks * S_BLKSIZE;
      const uint64_t needed = std::max(held + ((size - header.capacity) * label.shard_count),
                                       kSlotsKept * size * label.shard_count);
      const uint64_t allowed = (available() + held) / kShareOfMemory;
      if (needed > allowed) {
        return Error(kExhausted, "they would take ", needed >> 20, " MiB, and a quarter of the ",
                     "free memory is ", allowed >> 20, " MiB");
      }
      header.capacity = size + kHeaderBytes;  // The metadata varies a little.
    }
    header = {0, header.slot, header.capacity, size, label.job, label.shard_count, label.version};
    label.folder.copy(header.folder.data(), header.folder.size());
    RETURN_IF_ERROR(slot.Write(0, BytesOf(header)));
    SetLock(*slot.file, header.slot, F_RDLCK);
    return Snapshot{label, {slot.file, header.slot + kHeaderBytes, size}};
  }
  return Error(kAborted, "all slots are in use");
}

std::vector<Extent> SnapshotStore::Reserve(const Label& label, uint64_t size,
                                           absl::FunctionRef<uint64_t()> available) const {
  if (std::ranges::any_of(HeadersOf(label.shard), &Header::capacity)) return {};
  std::vector<Snapshot> claimed;
  std::vector<Extent> places;
  while (claimed.size() < kSlotsKept) {
    absl::StatusOr<Snapshot> next = Claim(label, size, available);
    if (!next.ok()) return {};
    places.push_back({Lock(0, false), next->bytes.offset, size});
    if (places.back().file == nullptr) return {};
    claimed.push_back(*std::move(next));
  }
  return places;
}

absl::Status SnapshotStore::Seal(const Snapshot& snapshot) const {
  const Extent slot = {snapshot.bytes.file, snapshot.bytes.offset - kHeaderBytes, kHeaderBytes};
  const int64_t now = absl::ToUnixNanos(SteadyNow());
  RETURN_IF_ERROR(slot.Write(offsetof(Header, sealed_at), BytesOf(now)));
  // The one before stays, for the other shards may not get as far as this.
  const std::vector<Header> headers = HeadersOf(snapshot.label.shard);
  for (const Header& spare : std::span(headers).subspan(kSlotsKept)) {
    if (spare.capacity > 0) Free(spare.slot);
  }
  return absl::OkStatus();
}

std::vector<SnapshotStore::Label> SnapshotStore::List(int shard) const {
  std::vector<Label> labels;
  for (const Header& header : HeadersOf(shard)) {
    if (header.sealed_at != 0) labels.push_back(header.label(shard));
  }
  return labels;
}

absl::StatusOr<SnapshotStore::Snapshot> SnapshotStore::Open(const Label& label) const {
  const auto fits = [&label](const Header& header) {
    return header.sealed_at != 0 && header.job == label.job && header.version == label.version;
  };
  for (Header& header : HeadersOf(label.shard)) {
    if (!fits(header)) continue;
    const Extent slot = {Lock(header.slot, false), header.slot, kHeaderBytes};
    if (slot.file != nullptr && slot.Read(0, MutableBytesOf(header)).ok() && fits(header)) {
      return Snapshot{header.label(label.shard),
                      {slot.file, slot.offset + kHeaderBytes, header.size}};
    }
  }
  return Error(kAborted, "it is missing");
}

void SnapshotStore::Clear(uint64_t job) const {
  int shards = 1;
  for (int shard = 0; shard < shards; ++shard) {
    for (const Header& header : HeadersOf(shard)) {
      shards = std::max(shards, static_cast<int>(header.shard_count));
      if (header.job != job) continue;
      const Extent slot = {Lock(0, false), header.slot, kHeaderBytes};
      if (slot.file != nullptr)
        slot.Write(offsetof(Header, sealed_at), BytesOf(int64_t{0})).IgnoreError();
      Free(header.slot);
    }
  }
}

// The last sealed comes first.
std::vector<SnapshotStore::Header> SnapshotStore::HeadersOf(int shard) const {
  std::vector<Header> headers(kSlots);
  for (int index = 0; index < kSlots; ++index) {
    const Extent slot = {file_, SlotAt(shard, index), kHeaderBytes};
    if (!slot.Read(0, MutableBytesOf(headers[index])).ok()) headers[index] = {};
    headers[index].slot = slot.offset;
  }
  std::ranges::stable_sort(headers, std::greater(), &Header::sealed_at);
  return headers;
}

// Each lock has an open file of its own, and so also holds against other threads. It is released
// in so many words, since a forked child may have that file too.
std::shared_ptr<const Fd> SnapshotStore::Lock(uint64_t slot, bool exclusive) const {
  const std::string own = absl::StrCat("/proc/self/fd/", file_->get());
  Fd file(open(own.c_str(), O_RDWR | O_CLOEXEC));
  if (!SetLock(file, slot, exclusive ? F_WRLCK : F_RDLCK)) return nullptr;
  return {new Fd(std::move(file)), [slot](const Fd* locked) {
            SetLock(*locked, slot, F_UNLCK);
            delete locked;
          }};
}

void SnapshotStore::Free(uint64_t slot) const {
  if (const std::shared_ptr<const Fd> file = Lock(slot, true)) {
    fallocate(file->get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(slot),
              kSlotBytes);
  }
}

std::optional<Extent> AllocateCopy(uint64_t size, int shard_count, uint64_t available) {
  if (size * shard_count > available / kShareOfMemory || LimitsFileSize()) return std::nullopt;
  absl::StatusOr<Fd> memory = SharedMemory::Allocate(size, "stayline-snapshot");
  if (!memory.ok()) return std::nullopt;
  return Extent{std::make_shared<Fd>(*std::move(memory)), 0, size};
}

}  // namespace stayline::checkpoint
