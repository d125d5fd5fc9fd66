#include "backends/host/mesh.h"

#include <algorithm>
#include <cstring>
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

Mesh::Mesh(const Roster& roster, Channels channels, size_t chunk_bytes)
    : roster_(roster),
      chunk_bytes_(chunk_bytes),
      descriptors_(roster.size()),
      parts_(roster.size()) {
  for (std::unique_ptr<Channel>& channel : channels) {
    peers_.push_back({.channel = std::move(channel)});
  }
}

void Mesh::Begin(const Descriptor& descriptor, absl::Time now, absl::Duration timeout) {
  const Descriptor& own = descriptors_[roster_.rank()] = descriptor;
  agreed_ = false;
  timeout_ = timeout;
  deadline_ = now + timeout;
  for (const Rank peer : roster_.peers()) Send(peer, BytesOf(own));
}

void Mesh::Send(Rank to, Bytes bytes) {
  if (!bytes.empty()) peers_[to].sends.push_back(bytes);
}

void Mesh::Receive(Rank from, MutableBytes bytes) {
  if (!bytes.empty()) peers_[from].receives.push_back(bytes);
}

absl::Status Mesh::Collect(Bytes own) {
  RETURN_IF_ERROR(Agree());
  RETURN_IF_ERROR(AwaitParts(own.size()));
  parts_[roster_.rank()] = own.data();
  return absl::OkStatus();
}

void Mesh::Release() {
  if (part_size_ == 0) return;
  for (const Rank peer : roster_.peers()) peers_[peer].channel->Consume(part_size_);
  part_size_ = 0;
}

absl::Status Mesh::Flush() {
  RETURN_IF_ERROR(Agree());
  return Await(Goal::kEmptyQueues);
}

void Mesh::Shutdown() {
  shut_down_ = true;
  for (const Rank peer : roster_.peers()) peers_[peer].channel->Shutdown();
}

absl::Status Mesh::Agree() {
  if (agreed_) return absl::OkStatus();
  RETURN_IF_ERROR(AwaitParts(sizeof(Descriptor)));
  for (const Rank peer : roster_.peers()) {
    std::memcpy(&descriptors_[peer], parts_[peer], sizeof(Descriptor));
    const std::optional<Difference> difference =
        Compare(descriptors_[roster_.rank()], descriptors_[peer]);
    if (!difference.has_value()) continue;
    // Every peer has emptied its channel by now, so our descriptor goes out and all get this error.
    Advance();
    return Error(kRanksDisagree, "ranks disagree on ", difference->subject, ": ",
                 roster_.Describe(roster_.rank()), " has ", difference->ours, " and ",
                 roster_.Describe(peer), " has ", difference->theirs);
  }
  Release();
  agreed_ = true;
  return absl::OkStatus();
}

absl::Status Mesh::AwaitParts(size_t size) {
  part_size_ = size;
  std::ranges::fill(parts_, nullptr);
  return Await(Goal::kParts);
}

absl::Status Mesh::Await(Goal goal) {
  const auto holds_up = [&](Rank peer) { return HoldsUp(goal, peer); };
  for (Spinner spinner;;) {
    const bool shut_down = shut_down_.load(std::memory_order_relaxed);
    if (shut_down && descriptors_[roster_.rank()].shape().bytes() > chunk_bytes_) break;
    const bool moved = shut_down ? AdvanceAllReceives() : Advance();
    if (std::ranges::none_of(roster_.peers(), holds_up)) return absl::OkStatus();
    if (shut_down && !moved) break;
    if (!spinner.Spin(moved)) RETURN_IF_ERROR(Sleep(goal));
  }
  return Error(kAborted, "aborted");
}

bool Mesh::Advance() {
  bool moved = false;
  for (const Rank peer : roster_.peers()) moved |= AdvanceSends(peers_[peer]);
  return AdvanceAllReceives() || moved;
}

bool Mesh::AdvanceAllReceives() {
  bool moved = false;
  for (const Rank peer : roster_.peers()) moved |= AdvanceReceives(peer);
  return moved;
}

bool Mesh::AdvanceSends(Peer& peer) {
  if (peer.sends.empty()) return false;
  const size_t sent = peer.channel->Write(peer.sends);
  DropFront(peer.sends, sent);
  return sent > 0;
}

bool Mesh::AdvanceReceives(Rank rank) {
  Peer& peer = peers_[rank];
  if (agreed_ && !peer.receives.empty()) {
    const size_t received = peer.channel->Read(peer.receives.front());
    DropFront(peer.receives, received);
    return received > 0;
  }
  if (part_size_ == 0 || parts_[rank] != nullptr) return false;
  parts_[rank] = peer.channel->Peek(part_size_);
  return parts_[rank] != nullptr;
}

absl::Status Mesh::Sleep(Goal goal) {
  polled_.clear();
  for (const Rank rank : roster_.peers()) {
    const Peer& peer = peers_[rank];
    const bool to_write = !peer.sends.empty() && peer.channel->write_error().ok();
    const bool to_read = WantsToRead(rank) && peer.channel->read_error().ok();
    polled_.push_back(to_read || to_write ? peer.channel->BeginSleep(to_read, to_write)
                                          : pollfd{.fd = -1});
  }
  // A peer's last words must be read before its loss counts, hence the order of these three.
  absl::Status status;
  if (!Advance()) {
    status = CheckPeers(goal);
    if (status.ok()) net::PollUntil(polled_, deadline_);
  }
  for (size_t i = 0; i < polled_.size(); ++i) {
    if (polled_[i].fd >= 0) peers_[roster_.peers()[i]].channel->EndSleep(polled_[i].revents);
  }
  return status;
}

bool Mesh::WantsToRead(Rank rank) const {
  return (part_size_ > 0 && parts_[rank] == nullptr) || (agreed_ && !peers_[rank].receives.empty());
}

bool Mesh::HoldsUp(Goal goal, Rank rank) const {
  return WantsToRead(rank) || (goal == Goal::kEmptyQueues && !peers_[rank].sends.empty());
}

absl::Status Mesh::CheckPeers(Goal goal) const {
  std::vector<Rank> late;
  std::vector<Rank> lost;
  absl::Status cause;
  for (const Rank rank : roster_.peers()) {
    if (!HoldsUp(goal, rank)) continue;
    const Channel& channel = *peers_[rank].channel;
    const absl::Status& error = WantsToRead(rank) ? channel.read_error() : channel.write_error();
    (error.ok() ? late : lost).push_back(rank);
    cause.Update(error);
  }
  if (!lost.empty()) return Annotate(cause, "lost ", roster_.Describe(lost));
  if (SteadyNow() < deadline_) return absl::OkStatus();
  const absl::Status error =
      Error(kDeadline, "timed out after ", absl::FormatDuration(timeout_), ": ",
            roster_.Describe(late), agreed_ ? " stopped midway" : " never arrived");
  // One that stopped midway may itself be waiting for another.
  return agreed_ ? error : WithSuspects(error, Suspicion::kLate, late);
}

}  // namespace stayline::host
