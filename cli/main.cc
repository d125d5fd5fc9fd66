// stayline: runs jobs, looks at them, scales them, drains or kills their replicas, and exports
// checkpoints.

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "CLI/CLI.hpp"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "cli/completion.h"
#include "cli/dismiss.h"
#include "cli/doctor/doctor.h"
#include "cli/key.h"
#include "cli/python.h"
#include "cli/report/report.h"
#include "cli/run.h"
#include "cli/scale.h"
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
      ->type_name("FOLDER")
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
  command.add_option("--lighthouse", address, "The lighthouse's host:port, or several with commas")
      ->envname(kLighthouseVariable)
      ->default_str(net::kDefaultLighthouse);
}

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* run = app.add_subcommand("run", "Run a job's replicas, and restart those that die");
  run->add_option("--replicas", flags.replicas, "How many to run on this machine")
      ->capture_default_str()
      ->check(CLI::Range(1, protocol::kMaxReplicas).description(""));
  run->add_option("--shards", flags.shards,
                  "Processes in each replica; they get torchrun's variables, and restart together")
      ->check(CLI::Range(1, protocol::kMaxShards).description(""));
  run->add_flag("--share_gpus,--share-gpus", flags.share_gpus,
                "Every replica sees all GPUs; by default they are divided among the replicas");
  run->add_flag("--as_torchft,--as-torchft", flags.as_torchft,
                "Run a program that was written for torchft: `import torchft` gives Stayline");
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
      run->add_option(
             "--lighthouse", flags.lighthouse,
             "The host:port of a running lighthouse, or several with commas; without one, a "
             "lighthouse is started")
          ->envname(kLighthouseVariable);
  run->add_option("--job", flags.job, "The job's name")
      ->envname(kJobVariable)
      ->default_str("default");
  run->add_option(
      "--name", flags.name,
      "Replicas are NAME-0, NAME-1, ...; by default 'replica', or with --lighthouse the "
      "host's name");
  CLI::Option* quiet =
      run->add_flag("--quiet,-q", flags.quiet,
                    "Show only the program's own output, what goes wrong, and how to resume");
  run->add_flag("--verbose,-v", flags.verbose,
                "Also show the log of the lighthouse and the replicas")
      ->excludes(quiet);
  AddStateFlags(*run, flags);
  lighthouse::AddSettingsFlags(*run, flags.settings);
  lighthouse::AddHttpFlags(*run, flags.http_bind, flags.http_hosts);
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

CLI::App* AddDoctor(CLI::App& app, doctor::Flags& flags) {
  CLI::App* command =
      app.add_subcommand("doctor", "Check this machine and its settings, and say what to mend");
  command->add_option("--replicas", flags.replicas, "Check that there is room for this many")
      ->check(CLI::Range(1, protocol::kMaxReplicas).description(""));
  command->add_option("--shards", flags.shards, "Processes in each replica")
      ->check(CLI::Range(1, protocol::kMaxShards).description(""));
  command
      ->add_option("--lighthouse", flags.lighthouse, "Check this host:port, or several with commas")
      ->envname(kLighthouseVariable);
  command
      ->add_option("--checkpoint_dir,--checkpoint-dir", flags.checkpoint_dir, "Check this folder")
      ->type_name("FOLDER")
      ->envname(kCheckpointDirVariable);
  command->add_option("--timeout", flags.timeout, "For each check; by default from 30s to 3m")
      ->type_name("DURATION");
  return command;
}

CLI::App* AddReport(CLI::App& app, report::Flags& flags) {
  CLI::App* command =
      app.add_subcommand("report", "Make an HTML page of a run: its timeline, faults and time");
  command
      ->add_option("logs", flags.inputs, "Runs' folders or event logs; by default the latest run")
      ->type_name("FILE");
  command->add_option("-o,--output", flags.output, "The page, or - for standard output")
      ->type_name("FILE")
      ->capture_default_str();
  return command;
}

// CLI11 checks the variables of every command, so a bad one of `run` would stop `doctor` too.
void IgnoreVariablesOfOthers(CLI::App& app, const std::string& chosen) {
  for (CLI::App* command : app.get_subcommands(nullptr)) {
    if (command->check_name(chosen)) continue;
    for (CLI::Option* option : command->get_options()) option->envname("");
  }
}

CLI::App* AddScale(CLI::App& app, ScaleFlags& flags) {
  CLI::App* scale = app.add_subcommand("scale", "Add or drain replicas of a running job");
  scale->add_option("replicas", flags.replicas, "How many the job is to have, on all machines")
      ->required();
  scale->add_option("--job", flags.job, "The job's name, if several are running")
      ->envname(kJobVariable);
  AddLighthouseFlag(*scale, flags.lighthouse);
  return scale;
}

CLI::App* AddCompletion(CLI::App& app, std::string& shell) {
  CLI::App* completion = app.add_subcommand("completion", "Print a script for a shell's Tab key");
  completion->add_option("shell", shell, "Try it with: source <(stayline completion bash)")
      ->required()
      ->check(CLI::IsMember({"bash", "zsh", "fish"}));
  return completion;
}

// CLI11 shows the type of an argument as "FOLDER", say, or as "TEXT:{bash,zsh,fish}".
CommandSpec SpecOf(const CLI::App& command) {
  CommandSpec spec = {command.get_parent() == nullptr ? "" : command.get_name(),
                      command.get_description()};
  spec.takes_paths = spec.name == "export";  // Python parses its arguments.
  for (const CLI::Option* option : command.get_options()) {
    const std::string type = option->get_type_name();
    const bool is_path = absl::StrContains(type, "FOLDER") || absl::StrContains(type, "FILE");
    if (option->get_positional()) {
      spec.takes_paths |= is_path;
      spec.takes_command |= option->get_name() == "command";
      if (const size_t brace = type.find('{'); brace != std::string::npos) {
        spec.words = absl::StrSplit(type.substr(brace), absl::ByAnyChar("{,}"), absl::SkipEmpty());
      }
      continue;
    }
    // A flag's words may be joined by either sign, and it is offered with underscores.
    std::map<std::string, std::vector<std::string>> spellings;
    for (const std::string& name : option->get_lnames()) {
      spellings[absl::StrReplaceAll(name, {{"-", "_"}})].push_back("--" + name);
    }
    for (const auto& [name, names] : spellings) {
      spec.flags.push_back(
          {names, option->get_description(), option->get_items_expected_min() > 0, is_path});
    }
  }
  return spec;
}

std::string Completion(const CLI::App& app, const std::string& shell) {
  std::vector<CommandSpec> commands = {SpecOf(app)};
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(SpecOf(*command));
  return CompletionScript(shell, commands);
}

std::string DescribeMistake(const CLI::App* app, const CLI::Error& error) {
  const std::vector<CLI::App*> chosen = app->get_subcommands();
  const std::string name = chosen.empty() ? "" : " " + chosen[0]->get_name();
  const char* const example =
      name == " run" ? "For instance: stayline run --replicas 2 -- python train.py\n" : "";
  return absl::StrCat("stayline: ", error.what(), "\n", example, "See `stayline", name,
                      " --help`.\n");
}

int Fail(const absl::Status& status) {
  std::cerr << "stayline: " << status.message() << "\n";
  return EXIT_FAILURE;
}

int Main(int argc, char** argv) {
  CLI::App app("Fault-tolerant distributed training.", "stayline");
  app.set_version_flag("--version", "stayline " STAYLINE_VERSION);
  app.failure_message(DescribeMistake);
  app.require_subcommand(0, 1);
  RunFlags run_flags = {.arguments = {argv, argv + argc}};
  StatusFlags status_flags;
  DismissFlags dismiss_flags;
  doctor::Flags doctor_flags;
  report::Flags report_flags;
  ScaleFlags scale_flags;
  std::string shell;
  const CLI::App* run = AddRun(app, run_flags);
  const CLI::App* status = AddStatus(app, status_flags);
  const CLI::App* scale = AddScale(app, scale_flags);
  AddDismiss(app, "drain", "Have replicas leave at a step boundary", dismiss_flags)
      ->add_flag("--force", dismiss_flags.force, "Even if the job's state is lost with them");
  const CLI::App* kill = AddDismiss(app, "kill", "End replicas at once", dismiss_flags);
  const CLI::App* key =
      app.add_subcommand("key", "Print the token's read-only key, for the dashboard and metrics");
  const CLI::App* doctor = AddDoctor(app, doctor_flags);
  const CLI::App* report = AddReport(app, report_flags);
  const CLI::App* exports = app.add_subcommand("export", "List a checkpoint, or write out a part");
  const CLI::App* completion = AddCompletion(app, shell);
  if (argc > 1 && exports->check_name(argv[1]))
    return Fail(Export(std::span(argv, argc).subspan(2)));
  if (argc > 1) IgnoreVariablesOfOthers(app, argv[1]);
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
  if (doctor->parsed()) {
    const absl::StatusOr<int> exit_code = doctor::Run(doctor_flags);
    return exit_code.ok() ? *exit_code : Fail(exit_code.status());
  }
  dismiss_flags.kill = kill->parsed();
  const absl::StatusOr<std::string> text = [&]() -> absl::StatusOr<std::string> {
    if (key->parsed()) return ReadOnlyKey();
    if (status->parsed()) return Status(status_flags);
    if (report->parsed()) return report::Write(report_flags);
    if (scale->parsed()) return Scale(scale_flags);
    if (completion->parsed()) return Completion(app, shell);
    return Dismiss(dismiss_flags);
  }();
  if (!text.ok()) return Fail(text.status());
  std::cout << *text;
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace stayline::cli

int main(int argc, char** argv) { return stayline::cli::Main(argc, argv); }
