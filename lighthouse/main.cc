// stayline-lighthouse: the daemon that forms quorums.

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "CLI/CLI.hpp"
#include "absl/synchronization/mutex.h"

#include "base/environment.h"
#include "base/fd.h"
#include "base/log.h"
#include "base/status.h"
#include "lighthouse/flags.h"
#include "lighthouse/lighthouse.h"
#include "lighthouse/torchft/adapter.h"
#include "net/credentials.h"

namespace stayline::lighthouse {
namespace {

// Returns once one of `signals`, which are blocked, has come, or `pipe` (-1 for none) has closed.
void WaitForStop(const sigset_t& signals, int pipe) {
  const Fd signalled(signalfd(-1, &signals, SFD_CLOEXEC));
  std::array<pollfd, 2> watched = {{{.fd = signalled.get(), .events = POLLIN, .revents = 0},
                                    {.fd = pipe, .events = 0, .revents = 0}}};
  while (poll(watched.data(), watched.size(), -1) < 0 && errno == EINTR) {
  }
}

absl::Status Serve(const Options& options, bool until_stdin_closes) {
  RaiseDescriptorLimit();  // Each session takes one, or three with TLS.
  // Debian's Abseil checks the order of gRPC's locks, which takes much of the time for a message.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // Blocked before any thread starts, so that only WaitForStop sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  // A batch script ignores it, so that its lighthouse outlasts the replicas' drain.
  struct sigaction on_sigterm = {};
  sigaction(SIGTERM, nullptr, &on_sigterm);
  if (on_sigterm.sa_handler != SIG_IGN) sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // A reader of the log may go away.

  ASSIGN_OR_RETURN(const Lighthouse lighthouse, Lighthouse::Start(options));
  LogInfo("listening on ", lighthouse.address().ToString());
  if (!lighthouse.url().empty()) LogInfo("the dashboard is at ", lighthouse.url());
  if (net::Token::FromEnvironment().value_or(net::Token()).is_short()) {
    LogWarning(kTokenVariable, " is short, and whoever can reach this lighthouse can test guesses ",
               "at it offline; make one with `openssl rand -hex 32`");
  }
  WaitForStop(stop_signals, until_stdin_closes ? STDIN_FILENO : -1);
  LogInfo("stopping; replicas that are training go on");
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  Options options;
  CLI::App app("Keeps track of which replicas of each Stayline job are alive.",
               "stayline-lighthouse");
  app.footer("If STAYLINE_TOKEN is set, all callers must have the same, and gRPC is encrypted.");
  app.set_version_flag("--version", "stayline-lighthouse " STAYLINE_VERSION);
  app.add_option("--bind", options.bind, "The host:port to listen on; port 0 picks a free one")
      ->capture_default_str();
  AddHttpFlags(app, options.http_bind, options.http_hosts);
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
  bool until_stdin_closes = false;
  app.add_flag("--until_stdin_closes,--until-stdin-closes", until_stdin_closes,
               "Stop when the pipe on standard input closes, as it does when its owner ends");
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

  const absl::Status status = Serve(options, until_stdin_closes);
  if (!status.ok()) std::cerr << "stayline-lighthouse: " << status.message() << "\n";
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace stayline::lighthouse

int main(int argc, char** argv) { return stayline::lighthouse::Main(argc, argv); }
