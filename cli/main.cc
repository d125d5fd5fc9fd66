// stayline: runs jobs, looks at them, drains or kills their replicas, and exports checkpoints.

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <span>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cli/dismiss.h"
#include "cli/export.h"
#include "cli/run.h"
#include "cli/status.h"

#include "base/environment.h"
#include "lighthouse/flags.h"
#include "net/address.h"

namespace stayline::cli {
namespace {

// --NAME and --no_NAME. With neither, `value` stays empty.
void AddSwitch(CLI::App& run, const std::string& name, std::optional<bool>& value,
               const char* help) {
  const std::string dashed = absl::StrReplaceAll(name, {{"_", "-"}});
  run.add_flag_function(
      absl::StrCat("--", name, ",--", dashed, ",!--no_", name, ",!--no-", dashed),
      [&value](int64_t count) { value = count > 0; }, help);
}

void AddStateFlags(CLI::App& run, RunFlags& flags) {
  const CLI::Validator positive = CLI::Range(int64_t{1}, int64_t{1} << 48).description("");
  run.add_option_function<std::string>(
         "--checkpoint_dir,--checkpoint-dir",
         [&flags](const std::string& name) { flags.checkpoint_dir = name; },
         "Save the job's state in this folder, and resume from it")
      ->envname(kCheckpointDirVariable);
  run.add_option("--checkpoint_every,--checkpoint-every", flags.checkpoint_every,
                 "Save this often; by default 10m")
      ->type_name("DURATION");
  run.add_option("--checkpoint_steps,--checkpoint-steps", flags.checkpoint_steps,
                 "Save every so many steps")
      ->check(positive);
  run.add_option("--resume", flags.resume,
                 "Go on from what an earlier run has saved in its own folder")
      ->type_name("FOLDER")
      ->check(CLI::ExistingDirectory.description(""));
  AddSwitch(run, "auto_save", flags.auto_save,
            "With no --checkpoint_dir, or if that fails, save under XDG_STATE_HOME; on by default");
  run.add_option("--max_skipped_samples,--max-skipped-samples", flags.max_skipped_samples,
                 "Leave out this many samples that fail on every replica; by default none")
      ->check(CLI::Range(int64_t{0}, int64_t{1} << 48).description(""))
      ->envname(kMaxSkippedVariable);
  run.add_flag("--resume_anyway,--resume-anyway", flags.resume_anyway,
               "Resume from a checkpoint that was saved with other settings");
  run.add_option("--audit_steps,--audit-steps", flags.audit_steps,
                 "Compare the replicas' whole state every so many steps, besides a part in each")
      ->check(positive);
  AddSwitch(run, "drain_on_sigterm", flags.drain_on_sigterm,
            "On SIGTERM or Ctrl-C, replicas save and leave at a step boundary; on by default");
  run.add_option("--grace_period,--grace-period", flags.grace_period,
                 "From SIGTERM to SIGKILL; by default 10m for a replica that drains, else 5s")
      ->type_name("DURATION");
}

void AddLighthouseFlag(CLI::App& command, std::string& address) {
  command.add_option("--lighthouse", address, "The lighthouse's host:port")
      ->envname(kLighthouseVariable)
      ->default_str(net::kDefaultLighthouse);
}

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* run = app.add_subcommand("run", "Run a job's replicas, and restart those that die");
  run->add_option("--replicas", flags.replicas, "How many to run on this machine")
      ->required()
      ->check(CLI::Range(1, protocol::kMaxReplicas).description(""));
  run->add_option("--shards", flags.shards,
                  "Processes in each replica; they get torchrun's variables, and restart together")
      ->check(CLI::Range(1, protocol::kMaxShards).description(""));
  run->add_flag("--share_gpus,--share-gpus", flags.share_gpus,
                "Every replica sees all GPUs; by default they are divided among the replicas");
  run->add_flag("--cold_restarts,--cold-restarts", flags.cold_restarts,
                "Keep no process ready that has imported PyTorch; each restart imports it again");
  run->add_flag("--no_snapshots,--no-snapshots", flags.no_snapshots,
                "Keep no snapshot in memory; if all replicas die, go back to the last checkpoint");
  run->add_option("--max_replicas,--max-replicas", flags.max_replicas,
                  "Train with at most this many, and keep the rest as spares")
      ->check(CLI::Range(1, protocol::kMaxReplicas).description(""));
  CLI::Option* kill_every =
      run->add_option(
             "--kill_every,--kill-every", flags.kill_every,
             "Kill a random replica this often (2s, 500ms), but never the last with the state")
          ->type_name("DURATION");
  run->add_option("--max_kills,--max-kills", flags.max_kills, "Stop killing after this many")
      ->check(CLI::Range(0, 1'000'000'000).description(""))
      ->needs(kill_every);
  CLI::Option* lighthouse =
      run->add_option("--lighthouse", flags.lighthouse,
                      "The host:port of a running lighthouse; without one, a lighthouse is started")
          ->envname(kLighthouseVariable);
  run->add_option("--job", flags.job, "The job's name")
      ->envname(kJobVariable)
      ->default_str("default");
  run->add_option(
      "--name", flags.name,
      "Replicas are NAME-0, NAME-1, ...; by default 'replica', or with --lighthouse the "
      "host's name");
  AddStateFlags(*run, flags);
  lighthouse::AddSettingsFlags(*run, flags.settings);
  lighthouse::AddHttpFlag(*run, flags.http_bind);
  run->get_option("--min_replicas")->envname(kMinReplicasVariable);
  // These belong to a lighthouse, so they cannot apply to one that is already running.
  lighthouse->excludes("--join_timeout_ms", "--heartbeat_timeout_ms", "--least_patience_ms",
                       "--http_bind");
  run->add_option("command", flags.command, "The program and its arguments, after --")->required();
  run->positionals_at_end();
  return run;
}

// The command as it was typed. CLI11 would take an argument such as [64,128] for a list of its own.
std::vector<std::string> CommandOf(const CLI::App& run, const std::vector<std::string>& arguments) {
  return {arguments.end() - std::ranges::count(run.parse_order(), run.get_option("command")),
          arguments.end()};
}

CLI::App* AddStatus(CLI::App& app, StatusFlags& flags) {
  CLI::App* status =
      app.add_subcommand("status", "Show jobs, replicas and the reason for any wait");
  AddLighthouseFlag(*status, flags.lighthouse);
  status->add_option("--job", flags.job, "Show only this job");
  status->add_flag("--json", flags.json, "Print JSON");
  return status;
}

CLI::App* AddDismiss(CLI::App& app, const char* name, const char* help, DismissFlags& flags) {
  CLI::App* command = app.add_subcommand(name, help);
  CLI::Option* replicas = command->add_option("replicas", flags.replicas, "Their names");
  command->add_flag("--all", flags.all, "All replicas of the job")->excludes(replicas);
  command->add_option("--job", flags.job, "The job's name, if several are running")
      ->envname(kJobVariable);
  AddLighthouseFlag(*command, flags.lighthouse);
  return command;
}

int Fail(const absl::Status& status) {
  std::cerr << "stayline: " << status.message() << "\n";
  return EXIT_FAILURE;
}

int Main(int argc, char** argv) {
  CLI::App app("Fault-tolerant distributed training.", "stayline");
  app.set_version_flag("--version", STAYLINE_VERSION);
  app.require_subcommand(0, 1);
  RunFlags run_flags = {.arguments = {argv, argv + argc}};
  StatusFlags status_flags;
  DismissFlags dismiss_flags;
  const CLI::App* run = AddRun(app, run_flags);
  const CLI::App* status = AddStatus(app, status_flags);
  AddDismiss(app, "drain", "Have replicas leave at a step boundary", dismiss_flags)
      ->add_flag("--force", dismiss_flags.force, "Even if the job's state is lost with them");
  const CLI::App* kill = AddDismiss(app, "kill", "End replicas at once", dismiss_flags);
  const CLI::App* exports = app.add_subcommand("export", "List a checkpoint, or write out a part");
  if (argc > 1 && exports->check_name(argv[1]))
    return Fail(Export(std::span(argv, argc).subspan(2)));
  CLI11_PARSE(app, argc, argv);

  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return EXIT_FAILURE;
  }
  if (run->parsed()) {
    run_flags.command = CommandOf(*run, run_flags.arguments);
    const absl::StatusOr<int> exit_code = Run(run_flags);
    return exit_code.ok() ? *exit_code : Fail(exit_code.status());
  }
  dismiss_flags.kill = kill->parsed();
  const absl::StatusOr<std::string> text =
      status->parsed() ? Status(status_flags) : Dismiss(dismiss_flags);
  if (!text.ok()) return Fail(text.status());
  std::cout << *text;
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace stayline::cli

int main(int argc, char** argv) { return stayline::cli::Main(argc, argv); }
