#include "cli/run.h"

#include <memory>

#include "absl/strings/str_replace.h"
#include "cli/status.h"
#include "cli/supervisor.h"

#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "lighthouse/server/server.h"
#include "net/interface.h"

namespace stayline::cli {
namespace {

// "2s", "500 ms", "1m30s", or a plain number of seconds.
absl::StatusOr<absl::Duration> ParseInterval(const std::string& text) {
  const std::string compact = absl::StrReplaceAll(absl::AsciiStrToLower(text), {{" ", ""}});
  absl::Duration interval;
  if ((absl::ParseDuration(compact, &interval) || absl::ParseDuration(compact + "s", &interval)) &&
      interval > absl::ZeroDuration()) {
    return interval;
  }
  return Error(kBadArgument, "--kill_every is '", Printable(text, kMaxNameBytes),
               "'; expected a positive duration such as 2s, 500ms or 1m");
}

// On the usual port if that is free, so that `stayline status` needs no flag.
absl::StatusOr<std::unique_ptr<lighthouse::Server>> StartLighthouse(const RunFlags& flags) {
  lighthouse::Settings settings = flags.settings;
  settings.all_replicas = flags.replicas;
  ASSIGN_OR_RETURN(net::HostPort address, net::HostPort::Parse(net::kDefaultLighthouse));
  absl::StatusOr<std::unique_ptr<lighthouse::Server>> server =
      lighthouse::Server::Start(address, settings);
  if (server.ok()) return server;
  address.port = 0;
  return lighthouse::Server::Start(address, settings);
}

// All that can be checked before anything is started.
absl::StatusOr<SupervisorOptions> Plan(const RunFlags& flags, bool own_lighthouse) {
  SupervisorOptions options = {.command = flags.command, .max_kills = flags.max_kills};
  if (own_lighthouse) {
    // Under a shared lighthouse, other machines may bring more replicas.
    options.min_replicas = flags.settings.min_replicas;
    if (options.min_replicas > flags.replicas) {
      return Error(kBadArgument, "--min_replicas is ", options.min_replicas,
                   ", but --replicas is only ", flags.replicas);
    }
  }
  if (!flags.kill_every.empty()) {
    ASSIGN_OR_RETURN(options.kill_every, ParseInterval(flags.kill_every));
    if (flags.replicas == 1) LogWarning("--kill_every will spare the only replica");
  }

  const std::string stem = own_lighthouse ? "replica" : net::HostName();
  for (int i = 0; i < flags.replicas; ++i) {
    options.replicas.push_back({absl::StrCat(flags.name.empty() ? stem : flags.name, "-", i)});
    RETURN_IF_ERROR(CheckName("replica's name", options.replicas.back().text));
  }
  const std::string job = Setting(flags.job, kJobVariable, "default");
  RETURN_IF_ERROR(CheckName("job's name", job));
  options.variables = {{kJobVariable, job},
                       {kRunIdVariable, Setting("", kRunIdVariable, RandomHex(8))},
                       {kMinReplicasVariable, absl::StrCat(flags.settings.min_replicas)},
                       {"PYTHONUNBUFFERED", "1"}};
  return options;
}

}  // namespace

absl::StatusOr<int> Run(const RunFlags& flags) {
  std::string address = Setting(flags.lighthouse, kLighthouseVariable);
  ASSIGN_OR_RETURN(SupervisorOptions options, Plan(flags, address.empty()));
  ReserveStopSignals();

  std::unique_ptr<lighthouse::Server> server;
  if (address.empty()) {
    ASSIGN_OR_RETURN(server, StartLighthouse(flags));
    address = server->address().ToString();
  } else {
    RETURN_IF_ERROR(AskLighthouse(address).status());
  }
  options.variables[kLighthouseVariable] = address;
  LogInfo("running job ", options.variables[kJobVariable],
          "; watch it with: stayline status --lighthouse ", address);
  return Supervise(options);
}

}  // namespace stayline::cli
