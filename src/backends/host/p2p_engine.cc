#include "backends/host/p2p_engine.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "base/spinner.h"
#include "base/status.h"
#include "net/waiter.h"

namespace stayline::host {

absl::StatusOr<std::unique_ptr<P2pEngine>> P2pEngine::Open(const CommunicatorState& comm_state,
                                                           PeerSockets links) {
  ASSIGN_OR_RETURN(Channels channels, OpenChannels(std::move(links), comm_state.roster()));
  ASSIGN_OR_RETURN(Fd doorbell, net::OpenEvent());
  return std::make_unique<P2pEngine>(comm_state, std::move(channels), std::move(doorbell));
}

P2pEngine::P2pEngine(const CommunicatorState& comm_state, Channels channels, Fd doorbell)
    : roster_(comm_state.roster()),
      channels_(std::move(channels)),
      doorbell_(std::move(doorbell)),
      peers_(roster_.size()),
      on_failure_(comm_state.failed(), [this] { Shutdown(); }) {
  for (const Rank peer : roster_.peers()) peers_[peer].emplace(*channels_[peer]);
}

P2pEngine::~P2pEngine() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(doorbell_.get(), 1);
  if (thread_.joinable()) thread_.join();
}

void P2pEngine::Post(Transfer transfer) {
  const MutexLock lock(mutex_);
  posted_.push_back(std::move(transfer));
  if (!thread_.joinable()) thread_ = std::thread([this] { Serve(); });
  eventfd_write(doorbell_.get(), 1);
}

void P2pEngine::Shutdown() {
  const MutexLock lock(mutex_);
  shut_down_ = true;
  for (const Rank peer : roster_.peers()) channels_[peer]->ShutdownWrites();
  eventfd_write(doorbell_.get(), 1);
}

void P2pEngine::Serve() {
  // Steady traffic with one peer must not hide that a transfer with another is late or stuck.
  constexpr int kPollsBetweenChecks = 4096;
  Spinner spinner;
  int64_t polls = 0;
  for (bool running = true; running;) {
    running = TakePosted();
    if (error_.ok() && (!spinner.Spin(Advance()) || ++polls % kPollsBetweenChecks == 0)) {
      error_ = Sleep();
    }
    for (; !done_.empty(); done_.pop_front()) done_.front().done(absl::OkStatus());
    if (error_.ok()) continue;

    for (const Rank peer : roster_.peers()) peers_[peer]->MoveAllTo(done_);
    for (; !done_.empty(); done_.pop_front()) done_.front().done(error_);
    if (running) Sleep().IgnoreError();
  }
}

bool P2pEngine::TakePosted() {
  const MutexLock lock(mutex_);
  while (!posted_.empty()) peers_[posted_.front().descriptor.root]->Post(posted_, posted_.begin());
  if (shut_down_) error_.Update(Error(kAborted, "aborted"));
  return !stopping_;
}

bool P2pEngine::Advance() {
  bool moved = false;
  for (const Rank peer : roster_.peers()) moved |= peers_[peer]->Advance(false, done_);
  return moved;
}

// A receive may be queued behind such a message. And a send may wait for a rank that is itself
// sending, to this one or to one that is: whoever takes the message in breaks the cycle.
bool P2pEngine::NeedsRoom(Rank peer) const { return sending_ || peers_[peer]->Receiving(); }

absl::Status P2pEngine::Check(Rank peer, const Transfer& urgent) const {
  if (const absl::Status error = peers_[peer]->error(); !error.ok()) {
    return Annotate(error, error.code() == kPeerLost ? "lost " : "", roster_.Describe(peer));
  }
  if (SteadyNow() < urgent.deadline) return absl::OkStatus();
  return Error(kDeadline, "timed out after ", absl::FormatDuration(urgent.timeout), ": ",
               roster_.Describe(peer), " never arrived for tag ", urgent.descriptor.sequence);
}

absl::Status P2pEngine::Sleep() {
  sending_ =
      std::ranges::any_of(roster_.peers(), [this](Rank peer) { return peers_[peer]->has_sends(); });
  std::vector<pollfd> fds;
  for (const Rank peer : roster_.peers()) fds.push_back(peers_[peer]->BeginSleep(NeedsRoom(peer)));
  fds.push_back({doorbell_.get(), POLLIN});

  absl::Status status;
  absl::Time wake_at = done_.empty() ? absl::InfiniteFuture() : absl::InfinitePast();
  for (const Rank peer : roster_.peers()) {
    PeerMessages& box = *peers_[peer];
    // A peer's last words must be read before its loss counts.
    if (box.Advance(NeedsRoom(peer), done_)) {
      wake_at = absl::InfinitePast();
    } else if (const Transfer* urgent = box.MostUrgent()) {
      wake_at = std::min(wake_at, urgent->deadline);
      status.Update(Check(peer, *urgent));
    }
  }
  if (status.ok()) net::PollUntil(fds, wake_at);

  for (size_t i = 0; i < roster_.peers().size(); ++i) {
    if (fds[i].fd >= 0) peers_[roster_.peers()[i]]->EndSleep(fds[i].revents);
  }
  if (eventfd_t rings = 0; fds.back().revents != 0) eventfd_read(doorbell_.get(), &rings);
  return status;
}

}  // namespace stayline::host
