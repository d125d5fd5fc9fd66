#include "backends/host/p2p_engine.h"

#include <algorithm>
#include <utility>

#include "base/spinner.h"
#include "base/status.h"
#include "net/waiter.h"

namespace stayline::host {

P2pEngine::P2pEngine(const CommunicatorState& comm_state, std::unique_ptr<Links> links)
    : roster_(comm_state.roster()),
      links_(std::move(links)),
      on_failure_(comm_state.failed(), [this] { Shutdown(); }) {}

P2pEngine::~P2pEngine() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  links_->inbox().Ring();
  if (thread_.joinable()) thread_.join();
}

void P2pEngine::Post(Transfer transfer) {
  const MutexLock lock(mutex_);
  posted_.push_back(std::move(transfer));
  if (!thread_.joinable()) thread_ = std::thread([this] { Serve(); });
  links_->inbox().Ring();
}

// A message may be half written, so these channels are not kept.
void P2pEngine::Shutdown() {
  const MutexLock lock(mutex_);
  shut_down_ = true;
  for (const std::unique_ptr<Channel>& channel : channels_) channel->socket()->ShutdownWrites();
  links_->Close({}, {});
  links_->inbox().Ring();
}

void P2pEngine::Serve() {
  // Steady traffic with one peer must not hide that a transfer with another is late or stuck.
  constexpr int kPollsBetweenChecks = 4096;
  Spinner spinner;
  int64_t polls = 0;
  for (bool running = true; running;) {
    running = TakeNews();
    if (error_.ok() && (!spinner.Spin(Advance()) || ++polls % kPollsBetweenChecks == 0)) {
      error_ = Sleep();
    }
    for (; !done_.empty(); done_.pop_front()) done_.front().done(absl::OkStatus());
    if (error_.ok()) continue;

    for (auto& [rank, peer] : peers_) peer.MoveAllTo(done_);
    done_.splice(done_.end(), unassigned_);
    for (; !done_.empty(); done_.pop_front()) done_.front().done(error_);
    if (running) Sleep().IgnoreError();
  }
}

bool P2pEngine::TakeNews() {
  const MutexLock lock(mutex_);
  if (shut_down_) error_.Update(Error(kAborted, "aborted"));
  for (auto& [rank, channel, end] : shut_down_ ? std::vector<Arrival>() : links_->inbox().Take()) {
    if (rank == Arrival::kEverybody) {
      error_.Update(channel.status());
    } else if (channel.ok()) {
      peers_[rank].Connect(channels_.emplace_back(*std::move(channel)).get());
    } else {
      peers_[rank].Connect(channel.status());
    }
  }
  while (!posted_.empty()) {
    if (posted_.front().sender != nullptr) {
      for (const Rank rank : roster_.peers()) Peer(rank);
      unassigned_.splice(unassigned_.end(), posted_, posted_.begin());
    } else {
      Peer(Rank(posted_.front().descriptor.root)).Post(posted_, posted_.begin());
    }
  }
  return !stopping_;
}

PeerMessages& P2pEngine::Peer(Rank rank) {
  const auto [entry, is_new] = peers_.try_emplace(rank);
  if (is_new) links_->Want(rank, true);
  return entry->second;
}

bool P2pEngine::Advance() {
  bool moved = Assign();
  for (auto& [rank, peer] : peers_) moved |= peer.Advance(!unassigned_.empty(), done_);
  return moved;
}

bool P2pEngine::Assign() {
  const size_t before = unassigned_.size();
  for (auto next = unassigned_.begin(); next != unassigned_.end();) {
    const auto receive = next++;
    const auto peer = std::ranges::find_if(
        peers_, [&](const auto& one) { return one.second.HasMessageFor(*receive); });
    if (peer == peers_.end()) continue;
    *receive->sender = peer->first;
    peer->second.Post(unassigned_, receive);
  }
  return unassigned_.size() < before;
}

// A receive may be queued behind such a message. And a send may wait for a rank that is itself
// sending, to this one or to one that is: whoever takes the message in breaks the cycle.
bool P2pEngine::NeedsRoom(const PeerMessages& peer) const {
  return sending_ || !unassigned_.empty() || peer.Receiving();
}

absl::Status P2pEngine::Check(Rank peer, const Transfer& urgent) const {
  if (const absl::Status error = peers_.at(peer).error(); !error.ok()) {
    return Annotate(error, error.code() == kPeerLost ? "lost " : "", roster_.Describe(peer));
  }
  if (SteadyNow() < urgent.deadline) return absl::OkStatus();
  return Error(kDeadline, "timed out after ", absl::FormatDuration(urgent.timeout), ": ",
               roster_.Describe(peer), " never arrived for tag ", urgent.descriptor.sequence);
}

absl::Status P2pEngine::CheckUnassigned(const Transfer& receive) const {
  const auto may_send = [](const auto& one) { return one.second.MaySend(); };
  if (std::ranges::none_of(peers_, may_send)) return Error(kPeerLost, "lost every peer");
  if (SteadyNow() < receive.deadline) return absl::OkStatus();
  return Error(kDeadline, "timed out after ", absl::FormatDuration(receive.timeout),
               ": no rank arrived for tag ", receive.descriptor.sequence);
}

absl::Status P2pEngine::Sleep() {
  sending_ = std::ranges::any_of(peers_, [](const auto& one) { return one.second.has_sends(); });
  std::vector<pollfd> fds;
  for (auto& [rank, peer] : peers_) fds.push_back(peer.BeginSleep(NeedsRoom(peer)));
  fds.push_back(links_->inbox().BeginSleep());

  absl::Status status;
  absl::Time wake_at = done_.empty() ? absl::InfiniteFuture() : absl::InfinitePast();
  for (auto& [rank, peer] : peers_) {
    // A peer's last words must be read before its loss counts.
    if (peer.Advance(NeedsRoom(peer), done_)) {
      wake_at = absl::InfinitePast();
    } else if (const Transfer* urgent = peer.MostUrgent()) {
      wake_at = std::min(wake_at, urgent->deadline);
      status.Update(Check(rank, *urgent));
    }
  }
  if (Assign()) wake_at = absl::InfinitePast();
  for (const Transfer& receive : unassigned_) {
    if (wake_at == absl::InfinitePast() && SteadyNow() < receive.deadline) continue;
    wake_at = std::min(wake_at, receive.deadline);
    status.Update(CheckUnassigned(receive));
  }
  if (status.ok()) net::PollUntil(fds, wake_at);

  auto polled = fds.begin();
  for (auto& [rank, peer] : peers_) {
    if (polled->fd >= 0) peer.EndSleep(polled->revents);
    ++polled;
  }
  links_->inbox().EndSleep(polled->revents);
  return status;
}

}  // namespace stayline::host
