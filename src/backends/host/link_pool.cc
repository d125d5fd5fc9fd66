#include "backends/host/link_pool.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <atomic>
#include <iterator>

#include "base/clock.h"
#include "base/hash.h"
#include "base/status.h"

namespace stayline::host {
namespace {

// Past this many links, each new one takes the place of the one that has been idle longest, if any.
// The neighbours of a rank change with the members, and would otherwise add up.
constexpr size_t kLinksToKeep = 24;
// A peer that comes after a Configure has failed here is told so.
constexpr size_t kSessionsToRemember = 16;
// A listener that is out of descriptors stays readable.
constexpr absl::Duration kPauseWhenExhausted = absl::Milliseconds(20);

}  // namespace

uint64_t IdOf(const std::string& handle) { return Hash(BytesOf(handle)); }

class LinkPool::LaneLinks final : public Links {
 public:
  LaneLinks(LinkPool& pool, Lane lane, std::shared_ptr<Session> session)
      : pool_(pool), lane_(lane), session_(std::move(session)) {}
  ~LaneLinks() override { Close({}, {}); }

  LinkInbox& inbox() const override { return session_->inbox; }

  void Want(Rank peer, bool late) override {
    pool_.Post([&pool = pool_, lane = lane_, session = session_, peer, late] {
      if (pool.sessions_[lane] != session) return;
      pool.LinkFor({lane, session->members->ids[peer]}).Want(peer, late);
    });
  }

  void Close(std::vector<Arrival> given_back, const Marker& end) override {
    if (closed_.exchange(true)) return;
    pool_.Post([&pool = pool_, lane = lane_, end,
                channels = std::make_shared<std::vector<Arrival>>(std::move(given_back))] {
      pool.EndSession(lane, std::move(*channels), end);
    });
  }

 private:
  LinkPool& pool_;
  const Lane lane_;
  const std::shared_ptr<Session> session_;
  std::atomic<bool> closed_ = false;
};

absl::StatusOr<std::unique_ptr<LinkPool>> LinkPool::Open(net::Listener listener) {
  ASSIGN_OR_RETURN(Fd doorbell, net::OpenEvent());
  return std::make_unique<LinkPool>(std::move(listener), std::move(doorbell));
}

LinkPool::LinkPool(net::Listener listener, Fd doorbell)
    : listener_(std::move(listener)), doorbell_(std::move(doorbell)), thread_([this] { Run(); }) {}

LinkPool::~LinkPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  eventfd_write(doorbell_.get(), 1);
  thread_.join();
}

absl::StatusOr<std::unique_ptr<Links>> LinkPool::Join(Lane lane,
                                                      std::shared_ptr<const Members> members,
                                                      SocketObserver on_lent) {
  ASSIGN_OR_RETURN(Fd doorbell, net::OpenEvent());
  const std::shared_ptr<Session> session(
      new Session{std::move(members), std::move(on_lent), LinkInbox(std::move(doorbell))});
  Post([this, lane, session] {
    sessions_[lane] = session;
    for (auto& [key, link] : links_) link.BeginSession();
  });
  return std::make_unique<LaneLinks>(*this, lane, session);
}

void LinkPool::Post(std::function<void()> command) {
  {
    const MutexLock lock(mutex_);
    commands_.push_back(std::move(command));
    if (commands_.size() > 1) return;
  }
  eventfd_write(doorbell_.get(), 1);
}

void LinkPool::Run() {
  for (bool running = true; running;) {
    running = RunCommands();
    TakeCalls();
    const absl::Time now = SteadyNow();
    for (auto& [key, link] : links_) {
      if (link.due_at() <= now) link.Advance(sessions_[key.first].get());
    }
    std::erase_if(links_,
                  [](auto& one) { return !one.second.connected() && !one.second.wanted(); });
    TakeCalls();  // Those that have waited for a link to break.
    if (running) Sleep();
  }
}

bool LinkPool::RunCommands() {
  std::vector<std::function<void()>> commands;
  bool running = true;
  {
    const MutexLock lock(mutex_);
    commands.swap(commands_);
    running = !stopping_;
  }
  for (const std::function<void()>& command : commands) command();
  return running;
}

void LinkPool::TakeCalls() {
  const auto key_of = [](const net::Purpose& purpose) {
    return Key(static_cast<Lane>(purpose.session), purpose.caller);
  };
  const auto can_take = [&](const net::Purpose& purpose) {
    if (purpose.session >= kLanes) return false;
    const auto known = links_.find(key_of(purpose));
    return known == links_.end() || known->second.TakesCall();
  };
  while (std::optional<net::Listener::Accepted> call = listener_.TryAccept(can_take)) {
    LinkFor(key_of(call->purpose)).Answer(std::move(call->socket));
  }
}

void LinkPool::Sleep() {
  std::vector<pollfd> fds = {{doorbell_.get(), POLLIN}};
  absl::Time wake_at = absl::InfiniteFuture();
  for (const auto& [key, link] : links_) {
    fds.push_back(link.interest());
    wake_at = std::min(wake_at, link.due_at());
  }
  if (SteadyNow() >= accept_at_) {
    listener_.AddInterests(fds);
  } else {
    wake_at = std::min(wake_at, accept_at_);
  }
  net::PollUntil(fds, wake_at);

  auto polled = fds.begin();
  if (eventfd_t rings = 0; (polled++)->revents != 0) eventfd_read(doorbell_.get(), &rings);
  for (auto& [key, link] : links_) link.OnPolled((polled++)->revents);
  if (std::ranges::none_of(polled, fds.end(), &pollfd::revents)) return;
  if (const absl::Status status = listener_.Advance(); !status.ok()) OnCannotAccept(status);
}

Link& LinkPool::LinkFor(const Key& key) {
  if (!links_.contains(key)) MakeRoom();
  return links_.try_emplace(key, key.first, id_, key.second, listener_.options(), ended_[key.first])
      .first->second;
}

void LinkPool::MakeRoom() {
  if (links_.size() < kLinksToKeep) return;
  const auto oldest = std::ranges::min_element(links_, {}, [](const auto& one) {
    return one.second.idle_since().value_or(absl::InfiniteFuture());
  });
  if (oldest->second.idle_since().has_value()) links_.erase(oldest);
}

void LinkPool::EndSession(Lane lane, std::vector<Arrival> given_back, Marker end) {
  const std::shared_ptr<Session> session = std::exchange(sessions_[lane], nullptr);
  std::ranges::move(session->inbox.Take(), std::back_inserter(given_back));
  std::map<uint64_t, std::unique_ptr<Channel>> channels;
  for (auto& [peer, channel, refusal] : given_back) {
    if (channel.ok()) channels[session->members->ids[peer]] = *std::move(channel);
  }
  end.session = session->members->session;
  ended_[lane].push_back(end);
  if (ended_[lane].size() > kSessionsToRemember) ended_[lane].pop_front();
  for (auto& [key, link] : links_) {
    if (key.first == lane) link.EndSession(std::move(channels[key.second]), end);
  }
}

// Who is calling cannot be known, so it fails those that wait for anybody.
void LinkPool::OnCannotAccept(const absl::Status& error) {
  accept_at_ = SteadyNow() + kPauseWhenExhausted;
  for (const auto& [key, link] : links_) {
    if (link.wanted()) sessions_[key.first]->inbox.Deliver({Arrival::kEverybody, error});
  }
}

}  // namespace stayline::host
