#include "lighthouse/torchft/adapter.h"

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "grpcpp/create_channel.h"

#include "base/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "lighthouse/server/service.h"
#include "lighthouse/torchft/participants.h"
#include "stayline/wire/torchft.grpc.pb.h"

namespace stayline::lighthouse::torchft {
namespace {

using ::torchft::Nothing;
using ::torchft::QuorumReply;
using AsyncService = ::torchft::LighthouseService::AsyncService;

// A replica that obeys dies before it answers, so the outcome says nothing.
class KillCall {
 public:
  KillCall(const net::HostPort& replica, Calls& calls)
      : on_done_([this, &calls](bool) { calls.Release(this); }) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    stub_ = ::torchft::ManagerService::NewStub(grpc::CreateCustomChannel(
        "dns:///" + replica.ToString(), grpc::InsecureChannelCredentials(), arguments));
    context_.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(5)));
    ::torchft::KillRequest request;
    request.set_reason("killed by an operator");
    reader_ = stub_->AsyncKill(&context_, request, calls.queue());
    reader_->Finish(&reply_, &status_, &on_done_);
  }

 private:
  std::unique_ptr<::torchft::ManagerService::Stub> stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncResponseReader<Nothing>> reader_;
  Nothing reply_;
  grpc::Status status_;
  Completion on_done_;
};

class Adapter final : public Service {
 public:
  // Ids that begin at the time are not those of an earlier lighthouse, whose keys a store still
  // has.
  explicit Adapter(const Settings& settings)
      : participants_(settings, absl::ToUnixMillis(absl::Now()), SteadyNow()) {}

  grpc::Service& service() override { return service_; }
  std::string service_name() const override {
    return ::torchft::LighthouseService::service_full_name();
  }

  void Open(Calls& calls) override {
    calls_ = &calls;
    calls.Serve(service_, &AsyncService::RequestQuorum, std::bind_front(&Adapter::OnQuorum, this));
    calls.Serve(service_, &AsyncService::RequestHeartbeat,
                std::bind_front(&Adapter::OnHeartbeat, this));
  }

  void OnTick(absl::Time now) override {
    const Participants::Outcome outcome = participants_.Advance(now);
    for (const std::string& line : outcome.log) LogInfo("job ", kJob, ": ", line);
    for (const std::string& id : outcome.dead) Answer(id, Error(kPeerLost, "it fell silent"));
    if (!outcome.quorum.has_value()) return;
    absl::StatusOr<QuorumReply> reply = QuorumReply();
    *reply->mutable_quorum() = *outcome.quorum;
    const timespec created = absl::ToTimespec(absl::Now());
    reply->mutable_quorum()->mutable_created()->set_seconds(created.tv_sec);
    reply->mutable_quorum()->mutable_created()->set_nanos(static_cast<int32_t>(created.tv_nsec));
    for (const ::torchft::Member& member : outcome.quorum->members()) {
      Answer(member.replica_id(), reply);
    }
  }

  void Close() override {
    closed_ = true;
    for (const auto& [id, respond] : std::exchange(held_, {})) respond(Stopping());
  }

  std::vector<protocol::JobStatus> Status(absl::Time now) const override {
    return {participants_.Status(now)};
  }

  const JobHistory* HistoryOf(const std::string& job) const override {
    return job == kJob ? &participants_.history() : nullptr;
  }

  absl::StatusOr<std::vector<ReplicaName>> Dismiss(
      const protocol::DismissRequest& request) override {
    if (!request.kill) return Error(kUnsupported, "torchft's replicas can be killed, not drained");
    std::vector<ReplicaName> names = request.replicas;
    if (request.replicas.empty()) {
      for (const protocol::ReplicaStatus& replica : participants_.Status(SteadyNow()).replicas) {
        if (replica.step.has_value()) names.push_back(replica.name);
      }
    }
    std::vector<net::HostPort> addresses;
    for (const ReplicaName& name : names) {
      const ::torchft::Member* member = participants_.Find(name.text);
      if (member == nullptr) {
        return Error(kBadArgument, "no replica '", name.text, "' of torchft's has asked to join");
      }
      ASSIGN_OR_RETURN(addresses.emplace_back(), net::HostPort::Parse(member->address()));
    }
    for (const net::HostPort& address : addresses) calls_->Start<KillCall>(address, *calls_);
    return names;
  }

 private:
  static absl::Status Stopping() { return Error(kPeerLost, "the lighthouse is stopping"); }

  void OnQuorum(const ::torchft::QuorumRequest& request, const Respond<QuorumReply>& respond) {
    const absl::Time now = SteadyNow();
    const absl::Status taken =
        closed_ ? Stopping() : participants_.OnCall(request.requester(), now);
    if (!taken.ok()) return respond(taken);
    const std::string& id = request.requester().replica_id();
    Answer(id, Error(kAborted, "the replica has asked again"));
    held_[id] = respond;
    // Advancing looks at all replicas, so in a large job only the last to call does not wait for a
    // tick.
    if (participants_.size() <= 64 || held_.size() == participants_.size()) OnTick(now);
  }

  void OnHeartbeat(const ::torchft::HeartbeatRequest& request, const Respond<Nothing>& respond) {
    const absl::Status taken = participants_.OnHeartbeat(request.replica_id(), SteadyNow());
    taken.ok() ? respond(Nothing()) : respond(taken);
  }

  void Answer(const std::string& id, const absl::StatusOr<QuorumReply>& reply) {
    if (const auto held = held_.extract(id)) held.mapped()(reply);
  }

  AsyncService service_;
  Participants participants_;
  Calls* calls_ = nullptr;
  bool closed_ = false;
  std::map<std::string, Respond<QuorumReply>> held_;
};

}  // namespace

std::shared_ptr<Service> MakeAdapter(const Settings& settings) {
  return std::make_shared<Adapter>(settings);
}

}  // namespace stayline::lighthouse::torchft
