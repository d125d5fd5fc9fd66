// The part of a Communicator that its threads and its backend's parts have in common.

#ifndef STAYLINE_GROUP_COMMUNICATOR_STATE_H_
#define STAYLINE_GROUP_COMMUNICATOR_STATE_H_

#include <cstdint>
#include <stop_token>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

#include "base/mutex.h"
#include "group/descriptor.h"
#include "group/flight_recorder.h"
#include "group/roster.h"

namespace stayline {

// What all parts of one communicator share: who is in it, how its operations went, and its first
// error. Thread-safe.
class CommunicatorState {
 public:
  // At which first errors the flight record is logged. Never at an abort.
  enum class Logging : uint8_t { kAll, kAllButLosses, kNone };

  struct Entry {
    Descriptor descriptor;
    absl::Time begun;
    absl::Duration timeout;
    uint64_t number = 0;

    absl::Time deadline() const { return begun + timeout; }
  };

  CommunicatorState(Roster roster, absl::Duration timeout, Logging logging);

  const Roster& roster() const { return roster_; }
  // For an operation that has none of its own.
  absl::Duration timeout() const { return timeout_; }

  Entry Begin(const Descriptor& descriptor, const Operation& operation);
  // Records how an operation ended, and returns what its Work is to say. An error is a Fail too.
  absl::Status End(const Entry& entry, const absl::Status& result);

  // Keeps `error` and stops failed(), unless there was an error before. Each part closes what it
  // has in a stop callback, so hold no part's lock.
  void Fail(const absl::Status& error);
  void Abort(const std::string& reason);

  absl::Status status() const;
  const std::stop_token& failed() const { return failed_; }
  void LogNothing();
  std::string FlightRecord() const { return recorder_.ToString(); }

 private:
  void LogOnce(const absl::Status& cause);

  const Roster roster_;
  const absl::Duration timeout_;
  FlightRecorder recorder_;
  std::stop_source fail_;
  const std::stop_token failed_ = fail_.get_token();

  mutable Mutex mutex_;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  Logging logging_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_COMMUNICATOR_STATE_H_
