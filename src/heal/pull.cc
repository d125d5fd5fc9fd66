#include "heal/pull.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <optional>
#include <thread>
#include <utility>

#include "base/mutex.h"
#include "base/status.h"
#include "device/memory.h"
#include "heal/staging.h"
#include "heal/transfer.h"
#include "net/call.h"

namespace stayline::heal {
namespace {

// Requests in flight on one connection: enough to hide the round trip.
constexpr size_t kWindow = 8;

// Chunks that any number of threads may take, each once.
class ChunkQueue {
 public:
  ChunkQueue(const std::vector<StateBuffer>& buffers, StateKind kind) {
    for (uint64_t index = 0; index < buffers.size(); ++index) {
      const uint64_t bytes = buffers[index].kind == kind ? buffers[index].buffer.bytes() : 0;
      for (uint64_t offset = 0; offset < bytes; offset += kChunkBytes) {
        chunks_.push_back({index, offset, std::min(kChunkBytes, bytes - offset)});
      }
    }
  }

  std::optional<Request> Take() {
    const size_t index = next_++;
    return index < chunks_.size() ? std::optional(chunks_[index]) : std::nullopt;
  }

 private:
  std::vector<Request> chunks_;
  std::atomic<size_t> next_ = 0;
};

absl::Status Drain(ChunkQueue& queue, const net::Socket& source,
                   const std::vector<StateBuffer>& targets, net::Waiter& waiter,
                   const std::function<void()>& on_progress) {
  std::deque<Request> asked;
  Staging staging;
  for (;;) {
    for (std::optional<Request> next; asked.size() < kWindow && (next = queue.Take());) {
      RETURN_IF_ERROR(source.Send(BytesOf(*next), waiter));
      asked.push_back(*next);
    }
    if (asked.empty()) return absl::OkStatus();
    const Request& request = asked.front();
    const StateBuffer& target = targets[request.buffer];
    const Buffer chunk = AsBytes(target.buffer).Slice(request.offset, request.size);
    ASSIGN_OR_RETURN(const MutableBytes bytes, staging.RoomFor(chunk));
    Seal seal;
    RETURN_IF_ERROR(waiter.Check());
    RETURN_IF_ERROR(source.Receive(MutableBytesOf(seal), waiter));
    RETURN_IF_ERROR(source.Receive(bytes, waiter));
    if (seal != Seal::Of(bytes, request)) {
      return Error(kCorrupt, "'", target.name, "' fails its checksum at byte ", request.offset);
    }
    RETURN_IF_ERROR(staging.Write(chunk));
    asked.pop_front();
    waiter.Renew();
    on_progress();
  }
}

// Connects `socket` to the source, and returns the source's manifest.
absl::StatusOr<Snapshot> Greet(const PullOptions& options, const std::string& handle,
                               net::Socket& socket) {
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(options.timeout, options.stop));
  ASSIGN_OR_RETURN(net::Call call, net::Call::Place(handle, {.session = SessionOf(options.quorum)},
                                                    options.transport, waiter));
  ASSIGN_OR_RETURN(socket, std::move(call).AwaitAnswer(waiter));
  Seal seal;
  RETURN_IF_ERROR(socket.Receive(MutableBytesOf(seal), waiter));
  if (seal.size > kMaxManifestBytes) {
    return Error(kCorrupt, "the manifest has ", seal.size, " bytes; the limit is ",
                 kMaxManifestBytes);
  }
  std::string bytes(seal.size, '\0');
  RETURN_IF_ERROR(socket.Receive(MutableBytesOf(bytes), waiter));
  if (seal != Seal::Of(BytesOf(bytes))) return Error(kCorrupt, "the manifest fails its checksum");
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
  const std::vector<StateBuffer> incoming = manifest_.Buffers();
  ChunkQueue copied(incoming, StateKind::kCopied);
  ChunkQueue replicated(incoming, StateKind::kReplicated);
  std::stop_source give_up;
  const std::stop_callback forward(options_.stop, [&give_up] { give_up.request_stop(); });

  const auto pull_from = [&](size_t source) -> absl::Status {
    ASSIGN_OR_RETURN(net::Waiter waiter,
                     net::Waiter::Create(options_.timeout, give_up.get_token()));
    if (source == 0)
      RETURN_IF_ERROR(Drain(copied, sockets_[source], targets, waiter, options_.on_progress));
    return Drain(replicated, sockets_[source], targets, waiter, options_.on_progress);
  };

  Mutex mutex;
  absl::Status first_error;
  {
    std::vector<std::jthread> threads;
    threads.reserve(sockets_.size());
    for (size_t source = 0; source < sockets_.size(); ++source) {
      threads.emplace_back([&, source] {
        const absl::Status status = pull_from(source);
        if (status.ok()) return;
        {
          const MutexLock lock(mutex);
          first_error.Update(Annotate(status, options_.sources[source].name.text));
        }
        give_up.request_stop();
      });
    }
  }
  return first_error;
}

}  // namespace stayline::heal
