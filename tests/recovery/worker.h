// The signals that recovery_worker obeys.

#ifndef STAYLINE_TESTS_RECOVERY_WORKER_H_
#define STAYLINE_TESTS_RECOVERY_WORKER_H_

#include <csignal>

namespace stayline::test {

inline constexpr int kStopSignal = SIGUSR1;   // Bring the whole job to its end. Not with shards.
inline constexpr int kLeaveSignal = SIGUSR2;  // Leave it.
inline constexpr int kVetoSignal = SIGURG;    // Veto one step.
inline constexpr int kResetSignal = SIGIO;    // Break the data connections, and live on.
// Print "trap set". Then, halfway through serving a joiner, print "stalled" and await release.
inline constexpr int kTrapSignal = SIGWINCH;
inline constexpr int kReleaseSignal = SIGPWR;
// Print "trap set". Then serve the next joiner slowly.
inline constexpr int kSlowSignal = SIGVTALRM;
// Print "hanging" in the next step, and await release.
inline constexpr int kHangSignal = SIGPROF;
inline constexpr int kStraggleSignal = SIGSTKFLT;  // Become slow at computing, or quick again.
// Its GPU hangs ahead of the next step's contributions, and it then waits for the GPU: after them,
// or with WORKER_WAITS_EARLY before.
inline constexpr int kGpuHangSignal = SIGXFSZ;
inline constexpr int kCorruptSignal = SIGXCPU;  // Flip a bit of the model.
inline constexpr int kNanSignal = SIGALRM;      // Put a NaN into one gradient.

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_RECOVERY_WORKER_H_
