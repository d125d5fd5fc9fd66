#include "python/bindings/torchft.h"

#include <google/protobuf/util/json_util.h>

#include <stop_token>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"

#include "base/environment.h"
#include "base/status.h"
#include "client/channel.h"
#include "client/endpoints.h"
#include "events/event_log.h"
#include "nanobind/stl/string.h"
#include "stayline/wire/torchft.grpc.pb.h"

namespace stayline::python {
namespace {

using Stub = ::torchft::LighthouseService::Stub;

constexpr absl::Duration kBetweenTries = absl::Milliseconds(100);

// A call to torchft's service. The request and the reply are in the JSON form of its messages. That
// service knows no standbys, so of a list the first that can be reached gets the call.
template <typename Request, typename Reply>
std::string Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Reply*),
                 const std::string& address, const std::string& json, absl::Duration timeout) {
  // That service is open to all and has no TLS, whoever serves it.
  std::vector<client::Endpoint> lighthouses = Check(client::ParseEndpoints(address));
  for (client::Endpoint& lighthouse : lighthouses) {
    if (std::exchange(lighthouse.known_by_token, false)) lighthouse.tls.reset();
  }
  Request request;
  if (const auto parsed = google::protobuf::util::JsonStringToMessage(json, &request);
      !parsed.ok()) {
    Check(Error(kBadArgument, parsed.ToString()));
  }
  const absl::Time deadline = absl::Now() + timeout;
  const std::stop_source cancel;
  Reply reply;
  size_t tried = 0;
  const auto call_in_turn = [&] {
    for (;; tried = (tried + 1) % lighthouses.size()) {
      grpc::ClientContext call;
      call.set_deadline(absl::ToChronoTime(deadline));
      call.set_wait_for_ready(lighthouses.size() == 1);
      const std::stop_callback on_cancel(cancel.get_token(), [&call] { call.TryCancel(); });
      grpc::Status status =
          (Stub(client::Dial(lighthouses[tried])).*method)(&call, request, &reply);
      if (lighthouses.size() == 1 || status.error_code() != grpc::UNAVAILABLE) return status;
      if (tried + 1 == lighthouses.size()) absl::SleepFor(kBetweenTries);
    }
  };
  const grpc::Status status =
      Blocking([cancel] { std::stop_source(cancel).request_stop(); }, call_in_turn);
  if (status.error_code() == grpc::DEADLINE_EXCEEDED) {
    Check(Error(kDeadline, "the lighthouse at ", address, " has not answered within ",
                absl::FormatDuration(timeout)));
  }
  if (!status.ok()) Check(client::Translate(status, lighthouses[tried]));
  std::string text;
  (void)google::protobuf::util::MessageToJsonString(reply, &text);
  return text;
}

void ReportUnused(const std::string& replica, int64_t step, const std::string& reason) {
  Check(EventLog::Open({replica}, Environment(kEventsVariable), Environment(kLauncherPipeVariable)))
      .Tell({.kind = Event::Kind::kUnused, .step = Step(step), .reason = reason});
}

}  // namespace

void BindTorchft(nb::module_& module) {
  module.def("torchft_quorum",
             [](const std::string& address, const std::string& json, absl::Duration timeout) {
               return Call(&Stub::Quorum, address, json, timeout);
             });
  module.def("torchft_heartbeat",
             [](const std::string& address, const std::string& json, absl::Duration timeout) {
               return Call(&Stub::Heartbeat, address, json, timeout);
             });
  module.def("report_unused", ReportUnused);
}

}  // namespace stayline::python
