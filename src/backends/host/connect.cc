#include "backends/host/connect.h"

#include <algorithm>
#include <bit>
#include <optional>
#include <utility>

#include "backends/host/memory_channel.h"
#include "backends/host/shared_memory.h"
#include "backends/host/socket_channel.h"
#include "base/hash.h"
#include "base/status.h"
#include "net/call.h"
#include "net/contact.h"

namespace stayline::host {
namespace {

constexpr size_t kKiB = 1024;

// A chunk stays in a core's cache while it is worked on. Chunks shrink as the group grows, so that
// up to 96 ranks a rank maps at most 16 MiB for a lane.
size_t ChunkBytes(int ranks) {
  return std::clamp(std::bit_floor(1536 * kKiB / ranks), 16 * kKiB, 256 * kKiB);
}

// Runs in phases. Each sends all that it has to say before it listens, so no order of ranks blocks.
class Connector {
 public:
  Connector(const Roster& roster, const net::Waiter& waiter)
      : roster_(roster),
        waiter_(waiter),
        chunk_bytes_(ChunkBytes(roster.size())),
        sockets_(roster.size()),
        shared_(roster.size()) {}

  absl::Status OpenSockets(net::Listener& listener, const std::vector<std::string>& handles,
                           int lane) {
    net::Purpose purpose = {.session = Hash(BytesOf(roster_.id()), lane), .caller = roster_.rank()};
    for (const std::string& handle : handles) {
      purpose.roster = Hash(BytesOf(handle), purpose.roster);
    }

    for (const Rank peer : roster_.peers()) {
      RETURN_IF_ERROR(About(peer, net::Contact::FromHandle(handles[peer]).status()));
    }

    std::vector<net::Call> calls;
    for (int peer = 0; peer < roster_.rank(); ++peer) {
      auto call = net::Call::Place(handles[peer], purpose, listener.transport(), waiter_);
      RETURN_IF_ERROR(About(Rank(peer), call.status()));
      calls.push_back(*std::move(call));
    }
    for (int left = roster_.size() - roster_.rank() - 1; left > 0; --left) {
      RETURN_IF_ERROR(AcceptOne(listener, purpose));
    }
    for (int peer = 0; peer < roster_.rank(); ++peer) {
      auto socket = std::move(calls[peer]).AwaitAnswer(waiter_);
      RETURN_IF_ERROR(About(Rank(peer), socket.status()));
      sockets_[peer] = *std::move(socket);
    }
    return absl::OkStatus();
  }

  // On a Unix socket the higher rank offers memory, and the lower says whether it could map it.
  // A pair that fails at this keeps using its socket.
  absl::Status ShareMemory() {
    RETURN_IF_ERROR(WithEachPeer([this](Rank peer, const net::Socket& socket) {
      if (!socket.is_local() || peer > roster_.rank()) return absl::OkStatus();
      const Fd memory = SharedMemory::Allocate(MemoryChannelBytes(chunk_bytes_)).value_or(Fd());
      return TryMap(peer, memory) ? socket.SendFd(memory, waiter_) : socket.SendFd(Fd(), waiter_);
    }));
    RETURN_IF_ERROR(WithEachPeer([this](Rank peer, const net::Socket& socket) -> absl::Status {
      if (!socket.is_local() || peer < roster_.rank()) return absl::OkStatus();
      ASSIGN_OR_RETURN(const Fd memory, socket.ReceiveFd(waiter_));
      return SendFlag(socket, TryMap(peer, memory));
    }));
    return WithEachPeer([this](Rank peer, const net::Socket& socket) -> absl::Status {
      if (!socket.is_local() || peer > roster_.rank()) return absl::OkStatus();
      ASSIGN_OR_RETURN(const bool mapped, ReceiveFlag(socket));
      if (!mapped) shared_[peer].reset();
      return absl::OkStatus();
    });
  }

  // Once this returns, all ranks are connected.
  absl::StatusOr<Lane> Conclude() && {
    RETURN_IF_ERROR(
        WithEachPeer([&](Rank, const net::Socket& socket) { return SendFlag(socket, true); }));
    RETURN_IF_ERROR(WithEachPeer(
        [&](Rank, const net::Socket& socket) { return ReceiveFlag(socket).status(); }));

    Lane result = {.chunk_bytes = chunk_bytes_};
    result.channels.resize(roster_.size());
    for (const Rank peer : roster_.peers()) {
      std::optional<SharedMemory>& shared = shared_[peer];
      result.channels[peer] = shared.has_value()
                                  ? MakeMemoryChannel(std::move(sockets_[peer]), *std::move(shared),
                                                      chunk_bytes_, peer < roster_.rank() ? 1 : 0)
                                  : MakeSocketChannel(std::move(sockets_[peer]), chunk_bytes_);
    }
    return result;
  }

 private:
  absl::Status AcceptOne(net::Listener& listener, const net::Purpose& own) {
    auto accepted = listener.Accept(own.session, waiter_);
    if (!accepted.ok()) {
      std::vector<Rank> missing;
      for (const Rank peer : roster_.peers()) {
        if (peer > roster_.rank() && !sockets_[peer].valid()) missing.push_back(peer);
      }
      return Annotate(accepted.status(), "waiting for ", roster_.Describe(missing));
    }
    const int64_t caller = accepted->purpose.caller;
    if (accepted->purpose.roster != own.roster) {
      return Error(kRanksDisagree, "rank ", caller, " was given another list of handles");
    }
    if (caller <= roster_.rank() || caller >= roster_.size() || sockets_[caller].valid()) {
      return Error(kRanksDisagree, "rank ", caller, " called twice; is the id a fresh one?");
    }
    sockets_[caller] = std::move(accepted->socket);
    return absl::OkStatus();
  }

  bool TryMap(Rank peer, const Fd& memory) {
    absl::StatusOr<SharedMemory> shared =
        SharedMemory::Map(memory, MemoryChannelBytes(chunk_bytes_));
    if (shared.ok()) shared_[peer] = *std::move(shared);
    return shared_[peer].has_value();
  }

  absl::Status SendFlag(const net::Socket& socket, bool flag) const {
    return socket.Send(BytesOf(static_cast<uint8_t>(flag)), waiter_);
  }

  absl::StatusOr<bool> ReceiveFlag(const net::Socket& socket) const {
    uint8_t flag = 0;
    RETURN_IF_ERROR(socket.Receive(MutableBytesOf(flag), waiter_));
    return flag != 0;
  }

  template <typename Function>
  absl::Status WithEachPeer(const Function& function) const {
    for (const Rank peer : roster_.peers()) {
      RETURN_IF_ERROR(About(peer, function(peer, sockets_[peer])));
    }
    return absl::OkStatus();
  }

  absl::Status About(Rank peer, const absl::Status& status) const {
    return status.ok() ? status : Annotate(status, roster_.Describe(peer));
  }

  const Roster& roster_;
  const net::Waiter& waiter_;
  const size_t chunk_bytes_;
  std::vector<net::Socket> sockets_;
  std::vector<std::optional<SharedMemory>> shared_;
};

}  // namespace

absl::StatusOr<Lane> ConnectLane(net::Listener& listener, const Roster& roster,
                                 const std::vector<std::string>& handles, int number,
                                 const net::Waiter& waiter) {
  if (waiter.Check().code() == kAborted) return waiter.Check();
  Connector connector(roster, waiter);
  RETURN_IF_ERROR(connector.OpenSockets(listener, handles, number));
  RETURN_IF_ERROR(connector.ShareMemory());
  return std::move(connector).Conclude();
}

}  // namespace stayline::host
