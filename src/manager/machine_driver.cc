#include "manager/machine_driver.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

#include "base/log.h"
#include "base/random.h"

namespace stayline {
namespace {

protocol::Now Now() { return {SteadyNow(), absl::Now()}; }

bool IsReturn(const protocol::Action& action) {
  const auto* shared = std::get_if<protocol::SharedAction>(&action);
  return shared != nullptr && std::holds_alternative<protocol::action::Return>(*shared);
}

}  // namespace

MachineDriver::MachineDriver(const protocol::ReplicaMachine::Options& options,
                             std::unique_ptr<client::Link> link, Observer& observer)
    : identity_(options.identity),
      observer_(observer),
      machine_(options, RandomNonce),
      link_(std::move(link)) {}

void MachineDriver::Stop() {
  std::optional<protocol::Report> close = protocol::call::Close{};
  while (std::ranges::none_of(Advance(std::exchange(close, std::nullopt)), IsReturn)) {
  }
  link_.reset();
}

std::vector<protocol::Action> MachineDriver::Advance(std::optional<protocol::Report> report) {
  std::vector<protocol::Action> actions;
  while (actions.empty()) {
    protocol::Effects effects;
    {
      const MutexLock lock(mutex_);
      if (report.has_value()) {
        actions = machine_.OnReport(*std::exchange(report, std::nullopt), Now());
      } else {
        while (posted_.Wait(mutex_, machine_.wake_at())) {
        }
        actions = machine_.OnWake(Now());
      }
      effects = SendMessages();
    }
    Apply(effects);
  }
  return actions;
}

void MachineDriver::Post(absl::FunctionRef<void(protocol::ReplicaMachine&)> event) {
  protocol::Effects effects;
  {
    const MutexLock lock(mutex_);
    event(machine_);
    effects = SendMessages();
    posted_.NotifyAll();
  }
  Apply(effects);
}

void MachineDriver::OnConnected() {
  Post([](auto& machine) { machine.OnConnected(); });
}

void MachineDriver::OnMessage(const protocol::Downward& message) {
  if (std::holds_alternative<protocol::Kill>(message)) observer_.OnKill();
  if (const auto* overdue = std::get_if<protocol::Overdue>(&message))
    observer_.OnOverdue(overdue->reason);
  if (const auto* end = std::get_if<protocol::Finished>(&message); end != nullptr && end->late)
    observer_.OnLeftBehind();
  if (std::holds_alternative<protocol::Progress>(message)) observer_.OnProgressElsewhere();
  Post([&](auto& machine) { machine.OnMessage(message, SteadyNow()); });
}

void MachineDriver::OnHeartbeatDue() {
  const bool waits = observer_.ReplicaWaits();
  Post([waits](auto& machine) { machine.OnHeartbeatDue(waits, SteadyNow()); });
}

void MachineDriver::OnDisconnected(const absl::Status& reason) {
  Post([&](auto& machine) { machine.OnDisconnected(reason); });
}

protocol::Effects MachineDriver::SendMessages() {
  protocol::Effects effects = machine_.TakeEffects();
  for (protocol::Upward& message : effects.messages) link_->Send(std::move(message));
  return effects;
}

void MachineDriver::Apply(const protocol::Effects& effects) {
  for (const auto& [level, text] : effects.log) LogLine(level, text);
  if (const auto& interruption = effects.interruption) {
    observer_.OnRevoked(interruption->quorum, interruption->reason);
  }
}

}  // namespace stayline
