// stayline-lighthouse: the daemon that forms quorums.

#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <iostream>

#include "CLI/CLI.hpp"
#include "absl/synchronization/mutex.h"

#include "base/log.h"
#include "base/status.h"
#include "lighthouse/flags.h"
#include "lighthouse/lighthouse.h"
#include "lighthouse/torchft/adapter.h"

namespace stayline::lighthouse {
namespace {

// Each session takes a descriptor, and the usual soft limit is 1,024.
void AllowAllDescriptors() {
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

absl::Status Serve(const Options& options) {
  AllowAllDescriptors();
  // Debian's Abseil checks the order of gRPC's locks, which takes much of the time for a message.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // A reader of the log may go away.

  ASSIGN_OR_RETURN(const Lighthouse lighthouse, Lighthouse::Start(options));
  LogInfo("listening on ", lighthouse.address().ToString());
  if (!lighthouse.url().empty()) LogInfo("the dashboard is at ", lighthouse.url());
  int received = 0;
  sigwait(&stop_signals, &received);
  LogInfo("stopping; running quorums train on");
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  Options options;
  CLI::App app("Forms quorums for Stayline jobs.", "stayline-lighthouse");
  app.footer("If STAYLINE_TOKEN is set, all callers must have the same.");
  app.set_version_flag("--version", STAYLINE_VERSION);
  app.add_option("--bind", options.bind, "The host:port to listen on; port 0 picks a free one")
      ->capture_default_str();
  AddHttpFlag(app, options.http_bind);
  AddSettingsFlags(app, options.settings);
  app.add_option("--all_replicas,--all-replicas", options.settings.all_replicas,
                 "Stop waiting for an earlier lighthouse's replicas once a job has this many")
      ->check(CLI::PositiveNumber);
  app.add_flag("--insecure", options.insecure,
               "Allow an address other than loopback, with no token");
  app.add_option("--tls_cert,--tls-cert", options.tls_cert, "Use TLS, with this PEM certificate");
  app.add_option("--tls_key,--tls-key", options.tls_key, "Its private key");
  app.add_option("--tls_client_ca,--tls-client-ca", options.tls_client_ca,
                 "Admit only gRPC callers with a certificate that this one has signed");
  bool serve_torchft = false;
  CLI::Option* torchft_flag =
      app.add_flag("--torchft", serve_torchft, "Serve torchft's replicas too");
  app.add_option("--quorum_tick_ms,--quorum-tick-ms",
                 "torchft's flag; it has no effect, as quorums form without waiting for a tick")
      ->check(CLI::PositiveNumber.description(""))
      ->needs(torchft_flag);
  CLI11_PARSE(app, argc, argv);
  if (serve_torchft) {
    options.torchft = app.count("--heartbeat_timeout_ms") > 0 ? options.settings.heartbeat_timeout
                                                              : torchft::kDefaultHeartbeatTimeout;
  }

  const absl::Status status = Serve(options);
  if (!status.ok()) std::cerr << "stayline-lighthouse: " << status.message() << "\n";
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace stayline::lighthouse

int main(int argc, char** argv) { return stayline::lighthouse::Main(argc, argv); }
