#ifndef STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
#define STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <thread>

#include "backends/host/courier.h"
#include "backends/host/mesh.h"
#include "base/mutex.h"
#include "group/backend.h"
#include "group/flight_recorder.h"
#include "group/promise.h"

namespace stayline::host {

// Runs collectives on a Mesh, one after another: on its own thread, or on the caller's if that is
// going to wait anyway and nothing is ahead of it. Sends and receives go to a Courier.
class HostCommunicator final : public Communicator {
 public:
  struct Messaging {
    Lane lane;
    Fd doorbell;
  };

  // Without `messaging`, sends and receives are kUnsupported.
  HostCommunicator(Roster roster, Lane collectives, std::optional<Messaging> messaging,
                   const ConfigureOptions& options);
  ~HostCommunicator() override;

  Work Submit(Operation operation) override;
  void Abort(const std::string& reason) override;
  absl::Status status() const override;
  std::string FlightRecord() const override { return recorder_.ToString(); }
  Rank rank() const override { return roster_.rank(); }
  int size() const override { return roster_.size(); }

 private:
  struct Queued {
    Operation operation;
    Promise promise;
  };

  // These take a valid operation.
  Work Start(Operation operation);
  Work StartBatch(Operation batch);
  Work StartTransfer(Operation operation);

  void RunQueue();
  // Waits for the next collective and takes the mesh for it. Empty when it is time to stop.
  std::optional<Queued> TakeNext();
  // Runs a collective and gives the mesh back, which the caller has taken.
  absl::Status RunAndYield(const Operation& operation);
  absl::Status Run(const Operation& operation, const Operands& operands);

  // Records how an operation ended, and returns what its Work is to say.
  absl::Status Conclude(const Descriptor& descriptor, uint64_t record, const absl::Status& result);
  // Keeps `error` and closes all channels, unless there was an error before.
  bool Fail(const absl::Status& error);

  const Roster roster_;
  const absl::Duration timeout_;
  const bool expect_losses_;
  FlightRecorder recorder_;

  // These two belong to the thread that set `busy_`.
  Mesh mesh_;
  int64_t sequence_ = 0;

  mutable Mutex mutex_;
  CondVar wake_;
  std::deque<Queued> queue_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);

  std::optional<Courier> courier_;
  std::thread thread_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_HOST_COMMUNICATOR_H_
