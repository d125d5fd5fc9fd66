// Every pair of ranks is connected: each calls the ranks below it and answers those above.

#include "backends/host/connector.h"

#include <optional>
#include <utility>

#include "backends/host/memory_channel.h"
#include "base/hash.h"
#include "base/shared_memory.h"
#include "base/status.h"
#include "base/suspects.h"
#include "net/call.h"
#include "net/contact.h"

namespace stayline::host {
namespace {

// Runs in phases. Each sends all that it has to say before it listens, so no order of ranks blocks.
class LaneConnector {
 public:
  LaneConnector(const Roster& roster, const net::Waiter& waiter)
      : roster_(roster),
        waiter_(waiter),
        memory_bytes_(MemoryChannelBytes(ChunkBytes(roster.size()))),
        links_(roster.size()) {}

  absl::Status OpenSockets(net::Listener& listener, const std::vector<std::string>& handles,
                           int lane) {
    net::Purpose purpose = {.session = Hash(BytesOf(roster_.id()), lane), .caller = roster_.rank()};
    for (const std::string& handle : handles) {
      purpose.roster = Hash(BytesOf(handle), purpose.roster);
    }

    for (int peer = 0; peer < roster_.rank(); ++peer) {
      auto call = net::Call::Place(handles[peer], purpose, listener.transport(), waiter_);
      RETURN_IF_ERROR(AboutCall(Rank(peer), call.status()));
      hang_ups_.push_back(call->HangUp());
      calls_.push_back(*std::move(call));
    }
    for (int left = roster_.size() - roster_.rank() - 1; left > 0; --left) {
      RETURN_IF_ERROR(AcceptOne(listener, purpose));
    }
    for (int peer = 0; peer < roster_.rank(); ++peer) {
      if (!links_[peer].socket.valid()) RETURN_IF_ERROR(TakeAnswer(Rank(peer)));
    }
    return absl::OkStatus();
  }

  // On a Unix socket the higher rank offers memory, and the lower says whether it could map it.
  // A pair that fails at this keeps using its socket.
  absl::Status ShareMemory() {
    RETURN_IF_ERROR(WithEachPeer([this](Rank peer, const net::Socket& socket) {
      if (!socket.is_local() || peer > roster_.rank()) return absl::OkStatus();
      TryMap(peer, SharedMemory::Allocate(memory_bytes_).value_or(Fd()));
      return socket.SendFd(links_[peer].memory, waiter_);
    }));
    RETURN_IF_ERROR(WithEachPeer([this](Rank peer, const net::Socket& socket) -> absl::Status {
      if (!socket.is_local() || peer < roster_.rank()) return absl::OkStatus();
      ASSIGN_OR_RETURN(Fd memory, socket.ReceiveFd(waiter_));
      return SendFlag(socket, TryMap(peer, std::move(memory)));
    }));
    return WithEachPeer([this](Rank peer, const net::Socket& socket) -> absl::Status {
      if (!socket.is_local() || peer > roster_.rank()) return absl::OkStatus();
      ASSIGN_OR_RETURN(const bool mapped, ReceiveFlag(socket));
      if (!mapped) links_[peer].memory = Fd();
      return absl::OkStatus();
    });
  }

  // Once this returns, all ranks are connected.
  absl::StatusOr<PeerSockets> Conclude() && {
    RETURN_IF_ERROR(
        WithEachPeer([&](Rank, const net::Socket& socket) { return SendFlag(socket, true); }));
    RETURN_IF_ERROR(WithEachPeer(
        [&](Rank, const net::Socket& socket) { return ReceiveFlag(socket).status(); }));
    for (const Rank peer : roster_.peers()) {
      links_[peer].socket.SetLinkTimeout(absl::InfiniteDuration());
    }
    return std::move(links_);
  }

 private:
  // The ranks above may never call if one below has died, so this watches for that meanwhile.
  absl::Status AcceptOne(net::Listener& listener, const net::Purpose& own) {
    for (;;) {
      auto accepted = listener.AcceptUnless(hang_ups_, own.session, waiter_);
      if (!accepted.ok()) {
        return Annotate(accepted.status(), "waiting for ", roster_.Describe(YetToCall()));
      }
      if (std::optional<net::Listener::Accepted>& call = *accepted; call.has_value()) {
        return Admit(*std::move(call), own);
      }
      for (int peer = 0; peer < roster_.rank(); ++peer) {
        if (hang_ups_[peer].revents != 0) RETURN_IF_ERROR(TakeAnswer(Rank(peer)));
      }
    }
  }

  absl::Status Admit(net::Listener::Accepted call, const net::Purpose& own) {
    const int64_t caller = call.purpose.caller;
    if (call.purpose.roster != own.roster) {
      return Error(kRanksDisagree, "rank ", caller, " was given another list of handles");
    }
    if (caller <= roster_.rank() || caller >= roster_.size() || links_[caller].socket.valid()) {
      return Error(kRanksDisagree, "rank ", caller, " called twice; is the id a fresh one?");
    }
    links_[caller].socket = std::move(call.socket);
    return absl::OkStatus();
  }

  // One that answered and then hung up may only have timed out, so that is no error yet.
  absl::Status TakeAnswer(Rank peer) {
    hang_ups_[peer] = {.fd = -1};
    auto socket = std::move(calls_[peer]).AwaitAnswer(waiter_);
    RETURN_IF_ERROR(AboutCall(peer, socket.status()));
    links_[peer].socket = *std::move(socket);
    return absl::OkStatus();
  }

  std::vector<Rank> YetToCall() const {
    std::vector<Rank> missing;
    for (const Rank peer : roster_.peers()) {
      if (peer > roster_.rank() && !links_[peer].socket.valid()) missing.push_back(peer);
    }
    return missing;
  }

  // Keeps `memory` for `peer` if it can be mapped.
  bool TryMap(Rank peer, Fd memory) {
    if (SharedMemory::Map(memory, memory_bytes_).ok()) links_[peer].memory = std::move(memory);
    return links_[peer].memory.valid();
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
      RETURN_IF_ERROR(About(peer, function(peer, links_[peer].socket)));
    }
    return absl::OkStatus();
  }

  absl::Status About(Rank peer, const absl::Status& status) const {
    return status.ok() ? status : Annotate(status, roster_.Describe(peer));
  }

  absl::Status AboutCall(Rank peer, const absl::Status& status) const {
    return About(peer, status.code() == kPeerLost
                           ? WithSuspects(status, Suspicion::kUnreachable, {peer})
                           : status);
  }

  const Roster& roster_;
  const net::Waiter& waiter_;
  const size_t memory_bytes_;
  std::vector<net::Call> calls_;  // To the ranks below.
  std::vector<pollfd> hang_ups_;  // Of those calls, until they are answered.
  PeerSockets links_;
};

// Returns when all ranks have connected. `number` tells the lanes of one group apart.
absl::StatusOr<PeerSockets> ConnectLane(net::Listener& listener, const Roster& roster,
                                        const std::vector<std::string>& handles, int number,
                                        const net::Waiter& waiter) {
  if (waiter.Check().code() == kAborted) return waiter.Check();
  LaneConnector connector(roster, waiter);
  RETURN_IF_ERROR(connector.OpenSockets(listener, handles, number));
  RETURN_IF_ERROR(connector.ShareMemory());
  return std::move(connector).Conclude();
}

}  // namespace

absl::StatusOr<Connector> Connector::Open(const NetworkOptions& network, BackendKind backend,
                                          Lane last) {
  ASSIGN_OR_RETURN(net::Listener listener, net::Listener::Open(network, backend));
  return Connector(std::move(listener), backend, last);
}

absl::StatusOr<std::unique_ptr<Communicator>> Connector::Connect(const ConfigureOptions& options,
                                                                 Opener open) {
  absl::StatusOr<Connections> connections = Dial(options);
  absl::StatusOr<std::unique_ptr<Communicator>> communicator =
      connections.ok() ? open(*std::move(connections)) : connections.status();
  RETURN_IF_ERROR(Annotate(communicator.status(), "configuring ", options.id));
  return communicator;
}

absl::StatusOr<Connections> Connector::Dial(const ConfigureOptions& options) {
  Connections connections = {.deadline = SteadyNow() + options.timeout, .cancel = options.cancel};
  ASSIGN_OR_RETURN(Roster roster, Roster::Create(options, handle()));
  for (const Rank peer : roster.peers()) {
    RETURN_IF_ERROR(Annotate(CheckHandle(options.handles[peer]), roster.Describe(peer)));
  }
  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(options.timeout, options.cancel));
  for (int lane = 0; lane <= last_; ++lane) {
    ASSIGN_OR_RETURN(connections.lanes.emplace_back(),
                     ConnectLane(listener_, roster, options.handles, lane, waiter));
  }
  connections.comm_state = std::make_shared<CommunicatorState>(
      std::move(roster), options.timeout,
      options.expect_losses ? CommunicatorState::Logging::kAllButLosses
                            : CommunicatorState::Logging::kAll);
  return connections;
}

absl::Status Connector::CheckHandle(const std::string& handle) const {
  ASSIGN_OR_RETURN(const net::Contact contact, net::Contact::FromHandle(handle));
  if (contact.backend == backend_) return absl::OkStatus();
  return Error(kRanksDisagree, "it does not use ",
               backend_ == BackendKind::kNccl ? "NCCL" : "the host backend", ", as this rank does");
}

}  // namespace stayline::host
