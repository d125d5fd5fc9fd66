// How the parts of a ReplicaMachine act and wait, though they have no thread. A procedure ends each
// of its functions by saying what is to happen and which function goes on from there:
//
//   sequence_.Run(action::Serve{}, [this](const result::Done& served) { ... });
//
// At most one such continuation is pending, and it is the machine's state between two events.

#ifndef STAYLINE_PROTOCOL_SEQUENCE_H_
#define STAYLINE_PROTOCOL_SEQUENCE_H_

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

#include "protocol/actions.h"
#include "stayline/logging.h"

namespace stayline::protocol {

struct Now {
  absl::Time steady;
  absl::Time wall;  // Only the rhythm of checkpoints follows this one.
};

// What is to be done at once, by whichever thread has brought the event.
struct Effects {
  struct Line {
    LogLevel level;
    std::string text;
  };
  struct Interruption {
    QuorumId quorum;
    absl::Status reason;
  };

  std::vector<Upward> messages;  // For the lighthouse, before those of any later event.
  std::vector<Line> log;
  std::optional<Interruption> interruption;  // Ends all that the shards wait for in the quorum.
};

// What a procedure calls when it is over, exactly once.
template <typename... Outcome>
using Then = std::function<void(const Outcome&...)>;

class Sequence {
 public:
  absl::Time now() const { return now_.steady; }
  absl::Time wall_clock() const { return now_.wall; }

  // For an action with no result.
  void Do(Action action) {
    actions_.reserve(4);  // As many as a step's calls give out at once.
    actions_.push_back(std::move(action));
  }

  // Calls `then` with the result of `action`, combined over the shards.
  template <HasResult Kind, typename Continuation>
  void Run(Kind action, Continuation then) {
    Do(std::move(action));
    on_result_ = [then = std::move(then)](const Report& report) {
      then(std::get<typename Kind::Result>(report));
    };
  }

  // Calls `then` at the next event, or at `until`. It has to look whether its wait is over.
  void Wait(absl::Time until, Then<> then) {
    wake_at_ = until;
    on_wake_ = std::move(then);
  }

  void SleepUntil(absl::Time until, const Then<>& then) {
    now() >= until ? then() : Wait(until, [this, until, then] { SleepUntil(until, then); });
  }

  Effects& effects() { return effects_; }
  template <typename... Pieces>
  void Log(LogLevel level, const Pieces&... pieces) {
    effects_.log.push_back({level, absl::StrCat(pieces...)});
  }

  // For the machine.

  void SetTime(const Now& now) { now_ = now; }
  void OnResult(const Report& report) { std::exchange(on_result_, nullptr)(report); }
  void OnEvent() { wake_at_ = absl::InfinitePast(); }
  absl::Time wake_at() const { return on_wake_ ? wake_at_ : absl::InfiniteFuture(); }
  void Wake() {
    if (on_wake_) std::exchange(on_wake_, nullptr)();
  }
  std::vector<Action> TakeActions() { return std::exchange(actions_, {}); }

 private:
  Now now_;
  Effects effects_;
  std::vector<Action> actions_;
  Then<Report> on_result_;
  Then<> on_wake_;
  absl::Time wake_at_;
};

}  // namespace stayline::protocol

#endif  // STAYLINE_PROTOCOL_SEQUENCE_H_
