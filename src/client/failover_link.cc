#include "client/failover_link.h"

#include <algorithm>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <variant>

#include "absl/strings/str_join.h"

#include "base/log.h"
#include "base/mutex.h"
#include "base/status.h"
#include "protocol/failover.h"

namespace stayline::client {
namespace {

// A lighthouse that refuses, as one of another release does, may be replaced by one that does not.
constexpr absl::Duration kRetryAfterRefusal = absl::Seconds(5);

// Its own thread sends the beats, and makes and destroys all the links.
class FailoverLink final : public Link, LinkObserver {
 public:
  FailoverLink(std::vector<Endpoint> lighthouses, LinkFactory make_link)
      : lighthouses_(std::move(lighthouses)),
        make_link_(std::move(make_link)),
        failover_(static_cast<int>(lighthouses_.size())),
        outages_(lighthouses_.size()) {}

  ~FailoverLink() override {
    End();
    if (thread_.joinable()) thread_.join();
    CloseSession();
  }

  void Start(LinkObserver& observer) override {
    observer_ = &observer;
    thread_ = std::thread([this] { Run(); });
  }

  void Send(protocol::Upward message) override {
    if (std::holds_alternative<protocol::Leave>(message)) End();
    const MutexLock lock(mutex_);
    if (session_ != nullptr) session_->Send(std::move(message));
  }

 private:
  // The link that carries the replica's presence to one lighthouse.
  class PresenceLink final : LinkObserver {
   public:
    PresenceLink(FailoverLink& owner, int index)
        : owner_(owner), index_(index), link_(owner.make_link_(owner.lighthouses_[index])) {
      link_->Start(*this);
    }
    void Send(const protocol::Presence& beat) { link_->Send(beat); }

   private:
    const protocol::Hello& identity() const override { return owner_.identity(); }
    void OnConnected() override { link_->Send(protocol::PresenceHello(identity())); }
    void OnMessage(const protocol::Downward& message) override {
      owner_.OnPresenceMessage(index_, message);
    }
    void OnHeartbeatDue() override {}
    void OnDisconnected(const absl::Status& reason) override {
      owner_.OnPresenceEnded(index_, reason);
    }

    FailoverLink& owner_;
    const int index_;
    const std::unique_ptr<Link> link_;  // Last, so that its threads end first.
  };

  // What is wrong with one lighthouse.
  struct Outage {
    std::string reason;
    bool logged = false;
    absl::Time retry_at = absl::InfinitePast();  // When it is to get a new PresenceLink.
  };

  // What the thread has to do without the lock.
  struct Work {
    std::vector<protocol::Failover::Beat> beats;
    std::vector<int> connect;
    std::optional<int> move_to;
    std::vector<std::string> warnings;
    std::string why_none;  // If there is no session yet.
  };

  void Run() {
    std::vector<std::unique_ptr<PresenceLink>> presences(lighthouses_.size());
    while (const std::optional<Work> work = AwaitWork()) {
      for (const auto& [to, beat] : work->beats) presences[to]->Send(beat);
      for (const int to : work->connect) {
        presences[to].reset();
        presences[to] = std::make_unique<PresenceLink>(*this, to);
      }
      for (const std::string& line : work->warnings) LogWarning(name(), " ", line);
      if (!work->why_none.empty()) observer_->OnDisconnected(Error(kPeerLost, work->why_none));
      if (work->move_to.has_value()) MoveTo(*work->move_to);
    }
  }

  // Empty once the link is over.
  std::optional<Work> AwaitWork() {
    const MutexLock lock(mutex_);
    const absl::Time retry_at = std::ranges::min(outages_, {}, &Outage::retry_at).retry_at;
    while (!over_ && !std::exchange(has_news_, false) &&
           changed_.Wait(mutex_, std::min(failover_.wake_at(), retry_at))) {
    }
    if (over_) return std::nullopt;
    const absl::Time now = SteadyNow();
    const std::optional<int> before = failover_.in_use();
    Work work = {.beats = failover_.Advance(now)};
    const std::optional<int> in_use = failover_.in_use();
    if (in_use != before) work.move_to = in_use;
    if (in_use != before && before.has_value()) {
      outages_[*before].logged = true;  // The observer does that.
      why_moving_ = failover_.answers(*before) ? "is between two lighthouses" : WhyNot(*before);
    }
    std::vector<std::string> reasons;
    for (int i = 0; i < std::ssize(outages_); ++i) {
      Outage& outage = outages_[i];
      if (now >= outage.retry_at) {
        outage.retry_at = absl::InfiniteFuture();
        work.connect.push_back(i);
      }
      if (!in_use.has_value()) {
        reasons.push_back(WhyNot(i));
      } else if (i != in_use && !outage.reason.empty() && !std::exchange(outage.logged, true)) {
        work.warnings.push_back(outage.reason + "; until it can, that one is no standby");
      }
    }
    work.why_none = absl::StrJoin(reasons, "; ");
    return work;
  }

  std::string WhyNot(int index) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!outages_[index].reason.empty()) return outages_[index].reason;
    return absl::StrCat("cannot reach the lighthouse at ", AddressOf(index),
                        ": it does not answer");
  }

  void MoveTo(int index) {
    CloseSession();
    LogInfo(name(), " uses the lighthouse at ", AddressOf(index));
    std::unique_ptr<Link> link = make_link_(lighthouses_[index]);
    Link& session = *link;
    {
      const MutexLock lock(mutex_);
      if (over_) return;
      why_moving_.clear();
      session_ = std::move(link);
    }
    session.Start(*this);
  }

  // The link's threads take the lock, so it is destroyed without.
  void CloseSession() {
    std::unique_ptr<Link> closed;
    const MutexLock lock(mutex_);
    session_.swap(closed);
  }

  // The presence ends with it.
  void End() {
    const MutexLock lock(mutex_);
    over_ = true;
    changed_.NotifyAll();
  }

  void OnPresenceMessage(int index, const protocol::Downward& message) {
    const MutexLock lock(mutex_);
    failover_.OnMessage(index, message);
    Outage& outage = outages_[index];
    if (const auto* refused = std::get_if<protocol::Refused>(&message)) {
      outage.reason = absl::StrCat("cannot use the lighthouse at ", AddressOf(index), ": ",
                                   refused->reason.message());
      outage.retry_at = SteadyNow() + kRetryAfterRefusal;
    } else {
      outage = {.retry_at = absl::InfiniteFuture()};
    }
    has_news_ = true;
    changed_.NotifyAll();
  }

  void OnPresenceEnded(int index, const absl::Status& reason) {
    const MutexLock lock(mutex_);
    failover_.OnDisconnected(index);
    Outage& outage = outages_[index];
    if (outage.retry_at == absl::InfiniteFuture()) outage.reason = std::string(reason.message());
    has_news_ = true;
    changed_.NotifyAll();
  }

  // The session's events.
  const protocol::Hello& identity() const override { return observer_->identity(); }
  void OnConnected() override { observer_->OnConnected(); }
  void OnHeartbeatDue() override { observer_->OnHeartbeatDue(); }

  void OnMessage(const protocol::Downward& message) override {
    if (std::holds_alternative<protocol::Finished>(message) ||
        std::holds_alternative<protocol::Refused>(message)) {
      End();
    }
    observer_->OnMessage(message);
  }

  void OnDisconnected(const absl::Status& reason) override {
    absl::Status cause = reason;
    {
      const MutexLock lock(mutex_);
      if (!why_moving_.empty()) cause = Error(kPeerLost, why_moving_);
    }
    observer_->OnDisconnected(cause);
  }

  const std::string& name() const { return identity().replica.text; }
  std::string AddressOf(int index) const { return lighthouses_[index].address.ToString(); }

  const std::vector<Endpoint> lighthouses_;
  const LinkFactory make_link_;
  LinkObserver* observer_ = nullptr;

  Mutex mutex_;
  CondVar changed_;
  bool has_news_ ABSL_GUARDED_BY(mutex_) = false;
  bool over_ ABSL_GUARDED_BY(mutex_) = false;
  protocol::Failover failover_ ABSL_GUARDED_BY(mutex_);
  std::vector<Outage> outages_ ABSL_GUARDED_BY(mutex_);
  std::unique_ptr<Link> session_ ABSL_GUARDED_BY(mutex_);
  std::string why_moving_ ABSL_GUARDED_BY(mutex_);  // While the old session is being ended.

  std::thread thread_;
};

}  // namespace

std::unique_ptr<Link> MakeFailoverLink(std::vector<Endpoint> lighthouses, LinkFactory make_link) {
  if (lighthouses.size() == 1) return make_link(lighthouses[0]);
  return std::make_unique<FailoverLink>(std::move(lighthouses), std::move(make_link));
}

}  // namespace stayline::client
