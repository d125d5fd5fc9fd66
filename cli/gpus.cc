#include "cli/gpus.h"

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

#include "base/environment.h"
#include "base/status.h"
#include "device/gpu.h"

namespace stayline::cli {
namespace {

// As for CUDA, the list ends before a negative number.
std::vector<std::string> NamedGpus(absl::string_view list) {
  std::vector<std::string> gpus;
  for (absl::string_view name : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    name = absl::StripAsciiWhitespace(name);
    if (absl::StartsWith(name, "-")) break;
    gpus.emplace_back(name);
  }
  return gpus;
}

// A child asks the driver, so that the launcher holds no GPU and outlives a driver that hangs.
std::vector<std::string> InstalledGpus() {
  constexpr unsigned kPatienceSeconds = 60;
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatienceSeconds);
    _exit(std::min(Gpu::Count().value_or(0), 255));
  }
  int status = 0;
  if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) < 0 || !WIFEXITED(status))
    return {};
  std::vector<std::string> gpus;
  for (int i = 0; i < WEXITSTATUS(status); ++i) gpus.push_back(absl::StrCat(i));
  return gpus;
}

}  // namespace

absl::StatusOr<GpuPlan> DivideGpus(int replicas, int shards) {
  GpuPlan plan;
  const char* const named = std::getenv(kVisibleGpusVariable);  // NOLINT(concurrency-mt-unsafe)
  const bool may_share = absl::EqualsIgnoreCase(Environment("STAYLINE_BACKEND"), "host");
  if (replicas * shards == 1) {
    // It gets all that there are, so the driver, which is slow to start, need not count them.
    const bool has_gpus =
        named != nullptr ? !NamedGpus(named).empty() : access("/dev/nvidiactl", F_OK) == 0;
    plan.most_replicas = has_gpus && !may_share ? 1 : 0;
    return plan;
  }
  const std::vector<std::string> gpus = named != nullptr ? NamedGpus(named) : InstalledGpus();
  const size_t each = gpus.size() / replicas;
  if (std::cmp_greater_equal(each, shards)) {
    for (size_t i = 0; i < gpus.size() / each; ++i) {
      plan.parts.push_back(absl::StrJoin(std::span(gpus).subspan(i * each, each), ","));
    }
    if (!may_share) plan.most_replicas = static_cast<int>(plan.parts.size());
  } else if (!gpus.empty() && !may_share) {
    plan.shortage = absl::StrCat(
        "this run has ", replicas * shards, " processes, and NCCL needs a GPU for each, but ",
        named != nullptr ? "CUDA_VISIBLE_DEVICES names " : "the machine has ", gpus.size(),
        ". Start fewer; or set STAYLINE_BACKEND=host, which lets them share; or give --share_gpus "
        "if not all of them need one");
    if (named != nullptr) return Error(kBadArgument, plan.shortage);
  }
  return plan;
}

}  // namespace stayline::cli
