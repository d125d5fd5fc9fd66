#include "lighthouse/server/server.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iterator>
#include <optional>
#include <thread>
#include <vector>

#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/server_builder.h"

#include "base/clock.h"
#include "base/mutex.h"
#include "base/status.h"
#include "codec/operator.h"
#include "lighthouse/server/sessions.h"
#include "net/socket.h"
#include "stayline/wire/health.pb.h"

namespace stayline::lighthouse {
namespace {

// gRPC does not say why it cannot listen, so ask the kernel first.
absl::Status CheckCanListen(const net::HostPort& bind) {
  ASSIGN_OR_RETURN(const net::SocketAddress address, net::SocketAddress::Resolve(bind));
  return net::Socket::Listen(address).status();
}

std::shared_ptr<grpc::ServerCredentials> CredentialsOf(const net::Tls& tls) {
  if (tls.cert.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options(
      tls.ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                     : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  options.pem_root_certs = tls.ca;
  options.pem_key_cert_pairs.push_back({tls.key, tls.cert});
  return grpc::SslServerCredentials(options);
}

void Tune(grpc::ServerBuilder& builder) {
  // With SO_REUSEPORT a second lighthouse would silently take half of the replicas.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
  // Each stream of the reflection service holds a thread.
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(32));
  builder.SetMaxReceiveMessageSize(protocol::kMaxMessageBytes);
}

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(const Options& options)
      : address_(options.bind), sessions_(options.settings), adapter_(options.adapter) {
    if (adapter_ != nullptr) services_.push_back(adapter_.get());
  }

  ~GrpcServer() override {
    if (server_ == nullptr) return;
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
      for (Service* service : services_) service->Close();
    }
    server_->Shutdown(std::chrono::system_clock::now());
    thread_.join();
    queue_->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_->Next(&tag, &ok);) {
    }
  }

  absl::Status Listen(const Options& options) {
    RETURN_IF_ERROR(CheckCanListen(address_));
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::health::v1::HealthCheckRequest::descriptor();  // Links what reflection is to find.
    grpc::ServerBuilder builder;
    Tune(builder);
    int port = 0;
    builder.AddListeningPort(address_.ToString(), CredentialsOf(options.tls), &port);
    const MutexLock lock(mutex_);
    for (Service* service : services_) builder.RegisterService(&service->service());
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (server_ == nullptr && !options.tls.cert.empty()) {
      return Error(kBadArgument,
                   "the key is not the certificate's, or one of the files is damaged");
    }
    if (server_ == nullptr) return Error(kExhausted, "cannot listen");
    address_.port = static_cast<uint16_t>(port);

    calls_.emplace(*queue_, options.token);
    for (Service* service : services_) {
      service->Open(*calls_);
      server_->GetHealthCheckService()->SetServingStatus(service->service_name(), true);
    }
    ServeOperators(*calls_);
    thread_ = std::thread([this] { Serve(); });
    return absl::OkStatus();
  }

  const net::HostPort& address() const override { return address_; }

  std::vector<protocol::JobStatus> Status() override {
    const MutexLock lock(mutex_);
    return StatusLocked();
  }

  std::optional<Timeline> TimelineOf(const std::string& job, absl::Time since) override {
    const MutexLock lock(mutex_);
    const JobHistory* history = ServiceOf(job).HistoryOf(job);
    return history == nullptr ? std::nullopt : std::optional(history->Since(since));
  }

  absl::StatusOr<std::vector<ReplicaName>> Dismiss(
      const protocol::DismissRequest& request) override {
    const MutexLock lock(mutex_);
    return DismissLocked(request);
  }

  absl::Duration lag() const override {
    return absl::Microseconds(absl::ToUnixMicros(SteadyNow()) - ticked_at_micros_);
  }

 private:
  // Runs until the shutdown has ended the last call.
  void Serve() {
    for (absl::Time tick_at = SteadyNow();;) {
      void* tag = nullptr;
      bool ok = false;
      const gpr_timespec wait =
          gpr_time_from_micros(absl::ToInt64Microseconds(tick_at - SteadyNow()), GPR_TIMESPAN);
      const bool event = queue_->AsyncNext(&tag, &ok, wait) == grpc::CompletionQueue::GOT_EVENT;
      const MutexLock lock(mutex_);
      if (event) (*static_cast<Completion*>(tag))(ok);
      if (const absl::Time now = SteadyNow(); now >= tick_at) {
        for (Service* service : services_) {
          if (!stopping_) service->OnTick(now);
        }
        ticked_at_micros_ = absl::ToUnixMicros(now);
        tick_at = SteadyNow() + Rules::kTick;
      }
      if (!calls_->Sweep()) return;
    }
  }

  // The analysis cannot see that Serve holds the lock when it runs the answers.
  void ServeOperators(Calls& calls) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    using enum Calls::Access;
    calls.Serve(sessions_.service(), &LighthouseService::RequestGetStatus, kByToken,
                [this](const auto& /*request*/, const auto& respond)
                    ABSL_NO_THREAD_SAFETY_ANALYSIS { respond(codec::Encode(StatusLocked())); });
    calls.Serve(sessions_.service(), &LighthouseService::RequestDismiss, kByToken,
                [this](const auto& request, const auto& respond) ABSL_NO_THREAD_SAFETY_ANALYSIS {
                  respond(codec::Encode(DismissLocked(codec::Decode(request))));
                });
  }

  std::vector<protocol::JobStatus> StatusLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<protocol::JobStatus> jobs;
    for (const Service* service : services_) {
      std::ranges::move(service->Status(SteadyNow()), std::back_inserter(jobs));
    }
    std::ranges::sort(jobs, {}, &protocol::JobStatus::name);
    return jobs;
  }

  absl::StatusOr<std::vector<ReplicaName>> DismissLocked(const protocol::DismissRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (stopping_) return Error(kPeerLost, "the lighthouse is stopping");
    return ServiceOf(request.job).Dismiss(request);
  }

  Service& ServiceOf(const std::string& job) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (adapter_ != nullptr && adapter_->HistoryOf(job) != nullptr) return *adapter_;
    return sessions_;
  }

  net::HostPort address_;
  std::atomic<int64_t> ticked_at_micros_ = absl::ToUnixMicros(SteadyNow());

  // The serving thread holds it except while it waits, and the Monitor's callers borrow it.
  Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Sessions sessions_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<Service> adapter_ ABSL_GUARDED_BY(mutex_);
  std::vector<Service*> services_ ABSL_GUARDED_BY(mutex_) = {&sessions_};
  std::optional<Calls> calls_ ABSL_GUARDED_BY(mutex_);

  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options) {
  auto server = std::make_unique<GrpcServer>(options);
  RETURN_IF_ERROR(Annotate(server->Listen(options), options.bind.ToString()));
  return server;
}

}  // namespace stayline::lighthouse
