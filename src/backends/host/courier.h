// Runs sends and receives. They have their own channels and their own thread, so that they and the
// collectives never hold each other up.

#ifndef STAYLINE_BACKENDS_HOST_COURIER_H_
#define STAYLINE_BACKENDS_HOST_COURIER_H_

#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "backends/host/connect.h"
#include "backends/host/postbox.h"
#include "base/fd.h"
#include "base/mutex.h"
#include "group/roster.h"

namespace stayline::host {

// Thread-safe.
class Courier {
 public:
  // Called on the courier's thread when a transfer has ended, well or badly.
  using Completion = std::function<void(Transfer& transfer, const absl::Status& result)>;

  // `roster` outlives the courier. `doorbell` is an eventfd.
  Courier(const Roster& roster, Channels channels, Fd doorbell, Completion complete);
  // Returns when all transfers have ended. Call Shutdown first.
  ~Courier();

  void Post(Transfer transfer);

  // Closes the channels, and makes all transfers fail.
  void Shutdown();

 private:
  void Serve();
  // Takes what has been posted. Returns false if it is time to stop.
  bool TakePosted();
  bool Advance();
  absl::Status Check(Rank peer, const Transfer& urgent) const;
  // Sleeps until something may move, or fails if some transfer never will.
  absl::Status Sleep();
  // Whether to take in messages that nobody has asked for, as the price of getting on.
  bool NeedsRoom(Rank peer) const;

  const Roster& roster_;
  const Channels channels_;
  const Fd doorbell_;
  const Completion complete_;

  // The serving thread's.
  std::vector<std::optional<Postbox>> boxes_;  // By rank.
  Transfers done_;
  absl::Status error_;
  bool sending_ = false;

  Mutex mutex_;
  Transfers posted_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;  // Started by the first Post, under the lock.
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_COURIER_H_
