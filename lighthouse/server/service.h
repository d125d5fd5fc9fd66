// How the server takes in more than one kind of client: Stayline's replicas, and torchft's.

#ifndef STAYLINE_LIGHTHOUSE_SERVER_SERVICE_H_
#define STAYLINE_LIGHTHOUSE_SERVER_SERVICE_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "grpcpp/impl/service_type.h"

#include "lighthouse/quorum/job_history.h"
#include "lighthouse/server/calls.h"
#include "protocol/messages.h"

namespace stayline::lighthouse {

// One gRPC service of a server's, and the jobs that use it. It is called under the server's lock.
class Service {
 public:
  virtual ~Service() = default;

  virtual grpc::Service& service() = 0;
  virtual std::string service_name() const = 0;

  // Begins to take calls.
  virtual void Open(Calls& calls) = 0;
  virtual void OnTick(absl::Time now) = 0;
  // The server is about to cancel all calls, which are no deaths. No tick follows.
  virtual void Close() = 0;

  virtual std::vector<protocol::JobStatus> Status(absl::Time now) const = 0;
  // Null if the job is not one of this service's.
  virtual const JobHistory* HistoryOf(const std::string& job) const = 0;
  virtual absl::StatusOr<std::vector<ReplicaName>> Dismiss(
      const protocol::DismissRequest& request) = 0;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_SERVER_SERVICE_H_
