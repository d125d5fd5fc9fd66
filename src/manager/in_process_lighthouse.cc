#include "manager/in_process_lighthouse.h"

#include <future>
#include <utility>
#include <variant>

#include "base/random.h"

namespace stayline {

class InProcessLighthouse::Link final : public client::Link {
 public:
  explicit Link(std::shared_ptr<InProcessLighthouse> lighthouse)
      : server_(std::move(lighthouse)), session_(++server_->last_session_) {}

  ~Link() override {
    server_->PostAndWait([this] {
      server_->observers_.erase(session_);
      server_->Apply(server_->rules_.OnDisconnect(session_, SteadyNow()));
    });
  }

  void Start(client::LinkObserver& observer) override {
    server_->Post([this, &observer] {
      server_->observers_[session_] = &observer;
      server_->rules_.OnConnect(session_, SteadyNow());
      observer.OnConnected();
    });
  }

  void Send(protocol::Upward message) override {
    server_->Post([&server = *server_, session = session_, message = std::move(message)] {
      if (!std::holds_alternative<protocol::Heartbeat>(message)) ++server.requests_;
      server.Apply(server.rules_.OnMessage(session, message, SteadyNow()));
    });
  }

 private:
  const std::shared_ptr<InProcessLighthouse> server_;
  const lighthouse::SessionId session_;
};

InProcessLighthouse::InProcessLighthouse(const lighthouse::Settings& settings)
    : rules_(settings, RandomNonce, SteadyNow()), thread_([this] { Serve(); }) {}

InProcessLighthouse::~InProcessLighthouse() {
  Post([this] { stopping_ = true; });
  thread_.join();
}

std::unique_ptr<client::Link> InProcessLighthouse::Connect(
    std::shared_ptr<InProcessLighthouse> lighthouse) {
  return std::make_unique<Link>(std::move(lighthouse));
}

std::vector<protocol::JobStatus> InProcessLighthouse::Status() {
  std::vector<protocol::JobStatus> jobs;
  PostAndWait([&] { jobs = rules_.Status(SteadyNow()); });
  return jobs;
}

int64_t InProcessLighthouse::CountRequests() {
  int64_t count = 0;
  PostAndWait([&] { count = requests_; });
  return count;
}

void InProcessLighthouse::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.NotifyAll();
}

void InProcessLighthouse::PostAndWait(const std::function<void()>& task) {
  const auto packaged = std::make_shared<std::packaged_task<void()>>(task);
  std::future<void> done = packaged->get_future();
  Post([packaged] { (*packaged)(); });
  done.get();
}

void InProcessLighthouse::Serve() {
  for (absl::Time tick_at = SteadyNow(); !stopping_;) {
    std::deque<std::function<void()>> tasks;
    {
      const MutexLock lock(mutex_);
      if (tasks_.empty()) posted_.Wait(mutex_, tick_at);
      tasks.swap(tasks_);
    }
    for (const auto& task : tasks) task();
    // The rules judge a silence only once they have all that was sent, for no link reconnects.
    if (!tasks.empty() || SteadyNow() < tick_at) continue;
    tick_at = SteadyNow() + lighthouse::Rules::kTick;
    for (const auto& [session, observer] : observers_) observer->OnHeartbeatDue();
    Apply(rules_.OnTick(SteadyNow()));
  }
}

void InProcessLighthouse::Apply(const lighthouse::Effects& effects) {
  for (const auto& [to, message] : effects.deliveries) {
    if (observers_.contains(to)) observers_[to]->OnMessage(message);
  }
  for (const lighthouse::SessionId session : effects.closures) {
    if (const auto closed = observers_.extract(session)) {
      closed.mapped()->OnDisconnected(absl::UnavailableError("closed"));
    }
  }
}

}  // namespace stayline
