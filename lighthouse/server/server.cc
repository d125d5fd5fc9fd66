#include "lighthouse/server/server.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <iterator>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/server_builder.h"

#include "base/clock.h"
#include "base/mutex.h"
#include "base/status.h"
#include "codec/grpc_log.h"
#include "codec/operator.h"
#include "lighthouse/server/gate.h"
#include "lighthouse/server/refusal_service.h"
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

// A small request must not grow in memory. Unless it has further services, the public server also
// asks callers to hang up before the Gate does.
void TuneForStrangers(grpc::ServerBuilder& builder, bool has_services) {
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  if (!has_services) builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_AGE_MS, 1000);
}

// One gRPC server, and the thread that runs the calls of its services, if it has any.
struct Frontend {
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::optional<Calls> calls;
  std::thread thread;

  void Stop() {
    if (server != nullptr) server->Shutdown(std::chrono::system_clock::now());
    if (thread.joinable()) thread.join();
    if (queue == nullptr) return;
    queue->Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue->Next(&tag, &ok);) {
    }
  }
};

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(const Options& options)
      : address_(options.bind), sessions_(options.settings), adapter_(options.adapter) {
    if (adapter_ != nullptr) services_.push_back(adapter_.get());
  }

  ~GrpcServer() override {
    {
      const MutexLock lock(mutex_);
      stopping_ = true;
      for (Service* service : services_) service->Close();
    }
    if (gate_ != nullptr) gate_->StopAccepting();
    main_.Stop();
    public_.Stop();
  }

  absl::Status Listen(const Options& options) {
    RETURN_IF_ERROR(CheckCanListen(address_));
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::health::v1::HealthCheckRequest::descriptor();  // Links what reflection is to find.
    const MutexLock lock(mutex_);
    const bool is_open = options.token.empty() && options.tls.cert.empty();
    return is_open ? ListenDirectly() : ListenBehindGate(options);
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

  wire::LauncherReply Report(const wire::LauncherReport& report) override {
    const MutexLock lock(mutex_);
    return sessions_.Report(report);
  }

  absl::Duration lag() const override {
    return absl::Microseconds(absl::ToUnixMicros(SteadyNow()) - ticked_at_micros_);
  }

 private:
  absl::Status ListenDirectly() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    grpc::ServerBuilder builder;
    int port = 0;
    builder.AddListeningPort(address_.ToString(), grpc::InsecureServerCredentials(), &port);
    RETURN_IF_ERROR(Build(main_, builder, services_));
    address_.port = static_cast<uint16_t>(port);
    ServeOperators(*main_.calls);
    return absl::OkStatus();
  }

  absl::Status ListenBehindGate(const Options& options) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    codec::LimitGrpcLog();
    ASSIGN_OR_RETURN(ServerTls tls, ServerTls::Create(options.token, options.tls));
    grpc::ServerBuilder for_admitted;
    RETURN_IF_ERROR(Build(main_, for_admitted, {&sessions_}));
    ServeOperators(*main_.calls);

    const std::vector<Service*> open_to_all(services_.begin() + 1, services_.end());
    grpc::ServerBuilder for_strangers;
    TuneForStrangers(for_strangers, !open_to_all.empty());
    for_strangers.RegisterCallbackGenericService(&refusals_);
    RETURN_IF_ERROR(Build(public_, for_strangers, open_to_all));

    ASSIGN_OR_RETURN(gate_, Gate::Open(address_, std::move(tls),
                                       {.for_admitted = *main_.server,
                                        .for_strangers = *public_.server,
                                        .peers = peers_,
                                        .serves_plaintext = !open_to_all.empty()}));
    address_.port = gate_->port();
    return absl::OkStatus();
  }

  absl::Status Build(Frontend& frontend, grpc::ServerBuilder& builder,
                     const std::vector<Service*>& services) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    Tune(builder);
    for (Service* service : services) builder.RegisterService(&service->service());
    if (!services.empty()) frontend.queue = builder.AddCompletionQueue();
    frontend.server = builder.BuildAndStart();
    if (frontend.server == nullptr) return Error(kExhausted, "cannot listen");
    for (const Service* service : services_) {
      frontend.server->GetHealthCheckService()->SetServingStatus(service->service_name(), true);
    }
    if (services.empty()) return absl::OkStatus();
    frontend.calls.emplace(*frontend.queue, peers_);
    for (Service* service : services) service->Open(*frontend.calls);
    frontend.thread = std::thread([this, &frontend, services] { Serve(frontend, services); });
    return absl::OkStatus();
  }

  // Runs until the shutdown has ended the last call.
  void Serve(Frontend& frontend, const std::vector<Service*>& services) {
    for (absl::Time tick_at = SteadyNow();;) {
      void* tag = nullptr;
      bool ok = false;
      const gpr_timespec wait =
          gpr_time_from_micros(absl::ToInt64Microseconds(tick_at - SteadyNow()), GPR_TIMESPAN);
      const bool event =
          frontend.queue->AsyncNext(&tag, &ok, wait) == grpc::CompletionQueue::GOT_EVENT;
      const MutexLock lock(mutex_);
      if (event) (*static_cast<Completion*>(tag))(ok);
      if (const absl::Time now = SteadyNow(); now >= tick_at) {
        for (Service* service : services) {
          if (!stopping_) service->OnTick(now);
        }
        if (&frontend == &main_) ticked_at_micros_ = absl::ToUnixMicros(now);
        tick_at = SteadyNow() + Rules::kTick;
      }
      if (!frontend.calls->Sweep()) return;
    }
  }

  // The analysis cannot see that Serve holds the lock when it runs the answers.
  void ServeOperators(Calls& calls) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    calls.Serve(sessions_.service(), &LighthouseService::RequestGetStatus,
                [this](const auto& /*request*/, const auto& respond)
                    ABSL_NO_THREAD_SAFETY_ANALYSIS { respond(codec::Encode(StatusLocked())); });
    calls.Serve(sessions_.service(), &LighthouseService::RequestDismiss,
                [this](const auto& request, const auto& respond) ABSL_NO_THREAD_SAFETY_ANALYSIS {
                  respond(codec::Encode(DismissLocked(codec::Decode(request))));
                });
    calls.Serve(sessions_.service(), &LighthouseService::RequestScale,
                [this](const auto& request, const auto& respond) ABSL_NO_THREAD_SAFETY_ANALYSIS {
                  respond(codec::Encode(sessions_.Scale(request)));
                });
    calls.Serve(sessions_.service(), &LighthouseService::RequestReport,
                [this](const auto& report, const auto& respond)
                    ABSL_NO_THREAD_SAFETY_ANALYSIS { respond(sessions_.Report(report)); });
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

  // A serving thread holds it except while it waits, and the Monitor's callers borrow it. It also
  // guards each Frontend's calls.
  Mutex mutex_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  Sessions sessions_ ABSL_GUARDED_BY(mutex_);
  const std::shared_ptr<Service> adapter_ ABSL_GUARDED_BY(mutex_);
  std::vector<Service*> services_ ABSL_GUARDED_BY(mutex_) = {&sessions_};

  Peers peers_;
  RefusalService refusals_{peers_};
  Frontend main_;
  Frontend public_;  // Only with a Gate, which sends it those that it does not admit.
  std::unique_ptr<Gate> gate_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options) {
  auto server = std::make_unique<GrpcServer>(options);
  RETURN_IF_ERROR(Annotate(server->Listen(options), options.bind.ToString()));
  return server;
}

}  // namespace stayline::lighthouse
