#include "shards/rendezvous.h"

#include <algorithm>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "base/hash.h"
#include "base/log.h"
#include "base/mutex.h"
#include "base/status.h"
#include "net/call.h"
#include "net/listener.h"

namespace stayline::shards {
namespace {

// Once all have been told where shard 0 is, only one that has just died takes longer than this.
constexpr absl::Duration kCallTime = absl::Seconds(10);
constexpr absl::Duration kExplainEvery = absl::Seconds(5);

// A stream to each lighthouse, which lasts until all shards have one to the same.
class LighthouseCall {
 public:
  struct Result {
    std::string handle;
    absl::Duration heartbeat_interval;
  };

  LighthouseCall(protocol::Hello hello, const std::vector<client::Endpoint>& lighthouses,
                 const client::LinkFactory& make_link)
      : hello_(std::move(hello)), not_refusing_(lighthouses.size()) {
    for (const client::Endpoint& lighthouse : lighthouses) {
      streams_.emplace_back(*this, make_link(lighthouse));
    }
  }

  absl::StatusOr<Result> Await(const RendezvousOptions& options) {
    const absl::Time begun = SteadyNow();
    const std::stop_callback on_cancel(options.cancel, [this] {
      const MutexLock lock(mutex_);
      result_ = Error(kAborted, "cancelled while waiting for the other shards");
      changed_.NotifyAll();
    });
    const MutexLock lock(mutex_);
    for (absl::Time explain_at = begun + kExplainEvery; !result_.has_value();) {
      const absl::Duration limit = welcomed_ ? options.timeout : options.connect_timeout;
      if (changed_.Wait(mutex_, std::min(begun + limit, explain_at))) continue;
      if (SteadyNow() >= begun + limit) {
        return Error(welcomed_ ? kDeadline : kPeerLost, reason_, " (tried for ",
                     absl::FormatDuration(limit), ")");
      }
      LogInfo("shard ", hello_.shard, " cannot start yet: ", reason_);
      explain_at += explain_at - begun;
    }
    return *result_;
  }

 private:
  class Stream final : client::LinkObserver {
   public:
    Stream(LighthouseCall& call, std::unique_ptr<client::Link> link)
        : call_(call), link_(std::move(link)) {
      link_->Start(*this);
    }

   private:
    const protocol::Hello& identity() const override { return call_.hello_; }
    void OnConnected() override { link_->Send(identity()); }
    void OnHeartbeatDue() override {}

    void OnMessage(const protocol::Downward& message) override {
      const MutexLock lock(call_.mutex_);
      call_.changed_.NotifyAll();
      if (call_.result_.has_value()) return;
      if (const auto* welcome = std::get_if<protocol::Welcome>(&message)) {
        if (!heartbeat_interval_.has_value()) ++call_.answering_;
        heartbeat_interval_ = std::max(welcome->heartbeat_interval, absl::Milliseconds(1));
        call_.welcomed_ = true;
      } else if (const auto* waiting = std::get_if<protocol::Waiting>(&message)) {
        call_.reason_ = waiting->reason;
      } else if (const auto* refused = std::get_if<protocol::Refused>(&message)) {
        // Before a welcome it is about that lighthouse, which may be of another release.
        const absl::Status refusal = Annotate(refused->reason, "refused by the lighthouse");
        call_.reason_ = std::string(refusal.message());
        if (heartbeat_interval_.has_value() || --call_.not_refusing_ == 0) call_.result_ = refusal;
      } else if (const auto* shards_met = std::get_if<protocol::ShardsMet>(&message)) {
        if (heartbeat_interval_) call_.result_ = Result{shards_met->handle, *heartbeat_interval_};
      }
    }

    void OnDisconnected(const absl::Status& reason) override {
      const MutexLock lock(call_.mutex_);
      if (std::exchange(heartbeat_interval_, std::nullopt).has_value()) --call_.answering_;
      if (call_.answering_ == 0) call_.reason_ = std::string(reason.message());
    }

    LighthouseCall& call_;
    std::optional<absl::Duration> heartbeat_interval_;  // From the welcome to the stream's end.
    const std::unique_ptr<client::Link> link_;          // Last, so that its threads end first.
  };

  const protocol::Hello hello_;

  Mutex mutex_;
  CondVar changed_;
  bool welcomed_ ABSL_GUARDED_BY(mutex_) = false;
  // Numbers of lighthouses.
  int answering_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t not_refusing_ ABSL_GUARDED_BY(mutex_);
  std::string reason_ ABSL_GUARDED_BY(mutex_) = "the lighthouse does not answer";
  std::optional<absl::StatusOr<Result>> result_ ABSL_GUARDED_BY(mutex_);

  std::list<Stream> streams_;  // Last, likewise.
};

absl::StatusOr<std::vector<net::Socket>> AcceptSiblings(net::Listener& listener, int shard_count,
                                                        const net::Waiter& waiter) {
  std::vector<net::Socket> sockets(shard_count - 1);
  for (int left = shard_count - 1; left > 0; --left) {
    ASSIGN_OR_RETURN(net::Listener::Accepted call, listener.Accept(0, waiter));
    const int64_t shard = call.purpose.caller;
    if (shard < 1 || shard >= shard_count || sockets[shard - 1].valid()) {
      return Error(kRanksDisagree, "shard ", shard, " called twice");
    }
    sockets[shard - 1] = std::move(call.socket);
  }
  return sockets;
}

absl::StatusOr<std::vector<net::Socket>> CallShardZero(const std::string& handle, int shard,
                                                       const net::CallOptions& options,
                                                       const net::Waiter& waiter) {
  std::vector<net::Socket> sockets(1);
  ASSIGN_OR_RETURN(sockets[0], net::Call::Make(handle, {.caller = shard}, options, waiter));
  sockets[0].SetLinkTimeout(absl::InfiniteDuration());  // Heartbeats take over.
  // Shard 0 sends none until all have called.
  if (!sockets[0].has_buffered_input()) RETURN_IF_ERROR(waiter.Wait(sockets[0].fd(), POLLIN));
  return sockets;
}

}  // namespace

absl::StatusOr<Connections> Rendezvous(const RendezvousOptions& options,
                                       const std::vector<client::Endpoint>& lighthouses,
                                       const client::LinkFactory& make_link) {
  protocol::Hello hello = options.identity;
  ASSIGN_OR_RETURN(net::Listener listener, net::Listener::Open(options.network));
  hello.rendezvous = hello.shard == 0 ? listener.handle() : "";
  ASSIGN_OR_RETURN(const LighthouseCall::Result met,
                   LighthouseCall(hello, lighthouses, make_link).Await(options));

  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(kCallTime, options.cancel));
  absl::StatusOr<std::vector<net::Socket>> sockets =
      hello.shard == 0 ? AcceptSiblings(listener, hello.shard_count, waiter)
                       : CallShardZero(met.handle, hello.shard, listener.options(), waiter);
  RETURN_IF_ERROR(Annotate(sockets.status(), "connecting the shards of ", hello.replica.text));
  ASSIGN_OR_RETURN(Fd wake, net::OpenEvent());
  return Connections{*std::move(sockets), met.heartbeat_interval, std::move(wake),
                     Hash(BytesOf(met.handle))};
}

}  // namespace stayline::shards
