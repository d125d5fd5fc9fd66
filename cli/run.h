// stayline run

#ifndef STAYLINE_CLI_RUN_H_
#define STAYLINE_CLI_RUN_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "lighthouse/quorum/settings.h"

namespace stayline::cli {

struct RunFlags {
  std::vector<std::string> arguments;  // The whole command line.
  std::vector<std::string> command;
  int replicas = 1;
  std::optional<int> shards;
  bool share_gpus = false;
  bool as_torchft = false;
  bool cold_restarts = false;
  bool no_snapshots = false;
  bool quiet = false;
  bool verbose = false;
  int max_replicas = 0;
  std::string lighthouse;
  std::string http_bind;
  std::vector<std::string> http_hosts;
  std::string job;
  std::string name;
  std::string kill_every;
  std::optional<int> max_kills;
  std::optional<std::string> checkpoint_dir;
  std::string resume;
  std::string checkpoint_every;
  int64_t checkpoint_steps = 0;
  int64_t audit_steps = 0;
  bool resume_anyway = false;
  std::optional<bool> auto_save;
  std::optional<bool> drain_on_sigterm;
  int64_t max_skipped_samples = 0;
  std::string grace_period;
  lighthouse::Settings settings;
};

// Returns the exit code, or why the job could not start.
absl::StatusOr<int> Run(const RunFlags& flags);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_RUN_H_
