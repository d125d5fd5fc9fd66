// Each side has a ring, into which it writes records. A short piece of data follows its record in
// the ring. A long one goes into a block, from a pool that both sides share.
//
// A block that has been read belongs to the reader, which uses it for its own next write. So writes
// go to lines that are already in the writer's cache and in no other. With a fixed buffer for each
// direction, each write would first have to take its lines back from the reader, which costs a
// third more between neighbouring cores and five times as much between distant ones.

#include "backends/host/memory_channel.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "base/ring_end.h"
#include "base/status.h"
#include "device/copy.h"

namespace stayline::host {
namespace {

constexpr uint32_t kBlocks = 8;
// In place of a block: the data is in the ring, or a Marker is.
constexpr uint32_t kInRing = kBlocks;
constexpr uint32_t kIsMarker = kBlocks + 1;
// A side that has this many, in hand or on their way to the peer, gives back any more that it
// reads. So the other always has two, and traffic in one direction keeps flowing.
constexpr uint64_t kMostBlocksHeld = 6;

// What one side tells the other.
struct Signals {
  RingEnd ring;
  std::atomic<uint64_t> blocks_read;
  std::atomic<uint32_t> blocks_given_back;  // A bit for each, which the other side clears.
};

struct Record {
  uint32_t size = 0;
  uint32_t block = 0;

  bool in_ring() const { return block >= kBlocks; }
};

// The signals, the two rings, and the blocks.
struct Layout {
  static constexpr size_t kSignalBytes = 4096;
  static constexpr size_t kRingBytes = 64 << 10;
  static constexpr size_t kMostInRing = kRingBytes / 4;

  static size_t Ring(int side, uint64_t position) {
    return kSignalBytes + (kRingBytes * side) + (position % kRingBytes);
  }
  static size_t Block(uint32_t index) {
    return kSignalBytes + (2 * kRingBytes) + (kChunkBytes * index);
  }

  // Where the data of the record at `position` begins, which is at the start of the ring if it
  // would wrap otherwise; and where the next record does.
  static std::pair<uint64_t, uint64_t> Place(const Record& record, uint64_t position) {
    uint64_t begin = position + sizeof(Record);
    const uint64_t size = record.in_ring() ? (record.size + 7) & ~7U : 0;
    if ((begin % kRingBytes) + size > kRingBytes) begin = (begin | (kRingBytes - 1)) + 1;
    return {begin, begin + size};
  }
};

bool IsSound(const Record& record) {
  if (record.block == kIsMarker) return record.size == sizeof(Marker);
  return record.size > 0 && record.block <= kInRing &&
         record.size <= (record.in_ring() ? Layout::kMostInRing : kChunkBytes);
}

class MemoryChannel final : public Channel {
 public:
  MemoryChannel(net::Socket socket, SharedMemory memory, int side)
      : Channel(std::move(socket)),
        memory_(std::move(memory)),
        side_(side),
        mine_(reinterpret_cast<Signals*>(At(0))[side]),
        theirs_(reinterpret_cast<Signals*>(At(0))[1 - side]) {
    for (uint32_t block = side; block < kBlocks; block += 2) free_blocks_.push_back(block);
  }

  size_t Write(std::span<const Bytes> pieces) override {
    size_t total = 0;
    for (Bytes rest : pieces) {
      for (size_t size = 0; !rest.empty() && (size = WriteData(rest)) > 0; total += size) {
        rest = rest.subspan(size);
      }
      if (!rest.empty()) break;
    }
    if (total > 0) PublishWritten();
    return total;
  }

  size_t Read(MutableBytes bytes) override {
    if (!OpenRecord() || at_marker()) return 0;
    const size_t size = std::min(bytes.size(), unread_.size());
    CopyAcrossCores(bytes.data(), unread_.data(), size);
    Consume(size);
    return size;
  }

  // A record is written whole or not at all.
  void Abandon(std::span<const Bytes> /*unsent*/) override {}

  const std::byte* Peek(size_t size) override {
    if (!OpenRecord() || at_marker()) return nullptr;
    if (unread_.size() >= size) return unread_.data();
    error_ = Error(kCorrupt, "it sent less than was due");
    return nullptr;
  }

  void Consume(size_t size) override {
    unread_ = unread_.subspan(size);
    if (!unread_.empty()) return;
    if (open_block_ < kBlocks) KeepOrGiveBack(open_block_);
    if (mine_.ring.PublishRead(read_, theirs_.ring)) WakePeer();
  }

  void PostMarker(const Marker& marker) override { markers_.push_back(marker); }

  bool FlushMarkers() override {
    for (; !markers_.empty(); markers_.pop_front()) {
      if (!WriteRecord({sizeof(Marker), kIsMarker}, BytesOf(markers_.front()).data())) return false;
      PublishWritten();
    }
    return true;
  }

  bool at_marker() const override { return !unread_.empty() && open_block_ == kIsMarker; }

  std::optional<Marker> TakeMarker() override {
    std::optional<Marker> marker;
    while (!marker.has_value() && OpenRecord()) {
      if (at_marker()) std::ranges::copy(unread_, MutableBytesOf(marker.emplace()).begin());
      Consume(unread_.size());
    }
    return marker;
  }

  const absl::Status& read_error() const override { return error_; }
  const absl::Status& write_error() const override { return error_; }

  pollfd BeginSleep(bool /*to_read*/, bool /*to_write*/) override {
    mine_.ring.BeginSleep();
    return {.fd = socket()->fd(), .events = POLLIN};
  }

  void EndSleep(short events) override {
    mine_.ring.EndSleep();
    if (events == 0) return;
    std::array<std::byte, 64> bells;
    error_.Update(socket()->TryReceive(bells).status());
  }

 private:
  std::byte* At(size_t offset) const { return &memory_.bytes()[offset]; }

  // Writes up to a block of `bytes`, and returns how many that was: 0 if there is no room.
  size_t WriteData(Bytes bytes) {
    Record record = {static_cast<uint32_t>(std::min(bytes.size(), kChunkBytes)), kInRing};
    if (record.size > Layout::kMostInRing) {
      if (free_blocks_.empty()) TakeGivenBack();
      if (free_blocks_.empty()) return 0;
      record.block = free_blocks_.back();
    }
    if (!WriteRecord(record, bytes.data())) return 0;
    if (!record.in_ring()) {
      free_blocks_.pop_back();
      ++blocks_written_;
      PublishWritten();  // The peer can start on it while the next is written.
    }
    return record.size;
  }

  // Returns whether the ring had room.
  bool WriteRecord(const Record& record, const std::byte* data) {
    const auto [begin, end] = Layout::Place(record, written_);
    // The peer's counter lies in its cache, so it is looked at only when the last look does not
    // suffice.
    if (end > peer_read_ + Layout::kRingBytes) peer_read_ = theirs_.ring.read();
    if (end > peer_read_ + Layout::kRingBytes) return false;

    std::memcpy(At(Layout::Ring(side_, written_)), &record, sizeof(record));
    CopyAcrossCores(At(record.in_ring() ? Layout::Ring(side_, begin) : Layout::Block(record.block)),
                    data, record.size);
    written_ = end;
    return true;
  }

  // Returns whether there are unread bytes.
  bool OpenRecord() {
    if (!unread_.empty()) return true;
    if (read_ == peer_written_) peer_written_ = theirs_.ring.written();
    if (read_ == peer_written_) return false;
    Record record;
    std::memcpy(&record, At(Layout::Ring(1 - side_, read_)), sizeof(record));
    const auto [begin, end] = Layout::Place(record, read_);
    if (!IsSound(record) || end > peer_written_ || peer_written_ - read_ > Layout::kRingBytes) {
      error_ = Error(kCorrupt, "the shared memory has been overwritten");
      return false;
    }
    unread_ = {At(record.in_ring() ? Layout::Ring(1 - side_, begin) : Layout::Block(record.block)),
               record.size};
    open_block_ = record.block;
    read_ = end;
    return true;
  }

  // A block is given back before it is counted as read, and the peer looks in the opposite order;
  // so it may think that it holds one too many, but never one too few.
  void KeepOrGiveBack(uint32_t block) {
    const uint64_t on_their_way = blocks_written_ - theirs_.blocks_read;
    TakeGivenBack();
    if (free_blocks_.size() + on_their_way < kMostBlocksHeld) {
      free_blocks_.push_back(block);
    } else {
      mine_.blocks_given_back |= 1U << block;
    }
    ++mine_.blocks_read;
  }

  void TakeGivenBack() {
    if (theirs_.blocks_given_back == 0) return;
    for (uint32_t bits = theirs_.blocks_given_back.exchange(0) % (1U << kBlocks); bits != 0;
         bits &= bits - 1) {
      free_blocks_.insert(free_blocks_.begin(),
                          std::countr_zero(bits));  // They are cold, so last in line.
    }
  }

  void PublishWritten() {
    if (mine_.ring.PublishWritten(written_, theirs_.ring)) WakePeer();
  }

  void WakePeer() {
    // If the socket is full the peer has been woken, and if it is closed there is nobody to wake.
    const char bell = 0;
    const Bytes piece = BytesOf(bell);
    socket()->TrySend({&piece, 1}).IgnoreError();
  }

  const SharedMemory memory_;
  const int side_;
  Signals& mine_;
  Signals& theirs_;
  absl::Status error_;

  // Writing.
  uint64_t written_ = 0;
  uint64_t peer_read_ = 0;
  uint64_t blocks_written_ = 0;
  std::vector<uint32_t> free_blocks_;  // The last is the warmest.
  std::deque<Marker> markers_;

  // Reading.
  uint64_t read_ = 0;  // Up to the end of the open record.
  uint64_t peer_written_ = 0;
  Bytes unread_;  // Of the open record.
  uint32_t open_block_ = kInRing;
};

}  // namespace

size_t MemoryChannelBytes() { return Layout::Block(kBlocks); }

std::unique_ptr<Channel> MakeMemoryChannel(net::Socket socket, SharedMemory memory, int side) {
  return std::make_unique<MemoryChannel>(std::move(socket), std::move(memory), side);
}

}  // namespace stayline::host
