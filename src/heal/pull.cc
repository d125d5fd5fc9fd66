#include "heal/pull.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"

#include "base/log.h"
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

// Asks `source` for the chunks of `queue`, several at a time, and has `receive` take each answer.
// At an error, those that are not done with go back.
absl::Status Drain(ChunkQueue& queue, const net::Socket& source, bool checksum_only,
                   net::Waiter& waiter, absl::FunctionRef<absl::Status(const Request&)> receive) {
  std::deque<Request> asked;
  const absl::Cleanup put_back = [&] {
    for (const Request& request : asked) queue.Put(request);
  };
  for (;;) {
    for (std::optional<Request> next; asked.size() < kWindow && (next = queue.Take());) {
      const WireRequest ask = {.request = asked.emplace_back(*next),
                               .checksum_only = checksum_only ? 1U : 0U};
      RETURN_IF_ERROR(source.Send(BytesOf(ask), waiter));
    }
    if (asked.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(waiter.Check());
    RETURN_IF_ERROR(receive(asked.front()));
    asked.pop_front();
    waiter.Renew();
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

// The longest ranges of `whole` whose chunks have either all come or are all missing.
std::vector<Request> SplitByProgress(const Request& whole, const Progress& progress) {
  std::vector<Request> ranges;
  for (uint64_t offset = 0; offset < whole.size; offset += kChunkBytes) {
    const Request chunk = {whole.buffer, offset, std::min(kChunkBytes, whole.size - offset)};
    if (!ranges.empty() && progress.Has(ranges.back()) == progress.Has(chunk)) {
      ranges.back().size += chunk.size;
    } else {
      ranges.push_back(chunk);
    }
  }
  return ranges;
}

// One filling of the targets, with a thread for each source.
class Transfer {
 public:
  Transfer(const PullOptions& options, const std::vector<net::Socket>& sockets,
           const std::vector<StateBuffer>& incoming, const std::vector<StateBuffer>& targets,
           Progress& progress)
      : options_(options),
        sockets_(sockets),
        targets_(targets),
        progress_(progress),
        connections_(sockets.size()) {
    uint64_t large_bytes = 0;
    for (uint64_t i = 0; i < incoming.size(); ++i) {
      const Request whole = {i, 0, incoming[i].buffer.bytes()};
      if (incoming[i].kind == StateKind::kCopied) {
        copied_.Put(whole);
        continue;
      }
      const bool by_gpu =
          options.gpu_link.has_value() && options.gpu_link->Carries(targets[i].buffer);
      for (const Request& range : SplitByProgress(whole, progress)) {
        if (progress.Has(range)) {
          kept_.Put(range);
        } else if (by_gpu && range.size >= kLeastBufferForGpuLink) {
          large_.Put(range);
          large_bytes += range.size;
        } else {
          replicated_.Put(range);
        }
      }
    }
    if (large_bytes < kLeastStateForGpuLink) GiveUpGpuLink();
  }

  // Of the chunks that had come before, how much has proved to be right.
  uint64_t kept_bytes() const { return kept_bytes_; }

  absl::Status Run() {
    // A source that is lost puts its chunks back, perhaps when the others have finished.
    for (;;) {
      RunThreads();
      GiveUpGpuLink();
      if (copied_.empty() && replicated_.empty() && kept_.empty()) return absl::OkStatus();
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
    for (size_t source = 0; source < connections_.size(); ++source) {
      if (connections_[source].cut.stop_requested()) continue;
      connections_[source].heard_at = SteadyNow();
      ++running_;
      threads.emplace_back([this, source, cut = connections_[source].cut.get_token()] {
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
    if (source == 0) {
      RETURN_IF_ERROR(PullChunks(copied_, source, waiter));
      RETURN_IF_ERROR(PullLarge(waiter, cut));
    }
    // What is missing comes first, so that even a heal which is soon interrupted gets further.
    RETURN_IF_ERROR(PullChunks(replicated_, source, waiter));
    RETURN_IF_ERROR(CompareKept(source, waiter));
    return PullChunks(replicated_, source, waiter);
  }

  absl::Status PullChunks(ChunkQueue& queue, size_t source, net::Waiter& waiter) {
    const net::Socket& socket = sockets_[source];
    Staging staging;
    const auto receive = [&](const Request& request) -> absl::Status {
      const Buffer chunk = ChunkOf(targets_, request);
      ASSIGN_OR_RETURN(const MutableBytes bytes, staging.RoomFor(chunk));
      ChunkHeader chunk_header;
      RETURN_IF_ERROR(socket.Receive(MutableBytesOf(chunk_header), waiter));
      RETURN_IF_ERROR(socket.Receive(bytes, waiter));
      if (chunk_header != ChunkHeader::Of(bytes, request)) {
        return Error(kCorrupt, "'", targets_[request.buffer].name, "' fails its checksum at byte ",
                     request.offset);
      }
      RETURN_IF_ERROR(staging.Write(chunk));
      OnAnswer(source, request, true);
      return absl::OkStatus();
    };
    RETURN_IF_ERROR(Drain(queue, socket, false, waiter, receive));
    return staging.Flush();
  }

  absl::Status PullLarge(net::Waiter& waiter, const std::stop_token& cut) {
    while (const std::optional<Request> request = large_.Take()) {
      const absl::StatusOr<bool> came =
          PullOverGpuLink(*options_.gpu_link, options_.sources[0].rank, sockets_[0], *request,
                          ChunkOf(targets_, *request), waiter, cut);
      waiter.Renew();
      if (!came.value_or(false)) {
        replicated_.Put(*request);
        return came.status();
      }
      OnAnswer(0, *request, true);
    }
    return absl::OkStatus();
  }

  // A kept range that differs from the source's is missing again.
  absl::Status CompareKept(size_t source, net::Waiter& waiter) {
    const net::Socket& socket = sockets_[source];
    return Drain(kept_, socket, true, waiter, [&](const Request& request) -> absl::Status {
      ASSIGN_OR_RETURN(const uint64_t own, Checksum(ChunkOf(targets_, request)));
      ChunkHeader theirs;
      RETURN_IF_ERROR(socket.Receive(MutableBytesOf(theirs), waiter));
      const bool same = theirs == ChunkHeader{request.size, own};
      OnAnswer(source, request, same);
      if (same) {
        kept_bytes_ += request.size;
      } else {
        replicated_.Put(request);
      }
      return absl::OkStatus();
    });
  }

  void OnAnswer(size_t source, const Request& request, bool in_place) {
    progress_.Mark(request, in_place);
    options_.on_progress();
    const MutexLock lock(mutex_);
    connections_[source].heard_at = SteadyNow();
  }

  void GiveUpGpuLink() {
    while (const std::optional<Request> request = large_.Take()) replicated_.Put(*request);
  }

  void End(size_t source, const absl::Status& status) {
    const MutexLock lock(mutex_);
    --running_;
    ended_.NotifyAll();
    connections_[source].heard_at = absl::InfiniteFuture();
    if (status.ok()) return;
    connections_[source].cut.request_stop();
    const bool lost = status.code() == kPeerLost || status.code() == kAborted;
    const bool others =
        std::ranges::any_of(connections_, [](auto& one) { return !one.cut.stop_requested(); });
    if (lost && others && (source > 0 || copied_.empty())) return;
    error_.Update(Annotate(status, options_.sources[source].name.text));
    CutSilent(absl::ZeroDuration());
  }

  void CutSilent(absl::Duration span) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (SourceConnection& connection : connections_) {
      if (SteadyNow() >= connection.heard_at + span) connection.cut.request_stop();
    }
  }

  const PullOptions& options_;
  const std::vector<net::Socket>& sockets_;
  const std::vector<StateBuffer>& targets_;
  Progress& progress_;
  ChunkQueue copied_{kChunkBytes};
  ChunkQueue replicated_{kChunkBytes};
  ChunkQueue large_{kGpuChunkBytes};  // Replicated too, and for the GpuLink.
  // From an earlier heal, and not yet compared. Each checksum on a GPU costs a wait for it.
  ChunkQueue kept_{kGpuChunkBytes};
  std::atomic<uint64_t> kept_bytes_ = 0;

  Mutex mutex_;
  CondVar ended_;
  std::vector<SourceConnection> connections_ ABSL_GUARDED_BY(mutex_);
  int running_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

// Connects `socket` to the source, and returns the source's manifest.
absl::StatusOr<Snapshot> Greet(const PullOptions& options, const std::string& handle,
                               net::Socket& socket) {
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(options.timeout, options.stop));
  ASSIGN_OR_RETURN(socket, net::Call::Make(handle, {.session = SessionOf(options.quorum)},
                                           options.call, waiter));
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

absl::Status Pull::Into(const std::vector<StateBuffer>& targets, Progress& progress) const {
  Transfer transfer(options_, sockets_, manifest_.Buffers(), targets, progress);
  RETURN_IF_ERROR(transfer.Run());
  if (transfer.kept_bytes() > 0) {
    LogInfo(absl::StrFormat("the heal has kept %.3f MB that came before it was interrupted",
                            static_cast<double>(transfer.kept_bytes()) / 1e6));
  }
  return absl::OkStatus();
}

}  // namespace stayline::heal
