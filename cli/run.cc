#include "cli/run.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "cli/descriptors.h"
#include "cli/detach.h"
#include "cli/gpus.h"
#include "cli/memory_tier.h"
#include "cli/run_files.h"
#include "cli/summary.h"
#include "cli/supervisor.h"
#include "cli/survey.h"
#include "cli/wording.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/log.h"
#include "base/random.h"
#include "base/status.h"
#include "base/switch.h"
#include "base/text.h"
#include "checkpoint/folder.h"
#include "checkpoint/run_folder.h"
#include "client/requests.h"
#include "lighthouse/lighthouse.h"
#include "net/interface.h"

namespace stayline::cli {
namespace {

// A drain takes a step, perhaps a validation, and a checkpoint.
constexpr absl::Duration kGracePeriod = absl::Minutes(10);
constexpr absl::Duration kShortGracePeriod = absl::Seconds(5);
// How long the end of the run waits for output that does not move; less after a signal.
constexpr absl::Duration kOutputPatience = absl::Seconds(10);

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
                 flags.settings.min_replicas, "; raise the one or lower the other");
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
    ASSIGN_OR_RETURN(const std::optional<bool> on, ReadSwitch(flag, variable));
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

absl::Status PassOnTorchftAlias(const RunFlags& flags, const std::filesystem::path& run_folder,
                                std::map<std::string, std::string>& variables) {
  if (!flags.as_torchft) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::filesystem::path alias, WriteTorchftAlias(run_folder));
  const std::string rest = Environment("PYTHONPATH");
  variables["PYTHONPATH"] = absl::StrCat(alias.native(), rest.empty() ? "" : ":", rest);
  // torchft's programs expect torchrun. One inside the command replaces these.
  if (!flags.shards.has_value()) {
    variables.insert({{"RANK", "0"},
                      {"LOCAL_RANK", "0"},
                      {"WORLD_SIZE", "1"},
                      {"LOCAL_WORLD_SIZE", "1"},
                      {"MASTER_ADDR", "127.0.0.1"},
                      {"MASTER_PORT", "0"}});
  }
  return absl::OkStatus();
}

// On the usual port if that is free, so that `stayline status` needs no flag.
absl::StatusOr<lighthouse::Lighthouse> StartLighthouse(const RunFlags& flags) {
  lighthouse::Options options = {
      .http_bind = flags.http_bind, .http_hosts = flags.http_hosts, .settings = flags.settings};
  options.settings.all_replicas = flags.replicas;
  absl::StatusOr<lighthouse::Lighthouse> started = lighthouse::Lighthouse::Start(options);
  if (started.ok()) return started;
  options.bind = "127.0.0.1:0";
  return lighthouse::Lighthouse::Start(options);
}

// Gives the replicas their GPUs and descriptors, and finds how many more those would allow.
absl::Status PlanResources(const RunFlags& flags, bool own_lighthouse, SupervisorOptions& options) {
  const int shards = flags.shards.value_or(1);
  options.most_replicas = protocol::kMaxReplicas;
  const auto limit = [&](int most, const char* why) {
    if (most >= options.most_replicas) return;
    options.most_replicas = most;
    options.limit = why;
  };
  if (!flags.share_gpus) {
    ASSIGN_OR_RETURN(GpuPlan gpus, DivideGpus(flags.replicas, shards));
    options.gpus = std::move(gpus.parts);
    if (!gpus.shortage.empty()) options.each.variables[kGpuShortageVariable] = gpus.shortage;
    if (gpus.most_replicas > 0) {
      limit(gpus.most_replicas,
            "their GPUs are all given out. Add a machine with `stayline run --lighthouse`; or run "
            "`stayline drain --all`, and resume with more --replicas");
    }
  }
  if (flags.as_torchft) {
    limit(flags.replicas,
          "a program for torchft splits its data by NUM_REPLICA_GROUPS, which cannot change. Run "
          "`stayline drain --all`, and resume with more --replicas");
  }
  RETURN_IF_ERROR(AllowDescriptorsFor(flags.replicas, shards, own_lighthouse));
  limit(ReplicasWithinLimit(shards, own_lighthouse),
        "the limit on open files allows no more. Add a launcher with `stayline run --lighthouse`");
  return absl::OkStatus();
}

Importance LeastShown(const RunFlags& flags) {
  if (flags.verbose) return Importance::kDetail;
  const std::string level = absl::AsciiStrToLower(Environment(kLogVariable));
  if (level == "off") return Importance::kNone;
  if (flags.quiet || level == "warn" || level == "warning") return Importance::kWarning;
  return level == "info" ? Importance::kDetail : Importance::kNews;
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
                   ReadSwitch(flags.drain_on_sigterm, kDrainVariable));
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
                   ", but --replicas is only ", flags.replicas,
                   "; start more, or name a --lighthouse at which other machines join");
    }
  }
  if (!flags.kill_every.empty()) {
    ASSIGN_OR_RETURN(options.kill_every, ParseDuration("--kill_every", flags.kill_every));
    if (flags.replicas == 1)
      LogWarning("--kill_every will spare the only replica; give --replicas 2 or more");
  }

  options.stem = own_lighthouse ? "replica" : net::HostName();
  if (!flags.name.empty()) options.stem = flags.name;
  options.replicas = flags.replicas;
  options.job_min_replicas = flags.settings.min_replicas;
  RETURN_IF_ERROR(CheckName("replica's name", absl::StrCat(options.stem, "-", flags.replicas - 1)));
  const std::string job = Setting(flags.job, kJobVariable, "default");
  RETURN_IF_ERROR(CheckName("job's name", job));
  options.each.variables = {{kJobVariable, job},
                            {kRunIdVariable, Setting("", kRunIdVariable, RandomHex(8))},
                            {kMinReplicasVariable, absl::StrCat(flags.settings.min_replicas)},
                            {"PYTHONUNBUFFERED", "1"}};
  RETURN_IF_ERROR(PassOn(flags, options.each.variables));
  RETURN_IF_ERROR(PlanResources(flags, own_lighthouse, options));
  return options;
}

// The launchers of a job on several machines may have one run id and one home.
std::string NameOfRun(const SupervisorOptions& options, bool shares_job) {
  const std::string& id = options.each.variables.at(kRunIdVariable);
  return shares_job ? absl::StrCat(id, "-", options.stem, "-0") : id;
}

// Tells whether this run of a job has finished, where an earlier one under its name may have too.
class FinishWatch {
 public:
  explicit FinishWatch(std::string job) : job_(std::move(job)) {}

  // What a lighthouse says first is from before the run.
  bool HasFinished(const Survey& survey) {
    bool finished = false;
    for (size_t i = 0; i < survey.replies.size(); ++i) {
      if (!survey.replies[i].ok()) continue;
      const wire::JobStatus now = survey.JobAt(i, job_);
      const wire::JobStatus& before = before_.try_emplace(i, now).first->second;
      finished |= now.state() == "finished" &&
                  (before.state() != "finished" || now.quorums() != before.quorums());
    }
    return finished;
  }

  // The lighthouse is new.
  void AssumeNoEarlierRun() { before_.try_emplace(0); }

 private:
  const std::string job_;
  std::map<size_t, wire::JobStatus> before_;  // By lighthouse.
};

// The step at which the job trains on without this launcher, or 0.
int64_t StepOfOthers(const std::string& job, const std::string& address) {
  if (address.empty()) return 0;
  int64_t step = 0;
  for (const Survey::Job& part :
       Survey::Take(address, absl::Seconds(1)).value_or(Survey()).Jobs()) {
    if (part.status.name() != job) continue;
    for (const wire::ReplicaStatus& replica : part.status.replicas()) {
      if (replica.state() == "training") step = std::max(step, replica.step());
    }
  }
  return step;
}

// Starts or finds the lighthouse, and runs the replicas.
absl::StatusOr<Outcome> RunJob(const RunFlags& flags, std::string address,
                               SupervisorOptions options, Console& console, EventFile& events) {
  const std::string job = options.each.variables[kJobVariable];
  std::optional<lighthouse::Lighthouse> own;
  FinishWatch finish(job);
  if (address.empty()) {
    ASSIGN_OR_RETURN(own, StartLighthouse(flags));
    address = own->address().ToString();
    finish.AssumeNoEarlierRun();
    options.lighthouses.emplace_back(
        [&own](const auto& report, auto /*timeout*/, const auto& /*stop*/) {
          return own->server().Report(report);
        });
    // Those are for some other lighthouse: this one is on loopback, and has no certificate.
    for (const char* variable : {kTlsCaVariable, kTlsCertVariable, kTlsKeyVariable}) {
      options.each.variables[variable] = "";
    }
  } else {
    ASSIGN_OR_RETURN(const Survey before, Survey::TakeForUser(address));
    finish.HasFinished(before);
    for (const client::Endpoint& one : before.lighthouses) {
      options.lighthouses.push_back(client::ReportTo(one));
    }
    // One word, for the advice below.
    address = absl::StrJoin(net::SplitAddresses(address), ",");
  }
  options.each.variables[kLighthouseVariable] = address;
  options.ask_lighthouse = [&]() -> absl::StatusOr<bool> {
    const absl::StatusOr<Survey> now = Survey::Take(address, absl::Seconds(1));
    if (!now.ok()) return own.has_value() ? absl::StatusOr<bool>(false) : now.status();
    return finish.HasFinished(*now);
  };
  const std::string where =
      address == net::kDefaultLighthouse ? "" : " --lighthouse " + ShellWord(address);
  Say(Importance::kNews, "starting ", Count(flags.replicas, "replica"), " of job ", job,
      "; watch it with: stayline status", where);
  if (own.has_value() && !own->url().empty())
    Say(Importance::kNews, "the dashboard is at ", own->url());
  return Supervise(options, console, events);
}

Event EndOf(const absl::StatusOr<Outcome>& outcome) {
  const auto [exit_code, cause] =
      outcome.ok() ? outcome->Judge()
                   : Outcome::Verdict{1, std::string(outcome.status().message())};
  return {.kind = Event::Kind::kEnd,
          .time = absl::Now(),
          .step = Step(outcome.ok() ? outcome->steps : 0),
          .participants = exit_code,
          .reason = exit_code == 0 ? "finished" : cause};
}

// Prints the summary, completes the logs, and removes the run's folder if that `may_go` and has
// nothing to resume from.
void SumUp(const absl::StatusOr<Outcome>& outcome, RunFacts run, bool may_go, Console& console,
           EventFile& events) {
  const Event end = EndOf(outcome);
  const bool succeeded = end.participants == 0;
  const bool goes =
      may_go && (succeeded || (end.step == 0 && !checkpoint::HasCheckpoints(run.folder)));
  run.logs = goes ? EndedFolder(run.folder) : run.folder;
  events.Add(end);
  if (outcome.ok()) {
    const std::string summary = Summary(*outcome, run);
    succeeded&& run.brief ? console.Log(summary) : console.Print(STDOUT_FILENO, summary);
  }
  const absl::Duration patience =
      outcome.ok() && outcome->signal != 0 ? kOutputPatience / 5 : kOutputPatience;
  console.Flush(patience);
  events.Flush(patience);
  if (goes) RetireRunFolder(run.folder);
}

}  // namespace

absl::StatusOr<int> Run(const RunFlags& flags) {
  const std::string address = Setting(flags.lighthouse, kLighthouseVariable);
  ASSIGN_OR_RETURN(SupervisorOptions options, Plan(flags, address.empty()));
  std::map<std::string, std::string>& variables = options.each.variables;
  RunFacts run = {.arguments = flags.arguments,
                  .resumed = !flags.resume.empty(),
                  .shares_job = !address.empty(),
                  .brief = flags.quiet};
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
    return Error(kBadArgument, "cannot resume, as there is no checkpoint in ", flags.resume,
                 "; to start afresh, leave out --resume");
  }
  variables[kRunFolderVariable] = run.folder;
  RETURN_IF_ERROR(PassOnTorchftAlias(flags, run.folder, variables));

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

  Console console(LogIn(run.folder), LeastShown(flags));
  EventFile events(EventsIn(run.folder));
  events.Add({.kind = Event::Kind::kRun,
              .time = absl::Now(),
              .participants = flags.replicas,
              .reason = variables[kJobVariable]});
  const absl::Time begun = SteadyNow();
  absl::StatusOr<Outcome> outcome = RunJob(flags, address, options, console, events);
  if (outcome.ok() && outcome->Judge().exit_code != 0) {
    memory.SaveLastSnapshot(StepOfOthers(variables[kJobVariable], address), *outcome);
  }
  run.elapsed = SteadyNow() - begun;
  SumUp(outcome, run, !is_asked_for, console, events);
  RETURN_IF_ERROR(outcome.status());
  return outcome->Judge().exit_code;
}

}  // namespace stayline::cli
