#include "heal/pull.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"

#include "base/mutex.h"
#include "base/status.h"
#include "device/checksum.h"
#include "device/memory.h"
#include "heal/staging.h"
#include "net/call.h"

namespace stayline::heal {
namespace {

// Requests in flight on one connection: enough to hide the round trip.
constexpr size_t kWindow = 8;

constexpr absl::Duration kWatchInterval = absl::Milliseconds(20);

// Setting NCCL up for a pair takes longer than the connection needs for less state than this; and
// a message over it has to be worth its round trips.
constexpr uint64_t kLeastStateForGpuLink = uint64_t{256} << 20;
constexpr uint64_t kLeastBufferForGpuLink = uint64_t{4} << 20;

// Chunks that any number of threads may take, each once unless it is put back.
class ChunkQueue {
 public:
  explicit ChunkQueue(uint64_t chunk_bytes) : chunk_bytes_(chunk_bytes) {}

  // Cuts it into chunks.
  void Put(const Request& range) {
    const MutexLock lock(mutex_);
    for (uint64_t done = 0; done < range.size; done += chunk_bytes_) {
      chunks_.push_back(
          {range.buffer, range.offset + done, std::min(chunk_bytes_, range.size - done)});
    }
  }

  std::optional<Request> Take() {
    const MutexLock lock(mutex_);
    if (chunks_.empty()) return std::nullopt;
    const Request next = chunks_.front();
    chunks_.pop_front();
    return next;
  }

  bool empty() const {
    const MutexLock lock(mutex_);
    return chunks_.empty();
  }

 private:
  const uint64_t chunk_bytes_;
  mutable Mutex mutex_;
  std::deque<Request> chunks_ ABSL_GUARDED_BY(mutex_);
};

absl::Status Drain(ChunkQueue& queue, const net::Socket& source,
                   const std::vector<StateBuffer>& targets, net::Waiter& waiter,
                   const std::function<void()>& on_progress) {
  std::deque<Request> asked;
  const absl::Cleanup put_back = [&] {
    for (const Request& request : asked) queue.Put(request);
  };
  Staging staging;
  for (;;) {
    for (std::optional<Request> next; asked.size() < kWindow && (next = queue.Take());) {
      RETURN_IF_ERROR(source.Send(BytesOf(WireRequest{asked.emplace_back(*next)}), waiter));
    }
    if (asked.empty()) return staging.Flush();
    const Request& request = asked.front();
    const StateBuffer& target = targets[request.buffer];
    const Buffer chunk = ChunkOf(targets, request);
    ASSIGN_OR_RETURN(const MutableBytes bytes, staging.RoomFor(chunk));
    ChunkHeader chunk_header;
    RETURN_IF_ERROR(waiter.Check());
    RETURN_IF_ERROR(source.Receive(MutableBytesOf(chunk_header), waiter));
    RETURN_IF_ERROR(source.Receive(bytes, waiter));
    if (chunk_header != ChunkHeader::Of(bytes, request)) {
      return Error(kCorrupt, "'", target.name, "' fails its checksum at byte ", request.offset);
    }
    RETURN_IF_ERROR(staging.Write(chunk));
    asked.pop_front();
    waiter.Renew();
    on_progress();
  }
}

// Returns whether the chunk has come. If not, the connection is still good for it.
absl::StatusOr<bool> PullOverGpuLink(const GpuLink& link, Rank peer, const net::Socket& source,
                                     const Request& request, const Buffer& chunk,
                                     const net::Waiter& waiter, const std::stop_token& stop) {
  ChunkHeader chunk_header;
  RETURN_IF_ERROR(source.Send(BytesOf(WireRequest{request, link.rank}), waiter));
  RETURN_IF_ERROR(source.Receive(MutableBytesOf(chunk_header), waiter));
  if (chunk_header.size == 0 || !link.receive(chunk, peer, stop).ok()) return false;
  ASSIGN_OR_RETURN(const uint64_t checksum, Checksum(chunk));
  return chunk_header == ChunkHeader{request.size, checksum};
}

// One filling of the targets, with a thread for each source.
class Transfer {
 public:
  Transfer(const PullOptions& options, const std::vector<net::Socket>& sockets,
           const std::vector<StateBuffer>& incoming, const std::vector<StateBuffer>& targets)
      : options_(options), sockets_(sockets), targets_(targets), lines_(sockets.size()) {
    uint64_t large_bytes = 0;
    for (uint64_t i = 0; i < incoming.size(); ++i) {
      const Request whole = {i, 0, incoming[i].buffer.bytes()};
      if (incoming[i].kind == StateKind::kCopied) {
        copied_.Put(whole);
      } else if (options.gpu_link.has_value() && options.gpu_link->Carries(targets[i].buffer) &&
                 whole.size >= kLeastBufferForGpuLink) {
        large_.Put(whole);
        large_bytes += whole.size;
      } else {
        replicated_.Put(whole);
      }
    }
    if (large_bytes < kLeastStateForGpuLink) GiveUpGpuLink();
  }

  absl::Status Run() {
    // A source that is lost puts its chunks back, perhaps when the others have finished.
    for (;;) {
      RunThreads();
      GiveUpGpuLink();
      if (copied_.empty() && replicated_.empty()) return absl::OkStatus();
      const MutexLock lock(mutex_);
      RETURN_IF_ERROR(error_);
    }
  }

 private:
  struct SourceConnection {
    std::stop_source cut;
    absl::Time heard_at;  // In the future while it has nothing to deliver.
  };

  void RunThreads() {
    std::vector<std::jthread> threads;
    const MutexLock lock(mutex_);
    for (size_t source = 0; source < lines_.size(); ++source) {
      if (lines_[source].cut.stop_requested()) continue;
      lines_[source].heard_at = SteadyNow();
      ++running_;
      threads.emplace_back([this, source, cut = lines_[source].cut.get_token()] {
        End(source, PullFrom(source, cut));
      });
    }
    if (threads.empty()) error_.Update(Error(kAborted, "no source is left"));
    while (running_ > 0) {
      if (options_.stop.stop_requested()) CutSilent(options_.grace());
      ended_.Wait(mutex_, SteadyNow() + kWatchInterval);
    }
  }

  absl::Status PullFrom(size_t source, const std::stop_token& cut) {
    ASSIGN_OR_RETURN(net::Waiter waiter, net::Waiter::Create(options_.timeout, cut));
    const auto on_progress = [this, source] {
      options_.on_progress();
      const MutexLock lock(mutex_);
      lines_[source].heard_at = SteadyNow();
    };
    if (source == 0) {
      RETURN_IF_ERROR(Drain(copied_, sockets_[0], targets_, waiter, on_progress));
      RETURN_IF_ERROR(DrainLarge(waiter, cut, on_progress));
    }
    return Drain(replicated_, sockets_[source], targets_, waiter, on_progress);
  }

  absl::Status DrainLarge(net::Waiter& waiter, const std::stop_token& cut,
                          const std::function<void()>& on_progress) {
    while (const std::optional<Request> request = large_.Take()) {
      const absl::StatusOr<bool> came =
          PullOverGpuLink(*options_.gpu_link, options_.sources[0].rank, sockets_[0], *request,
                          ChunkOf(targets_, *request), waiter, cut);
      waiter.Renew();
      if (!came.value_or(false)) {
        replicated_.Put(*request);
        return came.status();
      }
      on_progress();
    }
    return absl::OkStatus();
  }

  void GiveUpGpuLink() {
    while (const std::optional<Request> request = large_.Take()) replicated_.Put(*request);
  }

  void End(size_t source, const absl::Status& status) {
    const MutexLock lock(mutex_);
    --running_;
    ended_.NotifyAll();
    lines_[source].heard_at = absl::InfiniteFuture();
    if (status.ok()) return;
    lines_[source].cut.request_stop();
    const bool lost = status.code() == kPeerLost || status.code() == kAborted;
    const bool others =
        std::ranges::any_of(lines_, [](auto& l) { return !l.cut.stop_requested(); });
    if (lost && others && (source > 0 || copied_.empty())) return;
    error_.Update(Annotate(status, options_.sources[source].name.text));
    CutSilent(absl::ZeroDuration());
  }

  void CutSilent(absl::Duration span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (SourceConnection& line : lines_) {
      if (SteadyNow() >= line.heard_at + span) line.cut.request_stop();
    }
  }

  const PullOptions& options_;
  const std::vector<net::Socket>& sockets_;
  const std::vector<StateBuffer>& targets_;
  ChunkQueue copied_{kChunkBytes};
  ChunkQueue replicated_{kChunkBytes};
  ChunkQueue large_{kGpuChunkBytes};  // Replicated too, and for the GpuLink.

  Mutex mutex_;
  CondVar ended_;
  std::vector<SourceConnection> lines_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

// Connects `socket` to the source, and returns the source's manifest.
absl::StatusOr<Snapshot> Greet(const PullOptions& options, const std::string& handle,
                               net::Socket& socket) {
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(options.timeout, options.stop));
  ASSIGN_OR_RETURN(net::Call call, net::Call::Place(handle, {.session = SessionOf(options.quorum)},
                                                    options.transport, waiter));
  ASSIGN_OR_RETURN(socket, std::move(call).AwaitAnswer(waiter));
  ChunkHeader chunk_header;
  RETURN_IF_ERROR(socket.Receive(MutableBytesOf(chunk_header), waiter));
  if (chunk_header.size > kMaxManifestBytes) {
    return Error(kCorrupt, "the manifest has ", chunk_header.size, " bytes; the limit is ",
                 kMaxManifestBytes);
  }
  std::string bytes(chunk_header.size, '\0');
  RETURN_IF_ERROR(socket.Receive(MutableBytesOf(bytes), waiter));
  if (chunk_header != ChunkHeader::Of(BytesOf(bytes)))
    return Error(kCorrupt, "the manifest fails its checksum");
  ASSIGN_OR_RETURN(Snapshot manifest, DecodeManifest(bytes));
  if (manifest.version != options.version) {
    return Error(kCorrupt, "it is not at the quorum's version");
  }
  return manifest;
}

std::vector<StateBuffer> ReplicatedIn(const Snapshot& manifest) {
  std::vector<StateBuffer> buffers = manifest.Buffers();
  std::erase_if(buffers, [](const StateBuffer& one) { return one.kind != StateKind::kReplicated; });
  return buffers;
}

}  // namespace

absl::StatusOr<Pull> Pull::Open(PullOptions options) {
  Pull pull;
  std::vector<PullOptions::Peer> usable;
  for (const PullOptions::Peer& source : options.sources) {
    net::Socket socket;
    absl::StatusOr<Snapshot> manifest = Greet(options, source.handle, socket);
    RETURN_IF_ERROR(Annotate(manifest.status(), source.name.text));
    if (usable.empty()) {
      pull.manifest_ = *std::move(manifest);
    } else if (!CheckSameBuffers(pull.manifest_.Buffers(), manifest->Buffers()).ok()) {
      // Holders may differ in what is only copied, but then they number their buffers differently.
      if (CheckSameBuffers(ReplicatedIn(pull.manifest_), ReplicatedIn(*manifest)).ok()) continue;
      return Error(kRanksDisagree, options.sources[0].name.text, " and ", source.name.text,
                   " are at one version, but their state has different buffers");
    }
    usable.push_back(source);
    pull.sockets_.push_back(std::move(socket));
  }
  options.sources = std::move(usable);
  pull.options_ = std::move(options);
  return pull;
}

absl::Status Pull::Into(const std::vector<StateBuffer>& targets) const {
  return Transfer(options_, sockets_, manifest_.Buffers(), targets).Run();
}

}  // namespace stayline::heal
