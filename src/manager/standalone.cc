#include "manager/standalone.h"

#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "base/environment.h"
#include "base/status.h"
#include "manager/in_process_lighthouse.h"

namespace stayline {
namespace {

// A launcher's or a scheduler's variable, and the least value that tells of another process.
struct SignOfPeers {
  const char* variable;
  int64_t least;
  // It says nothing where this one is set.
  const char* unless = nullptr;
};

constexpr const char* kSlurmStepTasks = "SLURM_STEP_NUM_TASKS";

constexpr auto kSignsOfPeers = std::to_array<SignOfPeers>({
    // torchrun and what imitates it, and torchft.
    {"WORLD_SIZE", 2},
    {"LOCAL_WORLD_SIZE", 2},
    {"RANK", 1},
    {"LOCAL_RANK", 1},
    {"NODE_RANK", 1},
    {"NUM_REPLICA_GROUPS", 2},
    {kReplicaIndexVariable, 1},
    // Slurm. A step may take one task of a larger allocation. An array's tasks are separate jobs.
    {kSlurmStepTasks, 2},
    {"SLURM_NTASKS", 2, kSlurmStepTasks},
    {"SLURM_JOB_NUM_NODES", 2, kSlurmStepTasks},
    {"SLURM_PROCID", 1},
    // mpirun, of Open MPI, of MPICH and Intel MPI, and of MVAPICH.
    {"OMPI_COMM_WORLD_SIZE", 2},
    {"PMI_SIZE", 2},
    {"PMI_RANK", 1},
    {"PMIX_RANK", 1},
    {"MV2_COMM_WORLD_SIZE", 2},
    // An indexed Job of Kubernetes does not tell its pods how many they are.
    {"JOB_COMPLETION_INDEX", 0},
    {"AWS_BATCH_JOB_NUM_NODES", 2},
});

// Empty if there is none.
std::string WhyNotAlone(const ManagerOptions& options) {
  if (IsBlank(kLighthouseVariable)) return absl::StrCat(kLighthouseVariable, " is set but empty");
  for (const auto& [variable, least, unless] : kSignsOfPeers) {
    if (unless != nullptr && !Environment(unless).empty()) continue;
    int64_t value = 0;
    if (absl::SimpleAtoi(Environment(variable), &value) && value >= least) {
      return absl::StrCat(variable, "=", value, " says that this process is one of several");
    }
  }
  if (options.shard_count > 1)
    return absl::StrCat("a replica has ", options.shard_count, " shards");
  return options.min_replicas > 1 ? absl::StrCat("min_replicas is ", options.min_replicas) : "";
}

}  // namespace

absl::Status CheckStandalone(const ManagerOptions& options) {
  const std::string reason = WhyNotAlone(options);
  if (reason.empty()) return absl::OkStatus();
  return Error(kBadArgument, "no lighthouse is named, and this program cannot run by itself, as ",
               reason, ". Start it with `stayline run --replicas N -- COMMAND`, or set ",
               kLighthouseVariable, " to the host:port of a stayline-lighthouse");
}

std::unique_ptr<client::Link> MakeStandaloneLink() {
  return InProcessLighthouse::Connect(
      std::make_shared<InProcessLighthouse>(lighthouse::Settings{.all_replicas = 1}));
}

}  // namespace stayline
