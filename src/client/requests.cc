#include "client/requests.h"

#include <algorithm>
#include <stop_token>
#include <thread>

#include "base/mutex.h"
#include "base/status.h"
#include "client/channel.h"
#include "codec/operator.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::client {
namespace {

template <typename Request, typename Reply>
absl::StatusOr<Reply> Ask(const Endpoint& lighthouse, absl::Duration timeout,
                          grpc::Status (wire::Lighthouse::Stub::*method)(grpc::ClientContext*,
                                                                         const Request&, Reply*),
                          const Request& request, const std::stop_token& stop = {},
                          const std::shared_ptr<grpc::Channel>& channel = nullptr) {
  grpc::ClientContext call;
  call.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  const std::stop_callback on_stop(stop, [&call] { call.TryCancel(); });
  Reply reply;
  const grpc::Status status =
      (*wire::Lighthouse::NewStub(channel != nullptr ? channel : Dial(lighthouse)).*method)(
          &call, request, &reply);
  if (status.ok()) return reply;
  return Translate(stop.stop_requested() ? grpc::Status(grpc::DEADLINE_EXCEEDED, "") : status,
                   lighthouse);
}

}  // namespace

std::vector<absl::StatusOr<wire::StatusReply>> FetchStatus(const std::vector<Endpoint>& lighthouses,
                                                           absl::Duration timeout) {
  std::vector<absl::StatusOr<wire::StatusReply>> replies(lighthouses.size());
  Mutex mutex;
  CondVar changed;
  size_t pending = lighthouses.size();
  absl::Time deadline = absl::InfiniteFuture();
  std::vector<std::jthread> calls;
  calls.reserve(lighthouses.size());
  for (size_t i = 0; i < lighthouses.size(); ++i) {
    calls.emplace_back([&, i](const std::stop_token& stop) {
      replies[i] = Ask(lighthouses[i], timeout, &wire::Lighthouse::Stub::GetStatus, {}, stop);
      const MutexLock lock(mutex);
      --pending;
      if (replies[i].ok()) deadline = std::min(deadline, SteadyNow() + timeout / 5);
      changed.NotifyAll();
    });
  }
  {
    const MutexLock lock(mutex);
    while (pending > 0 && changed.Wait(mutex, deadline)) {
    }
  }
  calls.clear();
  return replies;
}

absl::StatusOr<std::vector<ReplicaName>> Dismiss(const Endpoint& lighthouse,
                                                 const protocol::DismissRequest& request,
                                                 absl::Duration timeout) {
  ASSIGN_OR_RETURN(
      const wire::DismissReply reply,
      Ask(lighthouse, timeout, &wire::Lighthouse::Stub::Dismiss, codec::Encode(request)));
  return codec::Decode(reply);
}

absl::StatusOr<wire::ScaleReply> Scale(const Endpoint& lighthouse, const std::string& job,
                                       int replicas, absl::Duration timeout) {
  wire::ScaleRequest request;
  request.set_job(job);
  request.set_replicas(replicas);
  ASSIGN_OR_RETURN(const wire::ScaleReply reply,
                   Ask(lighthouse, timeout, &wire::Lighthouse::Stub::Scale, request));
  return codec::Decode(reply);
}

ReportCall ReportTo(const Endpoint& lighthouse) {
  return [lighthouse, channel = std::shared_ptr<grpc::Channel>()](
             const wire::LauncherReport& report, absl::Duration timeout,
             const std::stop_token& stop) mutable {
    if (channel == nullptr) channel = Dial(lighthouse);
    auto reply = Ask(lighthouse, timeout, &wire::Lighthouse::Stub::Report, report, stop, channel);
    // gRPC would wait longer and longer before it connects again.
    if (!reply.ok() && !stop.stop_requested()) channel.reset();
    return reply;
  };
}

}  // namespace stayline::client
