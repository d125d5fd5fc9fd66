#include "backends/host/mesh.h"

#include <algorithm>
#include <utility>

#include "base/clock.h"
#include "base/spinner.h"
#include "base/status.h"
#include "base/suspects.h"
#include "net/waiter.h"

namespace stayline::host {
namespace {

// Takes `size` bytes off the front of `queue`.
template <typename Span>
void DropFront(std::vector<Span>& queue, size_t size) {
  auto next = queue.begin();
  for (; next != queue.end() && next->size() <= size; ++next) size -= next->size();
  if (size > 0) *next = next->subspan(size);
  queue.erase(queue.begin(), next);
}

}  // namespace

Mesh::Mesh(const Roster& roster, std::unique_ptr<Links> links)
    : roster_(roster), links_(std::move(links)), inbox_(links_->inbox()), peers_(roster.size()) {}

std::shared_ptr<const net::Socket> Mesh::socket(Rank peer) const {
  return peers_[peer].channel != nullptr ? peers_[peer].channel->socket() : nullptr;
}

void Mesh::Begin(absl::Time now, absl::Duration timeout, bool brief) {
  brief_ = brief;
  arrived_ = false;
  timeout_ = timeout;
  deadline_ = now + timeout;
}

void Mesh::Send(Rank to, Bytes bytes) {
  if (!bytes.empty()) Use(to).sends.push_back(bytes);
}

void Mesh::Receive(Rank from, MutableBytes bytes) {
  if (!bytes.empty()) Use(from).receives.push_back(bytes);
}

absl::Status Mesh::Collect(std::span<const Rank> from, size_t size) {
  if (size == 0) return error_;
  part_size_ = size;
  for (const Rank rank : from) Use(rank).collecting = true;
  return Await(Goal::kParts, deadline_);
}

void Mesh::Release() {
  for (const Rank rank : used_) {
    Peer& peer = peers_[rank];
    if (std::exchange(peer.collecting, false)) peer.channel->Consume(part_size_);
    peer.part = nullptr;
  }
}

absl::Status Mesh::Flush() { return Await(Goal::kEmptyQueues, deadline_); }

absl::Status Mesh::AwaitAnyReceive(absl::Time until) {
  emptied_ = false;
  return Await(Goal::kAnyReceive, until);
}

void Mesh::Wake() {
  woken_ = true;
  inbox_.Ring();
}

absl::Status Mesh::Fail(const absl::Status& error) {
  for (const Rank rank : used_) {
    Peer& peer = peers_[rank];
    // After a disagreement this gets the descriptor out, so that all ranks find it.
    if (error_.ok() && !shut_down_) AdvanceSends(peer);
    if (peer.channel != nullptr) peer.channel->Abandon(peer.sends);
    peer.sends.clear();
    peer.receives.clear();
  }
  error_.Update(error);
  return error_;
}

absl::Status Mesh::TimeOut(const std::vector<Rank>& late) {
  const absl::Status error =
      Error(kDeadline, "timed out after ", absl::FormatDuration(timeout_), ": ",
            roster_.Describe(late), arrived_ ? " stopped midway" : " never arrived");
  // One that stopped midway may itself be waiting for another.
  if (arrived_) return Fail(error);
  end_ = {.kind = Marker::kEndByTimeout, .rank = late[0], .witness = roster_.rank()};
  return Fail(WithSuspects(error, Suspicion::kLate, late));
}

void Mesh::Shutdown() {
  shut_down_ = true;
  inbox_.Ring();
}

void Mesh::Close() {
  Fail(Error(kAborted, "aborted")).IgnoreError();
  std::vector<Arrival> channels;
  for (const Rank rank : used_) {
    if (peers_[rank].channel != nullptr)
      channels.push_back({rank, std::move(peers_[rank].channel)});
  }
  end_.joined = configured_ ? 1 : 0;
  links_->Close(std::move(channels), end_);
}

Mesh::Peer& Mesh::Use(Rank rank) {
  Peer& peer = peers_[rank];
  if (!std::exchange(peer.asked_for, true)) {
    used_.push_back(rank);
    links_->Want(rank, configured_);
  }
  return peer;
}

absl::Status Mesh::TakeArrivals() {
  absl::Status status;
  for (auto& [rank, channel, end] : inbox_.Take()) {
    if (rank == Arrival::kEverybody) {
      status.Update(channel.status());
    } else if (channel.ok()) {
      const net::Socket& socket = *(*channel)->socket();
      all_local_ &= socket.is_local();
      round_trip_us_ = std::max(round_trip_us_, socket.RoundTripMicros());
      Use(rank).channel = *std::move(channel);
    } else {
      peers_[rank].error = channel.status();
      peers_[rank].end = end;
    }
  }
  return status;
}

absl::Status Mesh::Await(Goal goal, absl::Time until) {
  if (!error_.ok()) return Fail(error_);
  for (Spinner spinner(all_local_);;) {
    const bool shut_down = shut_down_.load(std::memory_order_relaxed);
    if (shut_down && !brief_) break;
    if (const absl::Status status = TakeArrivals(); !status.ok()) return Fail(status);
    const bool moved = Advance();
    if (Reached(goal)) return absl::OkStatus();
    if (shut_down && !moved) break;
    if (spinner.Spin(moved)) continue;
    if (goal == Goal::kAnyReceive && SteadyNow() >= until) return CheckPeers(goal);
    RETURN_IF_ERROR(Sleep(goal, until));
  }
  return Fail(Error(kAborted, "aborted"));
}

bool Mesh::Reached(Goal goal) {
  if (goal == Goal::kAnyReceive) return emptied_ || (woken_ && woken_.exchange(false));
  return std::ranges::none_of(used_, [&](Rank rank) { return HoldsUp(goal, peers_[rank]); });
}

bool Mesh::Advance() {
  bool moved = false;
  if (arrived_ || !shut_down_.load(std::memory_order_relaxed)) {
    for (const Rank rank : used_) moved |= AdvanceSends(peers_[rank]);
  }
  for (const Rank rank : used_) moved |= AdvanceReceives(peers_[rank]);
  return moved;
}

bool Mesh::AdvanceSends(Peer& peer) {
  if (peer.sends.empty() || peer.channel == nullptr) return false;
  const size_t sent = peer.channel->Write(peer.sends);
  DropFront(peer.sends, sent);
  return sent > 0;
}

bool Mesh::AdvanceReceives(Peer& peer) {
  if (!WantsToRead(peer) || peer.channel == nullptr) return false;
  if (peer.receives.empty()) {
    peer.part = peer.channel->Peek(part_size_);
    return peer.part != nullptr;
  }
  const size_t received = peer.channel->Read(peer.receives.front());
  DropFront(peer.receives, received);
  emptied_ |= peer.receives.empty();
  return received > 0;
}

absl::Status Mesh::Sleep(Goal goal, absl::Time until) {
  polled_.clear();
  for (const Rank rank : used_) {
    const Peer& peer = peers_[rank];
    Channel* const channel = peer.channel.get();
    const bool to_write = channel != nullptr && !peer.sends.empty() && channel->write_error().ok();
    const bool to_read = channel != nullptr && WantsToRead(peer) && channel->read_error().ok();
    polled_.push_back(to_read || to_write ? channel->BeginSleep(to_read, to_write)
                                          : pollfd{.fd = -1});
  }
  polled_.push_back(inbox_.BeginSleep());
  // A peer's last words must be read before its loss counts, hence the order of these three.
  absl::Status status;
  if (!Advance()) {
    status = CheckPeers(goal);
    if (status.ok()) net::PollUntil(polled_, until);
  }
  for (size_t i = 0; i < used_.size(); ++i) {
    if (polled_[i].fd >= 0) peers_[used_[i]].channel->EndSleep(polled_[i].revents);
  }
  inbox_.EndSleep(polled_.back().revents);
  return status;
}

bool Mesh::WantsToRead(const Peer& peer) {
  return !peer.receives.empty() || (peer.collecting && peer.part == nullptr);
}

bool Mesh::HoldsUp(Goal goal, const Peer& peer) {
  if (goal == Goal::kParts) return peer.collecting && peer.part == nullptr;
  return !peer.receives.empty() || !peer.sends.empty();
}

absl::Status Mesh::ErrorOf(Peer& peer) {
  if (peer.channel == nullptr) return peer.error;
  if (!WantsToRead(peer)) return peer.channel->write_error();
  if (peer.channel->at_marker()) peer.end = peer.channel->TakeMarker();
  return peer.channel->read_error();
}

absl::Status Mesh::CheckPeers(Goal goal) {
  std::vector<Rank> late;
  std::vector<Rank> lost;
  std::optional<Rank> ended;
  absl::Status cause;
  for (const Rank rank : used_) {
    Peer& peer = peers_[rank];
    if (!HoldsUp(goal, peer) && !WantsToRead(peer)) continue;
    const absl::Status error = ErrorOf(peer);
    if (peer.end.has_value()) {
      ended = ended.value_or(rank);
    } else if (!error.ok()) {
      lost.push_back(rank);
      cause.Update(error);
    } else if (HoldsUp(goal, peer)) {
      late.push_back(rank);
    }
  }
  if (!lost.empty()) {
    end_ = {.rank = lost[0], .witness = roster_.rank()};
    return Fail(Annotate(cause, cause.code() == kExhausted ? "" : "lost ", roster_.Describe(lost)));
  }
  if (ended.has_value()) return OnEnded(*ended, peers_[*ended].end.value());
  return goal == Goal::kAnyReceive || SteadyNow() < deadline_ ? absl::OkStatus() : TimeOut(late);
}

absl::Status Mesh::OnEnded(Rank rank, const Marker& end) {
  const auto is_rank = [this](int one) { return one >= 0 && one < roster_.size(); };
  const bool blames = is_rank(end.rank) && is_rank(end.witness);
  end_ = blames ? end : Marker{.rank = rank, .witness = roster_.rank()};
  if (!blames || end.rank == roster_.rank()) {
    return Fail(Error(kPeerLost, "lost ", roster_.Describe(rank), ": connection closed"));
  }
  const std::string culprit = roster_.Describe(Rank(end.rank));
  const std::string witness = roster_.Describe(Rank(end.witness));
  if (end.kind != Marker::kEndByTimeout) {
    return Fail(Error(kPeerLost, "lost ", culprit, ": its connection to ", witness, " has closed"));
  }
  return Fail(arrived_
                  ? Error(kPeerLost, "lost ", witness, ": it timed out")
                  : Error(kDeadline, "timed out on ", witness, ": ", culprit, " never arrived"));
}

}  // namespace stayline::host
