// stayline: runs jobs and looks at them.

#include <cstdlib>
#include <iostream>

#include "CLI/CLI.hpp"
#include "cli/run.h"
#include "cli/status.h"

#include "base/environment.h"
#include "lighthouse/flags.h"
#include "net/address.h"

namespace stayline::cli {
namespace {

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* run = app.add_subcommand("run", "Run a job's replicas, and restart those that die");
  run->add_option("--replicas", flags.replicas, "How many to run on this machine")
      ->required()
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
  lighthouse::AddSettingsFlags(*run, flags.settings);
  run->get_option("--min_replicas")->envname(kMinReplicasVariable);
  // These belong to a lighthouse, so they cannot apply to one that is already running.
  lighthouse->excludes("--join_timeout_ms", "--heartbeat_timeout_ms");
  run->add_option("command", flags.command, "The program and its arguments, after --")->required();
  run->positionals_at_end();
  return run;
}

void AddStatus(CLI::App& app, StatusFlags& flags) {
  CLI::App* status =
      app.add_subcommand("status", "Show jobs, replicas and the reason for any wait");
  status->add_option("--lighthouse", flags.lighthouse, "The lighthouse's host:port")
      ->envname(kLighthouseVariable)
      ->default_str(net::kDefaultLighthouse);
  status->add_option("--job", flags.job, "Show only this job");
  status->add_flag("--json", flags.json, "Print JSON");
}

int Fail(const absl::Status& status) {
  std::cerr << "stayline: " << status.message() << "\n";
  return EXIT_FAILURE;
}

int Main(int argc, char** argv) {
  CLI::App app("Fault-tolerant distributed training.", "stayline");
  app.set_version_flag("--version", STAYLINE_VERSION);
  app.require_subcommand(0, 1);
  RunFlags run_flags;
  StatusFlags status_flags;
  const CLI::App* run = AddRun(app, run_flags);
  AddStatus(app, status_flags);
  CLI11_PARSE(app, argc, argv);

  if (app.get_subcommands().empty()) {
    std::cerr << app.help();
    return EXIT_FAILURE;
  }
  if (run->parsed()) {
    const absl::StatusOr<int> exit_code = Run(run_flags);
    return exit_code.ok() ? *exit_code : Fail(exit_code.status());
  }
  const absl::StatusOr<std::string> text = Status(status_flags);
  if (!text.ok()) return Fail(text.status());
  std::cout << *text;
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace stayline::cli

int main(int argc, char** argv) { return stayline::cli::Main(argc, argv); }
