#include "tests/double/fabric.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>
#include <set>

#include "tests/double/common.h"

namespace stayline::test::gpu_double {
namespace {

constexpr int kMaxRanks = 64;
constexpr size_t kChunkBytes = 256 << 10;
constexpr const char* kInit = "ncclCommInitRankConfig";

std::mutex& ids_mutex = *new std::mutex;
auto& unused_ids = *new std::set<ino_t>;

void Resize(int fd, size_t size) {
  Require(ftruncate(fd, static_cast<off_t>(size)) == 0, "ftruncate",
          "the process is out of memory");
}

SharedFile NewFile(size_t size) {
  const SharedFile file = SharedFile::Create();
  Resize(file.fd, size);
  return file;
}

}  // namespace

// The shared structures start as zeros. The channels follow the header.
struct alignas(64) Fabric::Header {
  struct alignas(64) Member {
    std::atomic<uint32_t> rings;  // A futex.
    std::atomic<bool> asleep;
    std::atomic<bool> joined;
    std::atomic<uint64_t> gpu;
  };

  std::atomic<int> size;
  std::array<Member, kMaxRanks> members;
};

// The receiver asks for each chunk, and the sender then fills it.
struct Fabric::Channel {
  enum class State : uint8_t { kIdle, kWanted, kFilled };

  std::atomic<State> state;
  std::atomic<int> spilled_sends;
  std::atomic<int> spilled_receives;
  Signature wanted;
  alignas(64) std::array<std::byte, kChunkBytes> chunk;
};

std::string Signature::ToString() const {
  constexpr std::array kVerbs = {"all-reduce", "reduce",     "reduce-scatter",
                                 "broadcast",  "all-gather", "message"};
  return std::string(kVerbs[static_cast<int>(verb)]) + " (count " + std::to_string(count) +
         ", type " + std::to_string(type) + ", operator " + std::to_string(op) + ", root " +
         std::to_string(root) + ")";
}

ncclUniqueId Fabric::NewId() {
  const SharedFile file = NewFile(sizeof(Header));
  ncclUniqueId id = {};
  std::memcpy(id.internal, &file, sizeof(file));
  const std::lock_guard lock(ids_mutex);
  unused_ids.insert(file.inode);
  Tally([](Census& census) { ++census.unused_ids; });
  return id;
}

Fabric::Fabric(const ncclUniqueId& id, int size, int rank)
    : size_(size),
      rank_(rank),
      mapped_bytes_(sizeof(Header) + (sizeof(Channel) * 2 * size * size)) {
  Require(rank >= 0 && rank < size && size <= kMaxRanks, kInit, "the rank or size is out of range");
  SharedFile file;
  std::memcpy(&file, id.internal, sizeof(file));
  Require(file.owner > 0, kInit, "the id is not from ncclGetUniqueId");
  // If the id's maker is gone, this rank waits in a file that nobody else will open.
  int fd = file.Open();
  if (fd < 0) fd = NewFile(sizeof(Header)).fd;
  void* mapped = mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  Require(mapped != MAP_FAILED, "mmap", "the process is out of memory");
  header_ = static_cast<Header*>(mapped);
  const int agreed = header_->size.exchange(size);
  Require(agreed == 0 || agreed == size, kInit, "the ranks disagree on their number");
  Resize(fd, mapped_bytes_);
  close(fd);

  const std::lock_guard lock(ids_mutex);
  if (unused_ids.erase(file.inode) == 0) return;
  id_fd_ = file.fd;
  Tally([](Census& census) { --census.unused_ids; });
}

Fabric::~Fabric() {
  munmap(header_, mapped_bytes_);
  if (id_fd_ >= 0) close(id_fd_);
}

void Fabric::Join(uint64_t gpu) {
  header_->members[rank_].gpu = gpu;
  Require(!header_->members[rank_].joined.exchange(true), kInit, "the id has had this rank before");
  for (int rank = 0; rank < size_; ++rank) Ring(rank);
}

bool Fabric::AllJoined() const {
  return std::ranges::all_of(std::span(header_->members).first(size_),
                             [](const Header::Member& member) { return member.joined.load(); });
}

bool Fabric::SharesGpu() const {
  const uint64_t own = header_->members[rank_].gpu;
  return std::ranges::count_if(std::span(header_->members).first(size_),
                               [own](const Header::Member& member) { return member.gpu == own; }) >
         1;
}

void Fabric::Send(int to, const Signature& signature, std::span<std::byte> bytes) {
  queues_[{signature.verb == Verb::kMessage, true, to}].push_back({signature, bytes});
}

void Fabric::Receive(int from, const Signature& signature, std::span<std::byte> bytes) {
  queues_[{signature.verb == Verb::kMessage, false, from}].push_back({signature, bytes});
}

void Fabric::Flush(bool all, bool spill) {
  SleepUntil([&] {
    if (aborted_) Drop(spill);
    for (auto entry = queues_.begin(); entry != queues_.end();) {
      auto& [route, queue] = *entry;
      while (!queue.empty() && Advance(route, queue.front())) queue.pop_front();
      entry = queue.empty() ? queues_.erase(entry) : std::next(entry);
    }
    return queues_.empty() || (!all && queues_.begin()->first.message);
  });
}

Fabric::Channel& Fabric::ChannelOf(const Route& route) const {
  const int pair = route.sends ? (rank_ * size_) + route.peer : (route.peer * size_) + rank_;
  return reinterpret_cast<Channel*>(header_ + 1)[(2 * pair) + (route.message ? 1 : 0)];
}

bool Fabric::Advance(const Route& route, Transfer& transfer) {
  using enum Channel::State;
  Channel& channel = ChannelOf(route);
  auto& spilled = route.sends ? channel.spilled_receives : channel.spilled_sends;
  // Read first, so that a chunk which the peer filled before it spilled is not missed.
  const bool has_spilled = spilled > 0;
  const Channel::State state = channel.state;
  if (has_spilled && (route.sends || state != kFilled)) {
    --spilled;
    if (!route.sends) std::ranges::fill(transfer.rest, std::byte{kJunk});
    return true;
  }

  const auto chunk = transfer.rest.first(std::min(transfer.rest.size(), kChunkBytes));
  const bool moves = state == (route.sends ? kWanted : kFilled);
  if (moves) transfer.rest = transfer.rest.subspan(chunk.size());
  const bool done = moves && transfer.rest.empty();
  if (route.sends) {
    if (!moves) return false;
    if (channel.wanted != transfer.signature) {
      Broken("NCCL", "calls must match, but rank " + std::to_string(rank_) + " is in " +
                         transfer.signature.ToString() + " and rank " + std::to_string(route.peer) +
                         " in " + channel.wanted.ToString());
    }
    std::ranges::copy(chunk, channel.chunk.begin());
    channel.state = kFilled;
  } else {
    if (state == kWanted) return false;
    if (moves) std::copy_n(channel.chunk.begin(), chunk.size(), chunk.begin());
    channel.wanted = transfer.signature;
    channel.state = done ? kIdle : kWanted;
  }
  if (route.sends || !done) Ring(route.peer);
  return done;
}

void Fabric::Drop(bool spill) {
  for (const auto& [route, queue] : queues_) {
    Channel& channel = ChannelOf(route);
    if (!route.sends) channel.state = Channel::State::kIdle;
    if (!spill) continue;
    (route.sends ? channel.spilled_sends : channel.spilled_receives) +=
        static_cast<int>(queue.size());
    Ring(route.peer);
  }
  queues_.clear();
}

void Fabric::SleepUntil(const std::function<bool()>& done) {
  Header::Member& self = header_->members[rank_];
  for (uint32_t rings = self.rings; !done(); rings = self.rings) {
    self.asleep = true;
    if (self.rings == rings) syscall(SYS_futex, &self.rings, FUTEX_WAIT, rings, nullptr);
    self.asleep = false;
  }
}

void Fabric::Ring(int rank) {
  Header::Member& member = header_->members[rank];
  ++member.rings;
  if (member.asleep) syscall(SYS_futex, &member.rings, FUTEX_WAKE, 1);
}

void Fabric::Abort() {
  aborted_ = true;
  Ring(rank_);
}

}  // namespace stayline::test::gpu_double
