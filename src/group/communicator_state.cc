#include "group/communicator_state.h"

#include <utility>

#include "absl/strings/str_split.h"

#include "base/log.h"
#include "base/status.h"

namespace stayline {

CommunicatorState::CommunicatorState(Roster roster, absl::Duration timeout, Logging logging)
    : roster_(std::move(roster)), timeout_(timeout), logging_(logging) {}

CommunicatorState::Entry CommunicatorState::Begin(const Descriptor& descriptor,
                                                  const Operation& operation) {
  const absl::Time now = SteadyNow();
  return {descriptor, now, operation.timeout.value_or(timeout_), recorder_.Begin(descriptor, now)};
}

absl::Status CommunicatorState::End(const Entry& entry, const absl::Status& result) {
  if (!result.ok()) Fail(result);
  // Whatever went wrong first is the cause of all that follows; except that a peer which has found
  // the same disagreement may have closed another channel a moment earlier.
  absl::Status cause = result.ok() || result.code() == kRanksDisagree ? result : status();
  recorder_.End(entry.number, cause);
  if (cause.ok()) return cause;
  LogOnce(cause);
  return Annotate(cause, entry.descriptor.ToString(), " in ", roster_.id());
}

void CommunicatorState::Fail(const absl::Status& error) {
  {
    const MutexLock lock(mutex_);
    // Those two codes promise a group that is unharmed.
    error_.Update(IsMisuse(error) ? Error(kGpuFailed, error.message()) : error);
  }
  fail_.request_stop();
}

void CommunicatorState::Abort(const std::string& reason) {
  Fail(Error(kAborted, "aborted: ", reason));
}

absl::Status CommunicatorState::status() const {
  const MutexLock lock(mutex_);
  return error_;
}

void CommunicatorState::LogNothing() {
  const MutexLock lock(mutex_);
  logging_ = Logging::kNone;
}

void CommunicatorState::LogOnce(const absl::Status& cause) {
  {
    const MutexLock lock(mutex_);
    const Logging logging = std::exchange(logging_, Logging::kNone);
    const bool expected = logging == Logging::kAllButLosses && cause.code() == kPeerLost;
    if (logging == Logging::kNone || expected || cause.code() == kAborted) return;
  }
  LogWarning("the last operations of ", roster_.Describe(roster_.rank()), " in ", roster_.id(),
             ":");
  for (const auto line : absl::StrSplit(FlightRecord(), '\n', absl::SkipEmpty())) {
    LogWarning("  ", line);
  }
}

}  // namespace stayline
