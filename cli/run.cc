#include "cli/run.h"

#include <optional>

#include "cli/status.h"
#include "cli/supervisor.h"

#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "lighthouse/lighthouse.h"
#include "net/interface.h"

namespace stayline::cli {
namespace {

// The flags that only set the defaults of the replicas' ManagerOptions.
absl::Status PassOn(const RunFlags& flags, std::map<std::string, std::string>& variables) {
  if (flags.max_replicas > 0 && flags.max_replicas < flags.settings.min_replicas) {
    return Error(kBadArgument, "--max_replicas is ", flags.max_replicas, ", but --min_replicas is ",
                 flags.settings.min_replicas);
  }
  for (const auto& [variable, number] :
       {std::pair<const char*, int64_t>(kMaxReplicasVariable, flags.max_replicas),
        {kCheckpointStepsVariable, flags.checkpoint_steps},
        {kAuditVariable, flags.audit_steps},
        {kResumeAnywayVariable, flags.resume_anyway},
        {kDrainVariable, flags.drain_on_sigterm}}) {
    if (number > 0) variables[variable] = absl::StrCat(number);
  }
  if (!flags.checkpoint_dir.empty()) variables[kCheckpointDirVariable] = flags.checkpoint_dir;
  if (!flags.checkpoint_every.empty()) {
    RETURN_IF_ERROR(ParseDuration("--checkpoint_every", flags.checkpoint_every).status());
    variables[kCheckpointEveryVariable] = flags.checkpoint_every;
  }
  // The launcher's own place in some larger world does not make its replicas shards of that.
  if (!flags.shards.has_value() && !Environment("WORLD_SIZE").empty()) {
    variables[kShardsVariable] = Setting("", kShardsVariable, "1");
  }
  return absl::OkStatus();
}

// On the usual port if that is free, so that `stayline status` needs no flag.
absl::StatusOr<lighthouse::Lighthouse> StartLighthouse(const RunFlags& flags) {
  lighthouse::Options options = {.http_bind = flags.http_bind, .settings = flags.settings};
  options.settings.all_replicas = flags.replicas;
  absl::StatusOr<lighthouse::Lighthouse> started = lighthouse::Lighthouse::Start(options);
  if (started.ok()) return started;
  options.bind = "127.0.0.1:0";
  return lighthouse::Lighthouse::Start(options);
}

// All that can be checked before anything is started.
absl::StatusOr<SupervisorOptions> Plan(const RunFlags& flags, bool own_lighthouse) {
  SupervisorOptions options = {.life = {.command = flags.command, .shards = flags.shards},
                               .max_kills = flags.max_kills};
  options.join_timeout = flags.settings.join_timeout;
  // A drain takes a step, and perhaps a checkpoint.
  options.grace_period = flags.drain_on_sigterm ? absl::Minutes(10) : absl::Seconds(5);
  if (!flags.grace_period.empty()) {
    ASSIGN_OR_RETURN(options.grace_period, ParseDuration("--grace_period", flags.grace_period));
  }
  if (own_lighthouse) {
    // Under a shared lighthouse, other machines may bring more replicas.
    options.min_replicas = flags.settings.min_replicas;
    if (options.min_replicas > flags.replicas) {
      return Error(kBadArgument, "--min_replicas is ", options.min_replicas,
                   ", but --replicas is only ", flags.replicas);
    }
  }
  if (!flags.kill_every.empty()) {
    ASSIGN_OR_RETURN(options.kill_every, ParseDuration("--kill_every", flags.kill_every));
    if (flags.replicas == 1) LogWarning("--kill_every will spare the only replica");
  }

  const std::string stem = own_lighthouse ? "replica" : net::HostName();
  for (int i = 0; i < flags.replicas; ++i) {
    options.replicas.push_back({absl::StrCat(flags.name.empty() ? stem : flags.name, "-", i)});
    RETURN_IF_ERROR(CheckName("replica's name", options.replicas.back().text));
  }
  const std::string job = Setting(flags.job, kJobVariable, "default");
  RETURN_IF_ERROR(CheckName("job's name", job));
  options.life.variables = {{kJobVariable, job},
                            {kRunIdVariable, Setting("", kRunIdVariable, RandomHex(8))},
                            {kMinReplicasVariable, absl::StrCat(flags.settings.min_replicas)},
                            {"PYTHONUNBUFFERED", "1"}};
  RETURN_IF_ERROR(PassOn(flags, options.life.variables));
  return options;
}

}  // namespace

absl::StatusOr<int> Run(const RunFlags& flags) {
  std::string address = Setting(flags.lighthouse, kLighthouseVariable);
  ASSIGN_OR_RETURN(SupervisorOptions options, Plan(flags, address.empty()));
  ReserveStopSignals();

  std::optional<lighthouse::Lighthouse> own;
  if (address.empty()) {
    ASSIGN_OR_RETURN(own, StartLighthouse(flags));
    address = own->address().ToString();
    // Those are for some other lighthouse: this one is on loopback, and has no certificate.
    for (const char* variable : {kTlsCaVariable, kTlsCertVariable, kTlsKeyVariable}) {
      options.life.variables[variable] = "";
    }
  } else {
    RETURN_IF_ERROR(AskLighthouse(address).status());
  }
  options.life.variables[kLighthouseVariable] = address;
  LogInfo("running job ", options.life.variables[kJobVariable],
          "; watch it with: stayline status --lighthouse ", address);
  if (own.has_value() && !own->url().empty()) LogInfo("the dashboard is at ", own->url());
  return Supervise(options);
}

}  // namespace stayline::cli
