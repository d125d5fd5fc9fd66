// stayline-lighthouse: the daemon that forms quorums.

#include <csignal>
#include <cstdlib>
#include <iostream>
#include <string>

#include "CLI/CLI.hpp"

#include "base/log.h"
#include "base/status.h"
#include "lighthouse/flags.h"
#include "lighthouse/server/server.h"
#include "net/address.h"

namespace stayline::lighthouse {
namespace {

absl::Status Serve(const std::string& bind, bool insecure, const Settings& settings) {
  ASSIGN_OR_RETURN(const net::HostPort address, net::HostPort::Parse(bind));
  ASSIGN_OR_RETURN(const net::SocketAddress resolved, net::SocketAddress::Resolve(address));
  if (!resolved.is_loopback() && !insecure) {
    return Error(
        kBadArgument, "anyone who can reach ", address.ToString(),
        " could join a job and read its state; on a network that you trust, add --insecure");
  }

  // Blocked before any thread starts, so that only sigwait sees them.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);  // A reader of the log may go away.

  ASSIGN_OR_RETURN(const std::unique_ptr<Server> server, Server::Start(address, settings));
  LogInfo("listening on ", server->address().ToString());
  int received = 0;
  sigwait(&stop_signals, &received);
  LogInfo("stopping; running quorums train on");
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  std::string bind = net::kDefaultLighthouse;
  bool insecure = false;
  Settings settings;

  CLI::App app("Forms quorums for Stayline jobs.", "stayline-lighthouse");
  app.set_version_flag("--version", STAYLINE_VERSION);
  app.add_option("--bind", bind, "The host:port to listen on; port 0 picks a free one")
      ->capture_default_str();
  app.add_flag("--insecure", insecure, "Allow an address other than loopback");
  AddSettingsFlags(app, settings);
  CLI11_PARSE(app, argc, argv);

  const absl::Status status = Serve(bind, insecure, settings);
  if (!status.ok()) std::cerr << "stayline-lighthouse: " << status.message() << "\n";
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace stayline::lighthouse

int main(int argc, char** argv) { return stayline::lighthouse::Main(argc, argv); }
