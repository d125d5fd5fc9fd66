#include "tests/support/local_lighthouse.h"

#include <future>
#include <utility>

#include "base/random.h"
#include "manager/create.h"
#include "stayline/process_group_wrapper.h"
#include "tests/support/matchers.h"

namespace stayline::test {

class LocalLighthouse::Link final : public client::Link {
 public:
  explicit Link(LocalLighthouse& lighthouse) : lighthouse_(lighthouse) {}

  ~Link() override {
    lighthouse_.PostAndWait([this] {
      lighthouse_.observers_.erase(session_);
      lighthouse_.Apply(lighthouse_.rules_.OnDisconnect(session_, SteadyNow()));
    });
  }

  void Start(client::LinkObserver& observer) override {
    lighthouse_.Post([this, &observer] {
      session_ = lighthouse::SessionId(++lighthouse_.last_session_);
      lighthouse_.observers_[session_] = &observer;
      lighthouse_.rules_.OnConnect(session_, SteadyNow());
      observer.OnConnected();
    });
  }

  void Send(protocol::Upward message) override {
    lighthouse_.Post([&lighthouse = lighthouse_, session = session_, message = std::move(message)] {
      if (!std::holds_alternative<protocol::Heartbeat>(message)) ++lighthouse.messages_;
      lighthouse.Apply(lighthouse.rules_.OnMessage(session, message, SteadyNow()));
    });
  }

 private:
  LocalLighthouse& lighthouse_;
  lighthouse::SessionId session_;
};

LocalLighthouse::LocalLighthouse(int replicas, absl::Duration least_patience)
    : rules_({.join_timeout = absl::Hours(1),
              .heartbeat_timeout = absl::Hours(1),
              .least_patience = least_patience,
              .all_replicas = replicas},
             RandomNonce, SteadyNow()),
      thread_([this] { Serve(); }) {}

LocalLighthouse::~LocalLighthouse() {
  Post([this] { stopping_ = true; });
  thread_.join();
}

std::unique_ptr<Manager> LocalLighthouse::Join(const std::string& name, ManagerOptions options,
                                               std::shared_ptr<ProcessGroup> group) {
  options.lighthouse = "127.0.0.1:1";
  options.replica = name;
  options.timeout = std::min(options.timeout, kPatience);
  options.connect_timeout = kPatience;
  if (group == nullptr) group = Must(ProcessGroupWrapper::Create());
  return Must(CreateManager(std::move(group), options, [this](const client::Endpoint&) {
    return std::make_unique<Link>(*this);
  }));
}

std::string LocalLighthouse::StateOf(const std::string& name) {
  std::string state;
  PostAndWait([&] {
    for (const protocol::JobStatus& job : rules_.Status(SteadyNow())) {
      for (const protocol::ReplicaStatus& replica : job.replicas) {
        if (replica.name.text == name) state = replica.state;
      }
    }
  });
  return state;
}

void LocalLighthouse::AwaitWaiting(const std::string& name) {
  Eventually(name + " to ask for a quorum", [&] {
    const std::string state = StateOf(name);
    return state == "waiting" || state == "standby";
  });
}

int LocalLighthouse::messages() {
  int count = 0;
  PostAndWait([&] { count = messages_; });
  return count;
}

void LocalLighthouse::Post(std::function<void()> task) {
  const MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  posted_.NotifyAll();
}

void LocalLighthouse::PostAndWait(const std::function<void()>& task) {
  const auto packaged = std::make_shared<std::packaged_task<void()>>(task);
  std::future<void> done = packaged->get_future();
  Post([packaged] { (*packaged)(); });
  done.get();
}

void LocalLighthouse::Serve() {
  for (absl::Time tick_at = SteadyNow(); !stopping_;) {
    std::deque<std::function<void()>> tasks;
    {
      const MutexLock lock(mutex_);
      if (tasks_.empty()) posted_.Wait(mutex_, tick_at);
      tasks.swap(tasks_);
    }
    for (const auto& task : tasks) task();
    if (SteadyNow() < tick_at) continue;
    tick_at = SteadyNow() + lighthouse::Rules::kTick;
    for (const auto& [session, observer] : observers_) observer->OnHeartbeatDue();
    Apply(rules_.OnTick(SteadyNow()));
  }
}

void LocalLighthouse::Apply(const lighthouse::Effects& effects) {
  for (const auto& [to, message] : effects.deliveries) {
    if (observers_.contains(to)) observers_[to]->OnMessage(message);
  }
  for (const lighthouse::SessionId session : effects.closures) {
    if (const auto closed = observers_.extract(session)) {
      closed.mapped()->OnDisconnected(absl::UnavailableError("closed"));
    }
  }
}

}  // namespace stayline::test
