#include "cli/run.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "cli/detach.h"
#include "cli/gpus.h"
#include "cli/memory_tier.h"
#include "cli/run_files.h"
#include "cli/status.h"
#include "cli/summary.h"
#include "cli/supervisor.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/run_folder.h"
#include "lighthouse/lighthouse.h"
#include "net/interface.h"

namespace stayline::cli {
namespace {

// A drain takes a step, perhaps a validation, and a checkpoint.
constexpr absl::Duration kGracePeriod = absl::Minutes(10);
constexpr absl::Duration kShortGracePeriod = absl::Seconds(5);
// How long the end of the run waits for output that does not move; less after a signal.
constexpr absl::Duration kOutputPatience = absl::Seconds(10);

// A flag that can be on or off, else its variable.
absl::StatusOr<std::optional<bool>> Switch(std::optional<bool> flag, const char* variable) {
  const std::string text = Environment(variable);
  if (flag.has_value() || text.empty() || absl::SimpleAtob(text, &flag.emplace())) return flag;
  return Error(kBadArgument, variable, " is '", Printable(text, kMaxNameBytes),
               "'; expected 1 or 0");
}

// As an absolute path, for the program may change its directory. Empty if there is none.
absl::StatusOr<std::string> CheckpointFolder(const RunFlags& flags) {
  if (!flags.checkpoint_dir.has_value() && !IsBlank(kCheckpointDirVariable)) return "";
  const std::string name(absl::StripAsciiWhitespace(flags.checkpoint_dir.value_or("")));
  if (name.empty()) {
    return Error(kBadArgument,
                 "the name of the checkpoint folder is empty; give one, or leave out ",
                 "--checkpoint_dir and unset ", kCheckpointDirVariable);
  }
  std::error_code error;
  const checkpoint::Folder folder(std::filesystem::absolute(name, error), {});
  RETURN_IF_ERROR(folder.Prepare());
  return folder.path().native();
}

// The flags that only set the defaults of the replicas' ManagerOptions.
absl::Status PassOn(const RunFlags& flags, std::map<std::string, std::string>& variables) {
  if (flags.max_replicas > 0 && flags.max_replicas < flags.settings.min_replicas) {
    return Error(kBadArgument, "--max_replicas is ", flags.max_replicas, ", but --min_replicas is ",
                 flags.settings.min_replicas);
  }
  variables[kMaxSkippedVariable] = absl::StrCat(flags.max_skipped_samples);
  for (const auto& [variable, number] :
       {std::pair<const char*, int64_t>(kMaxReplicasVariable, flags.max_replicas),
        {kCheckpointStepsVariable, flags.checkpoint_steps},
        {kAuditVariable, flags.audit_steps},
        {kResumeAnywayVariable, flags.resume_anyway}}) {
    if (number > 0) variables[variable] = absl::StrCat(number);
  }
  for (const auto& [variable, flag] : {std::pair(kDrainVariable, flags.drain_on_sigterm),
                                       std::pair(kAutoSaveVariable, flags.auto_save)}) {
    ASSIGN_OR_RETURN(const std::optional<bool> on, Switch(flag, variable));
    if (on.has_value()) variables[variable] = *on ? "1" : "0";
  }
  ASSIGN_OR_RETURN(const std::string folder, CheckpointFolder(flags));
  if (!folder.empty()) variables[kCheckpointDirVariable] = folder;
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
  SupervisorOptions options = {.each = {.command = flags.command, .shards = flags.shards},
                               .max_kills = flags.max_kills};
  options.join_timeout = flags.settings.join_timeout;
  options.warm_restarts = !flags.cold_restarts;
  // Asked for in so many words, a drain may also be that of a trainer which the launcher cannot
  // see.
  ASSIGN_OR_RETURN(const std::optional<bool> drains,
                   Switch(flags.drain_on_sigterm, kDrainVariable));
  ReplicaProcessOptions& each = options.each;
  each.grace_period = drains != false ? kGracePeriod : kShortGracePeriod;
  each.short_grace_period = drains == true ? kGracePeriod : kShortGracePeriod;
  if (!flags.grace_period.empty()) {
    ASSIGN_OR_RETURN(each.grace_period, ParseDuration("--grace_period", flags.grace_period));
    each.short_grace_period = each.grace_period;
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
  options.each.variables = {{kJobVariable, job},
                            {kRunIdVariable, Setting("", kRunIdVariable, RandomHex(8))},
                            {kMinReplicasVariable, absl::StrCat(flags.settings.min_replicas)},
                            {"PYTHONUNBUFFERED", "1"}};
  RETURN_IF_ERROR(PassOn(flags, options.each.variables));
  if (!flags.share_gpus) {
    ASSIGN_OR_RETURN(GpuPlan gpus, DivideGpus(flags.replicas, flags.shards.value_or(1)));
    options.gpus = std::move(gpus.parts);
    if (!gpus.shortage.empty()) each.variables[kGpuShortageVariable] = gpus.shortage;
  }
  return options;
}

// The launchers of a job on several machines may have one run id and one home.
std::string NameOfRun(const SupervisorOptions& options, bool shares_job) {
  const std::string& id = options.each.variables.at(kRunIdVariable);
  return shares_job ? absl::StrCat(id, "-", options.replicas[0].text) : id;
}

// The job's status, if the lighthouse has one.
absl::StatusOr<wire::JobStatus> AskAbout(const std::string& job, const std::string& address,
                                         absl::Duration timeout) {
  ASSIGN_OR_RETURN(const wire::StatusReply status, AskLighthouse(address, timeout));
  const auto found = std::ranges::find(status.jobs(), job, &wire::JobStatus::name);
  return found == status.jobs().end() ? wire::JobStatus() : *found;
}

// The step at which the job trains on without this launcher, or 0.
int64_t StepOfOthers(const std::string& job, const std::string& address) {
  if (address.empty()) return 0;
  const wire::JobStatus status =
      AskAbout(job, address, absl::Seconds(1)).value_or(wire::JobStatus());
  int64_t step = 0;
  for (const wire::ReplicaStatus& replica : status.replicas()) {
    if (replica.state() == "training") step = std::max(step, replica.step());
  }
  return step;
}

// Starts or finds the lighthouse, and runs the replicas.
absl::StatusOr<Outcome> RunJob(const RunFlags& flags, std::string address,
                               SupervisorOptions options, Console& console) {
  const std::string job = options.each.variables[kJobVariable];
  std::optional<lighthouse::Lighthouse> own;
  wire::JobStatus before;
  if (address.empty()) {
    ASSIGN_OR_RETURN(own, StartLighthouse(flags));
    address = own->address().ToString();
    // Those are for some other lighthouse: this one is on loopback, and has no certificate.
    for (const char* variable : {kTlsCaVariable, kTlsCertVariable, kTlsKeyVariable}) {
      options.each.variables[variable] = "";
    }
  } else {
    ASSIGN_OR_RETURN(before, AskAbout(job, address, kLighthousePatience));
  }
  options.each.variables[kLighthouseVariable] = address;
  options.ask_lighthouse = [&]() -> absl::StatusOr<bool> {
    const absl::StatusOr<wire::JobStatus> now = AskAbout(job, address, absl::Seconds(1));
    if (!now.ok()) return own.has_value() ? absl::StatusOr<bool>(false) : now.status();
    // An earlier run under this name may have finished too.
    return now->state() == "finished" &&
           (before.state() != "finished" || now->quorums() != before.quorums());
  };
  LogInfo("running job ", job, "; watch it with: stayline status --lighthouse ", address);
  if (own.has_value() && !own->url().empty()) LogInfo("the dashboard is at ", own->url());
  return Supervise(options, console);
}

}  // namespace

absl::StatusOr<int> Run(const RunFlags& flags) {
  const std::string address = Setting(flags.lighthouse, kLighthouseVariable);
  ASSIGN_OR_RETURN(SupervisorOptions options, Plan(flags, address.empty()));
  std::map<std::string, std::string>& variables = options.each.variables;
  RunFacts run = {.arguments = flags.arguments,
                  .resumed = !flags.resume.empty(),
                  .shares_job = !address.empty()};
  ASSIGN_OR_RETURN(run.folder, OpenRunFolder(flags.resume, variables[kJobVariable],
                                             NameOfRun(options, run.shares_job)));
  const auto named = variables.find(kCheckpointDirVariable);
  const std::string job_folder = named == variables.end() ? "" : named->second;
  const bool is_asked_for = checkpoint::IsSameFolder(job_folder, run.folder);
  // The launchers of a job on several machines share its folder.
  std::vector<Fd> claims;
  for (const std::string& folder : {job_folder, is_asked_for ? "" : run.folder.native()}) {
    if (run.shares_job || folder.empty()) continue;
    ASSIGN_OR_RETURN(claims.emplace_back(), Claim(folder));
  }
  if (run.resumed && !checkpoint::HasCheckpoints(run.folder)) {
    return Error(kBadArgument, "cannot resume, as there is no checkpoint in ", flags.resume);
  }
  variables[kRunFolderVariable] = run.folder;

  // Both of the launcher's processes hold it, so that it outlives either.
  const bool auto_saves =
      !variables.contains(kAutoSaveVariable) || variables[kAutoSaveVariable] != "0";
  const MemoryTier memory(!flags.no_snapshots, auto_saves ? run.folder : "");
  ASSIGN_OR_RETURN(const std::optional<int> exit_code, Detach());
  if (exit_code.has_value()) {
    Outcome unknown;
    if (*exit_code > 128) memory.SaveLastSnapshot(0, unknown);
    return *exit_code;
  }
  variables[kSnapshotsVariable] = memory.path();

  Console console(LogIn(run.folder));
  const absl::Time begun = SteadyNow();
  absl::StatusOr<Outcome> outcome = RunJob(flags, address, options, console);
  if (outcome.ok() && outcome->Judge().exit_code != 0) {
    memory.SaveLastSnapshot(StepOfOthers(variables[kJobVariable], address), *outcome);
  }
  run.elapsed = SteadyNow() - begun;
  if (outcome.ok()) console.Print(STDOUT_FILENO, Summary(*outcome, run));
  const bool all_shown =
      console.Flush(outcome.ok() && outcome->signal != 0 ? kOutputPatience / 5 : kOutputPatience);
  const bool nothing_done =
      (!outcome.ok() || outcome->steps == 0) && !checkpoint::HasCheckpoints(run.folder);
  if (!is_asked_for && (nothing_done || (outcome.ok() && outcome->Judge().exit_code == 0))) {
    ClearRunFolder(run.folder, !all_shown);
  }
  RETURN_IF_ERROR(outcome.status());
  return outcome->Judge().exit_code;
}

}  // namespace stayline::cli
