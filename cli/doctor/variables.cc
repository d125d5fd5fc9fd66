// The check of the STAYLINE_* variables: names that Stayline would ignore, and values that it would
// reject.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/doctor/checks.h"
#include "cli/python.h"

#include "base/environment.h"
#include "base/fd.h"
#include "base/status.h"
#include "base/text.h"
#include "manager/settings.h"
#include "net/handshake.h"
#include "net/interface.h"

namespace stayline::cli::doctor {
namespace {

constexpr absl::string_view kPrefix = "STAYLINE_";
constexpr const char* kBackendVariable = "STAYLINE_BACKEND";

// A variable comes after those on which its validity depends.
constexpr std::array kKnownVariables = {
    kTokenVariable, kEncryptVariable, kLighthouseVariable, kTlsCaVariable, kTlsCertVariable,
    kTlsKeyVariable, kInterfaceVariable, kTransportVariable, kJobVariable, kReplicaVariable,
    kRunIdVariable, kShardsVariable, kMinReplicasVariable, kMaxReplicasVariable, kAuditVariable,
    kMaxSkippedVariable, kKeepStepsVariable, kDrainVariable, kWatchdogVariable,
    kCheckpointDirVariable, kAutoSaveVariable, kCheckpointEveryVariable, kCheckpointStepsVariable,
    kResumeAnywayVariable, kEventsVariable, kLogVariable, kBackendVariable, kNcclVariable,
    kBabyVariable, kPythonVariable,
    // The launcher sets these.
    kLauncherPipeVariable, kStatusPageVariable, kSnapshotsVariable, kGpuShortageVariable,
    kRunFolderVariable, "STAYLINE_FORK_SERVER"};

// Levenshtein's.
size_t EditDistance(absl::string_view a, absl::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// For a name that is not known. Returns whether it has something to say.
bool CheckSpelling(const std::string& name, const Findings& findings) {
  const std::string upper = absl::AsciiStrToUpper(name);
  const auto distance = [&upper](const char* known) { return EditDistance(upper, known); };
  const char* const closest = std::ranges::min(kKnownVariables, {}, distance);
  // Kubernetes sets these for a service such as stayline-lighthouse.
  if (absl::StrContains(name, "_PORT") || absl::StrContains(name, "_SERVICE_HOST")) return false;
  // Up to a third of what follows the prefix may be wrong.
  if (kPrefix.size() + (3 * distance(closest)) <= name.size() + 1) {
    findings.Problem(absl::StrCat(name, " has no effect"),
                     absl::StrCat("Rename it to ", closest, "."));
    return true;
  }
  if (!absl::StartsWith(upper, kPrefix)) return false;
  findings.Warning(absl::StrCat(name, " is not one of Stayline's, and has no effect"),
                   "Unset it, unless a program of yours reads it.");
  return true;
}

absl::Status CheckChoice(const char* variable, const std::vector<std::string>& choices,
                         const char* expected) {
  const std::string value = absl::AsciiStrToLower(Environment(variable));
  if (value.empty() || std::ranges::count(choices, value) > 0) return absl::OkStatus();
  return Error(kBadArgument, variable, " is '", Printable(Environment(variable), kMaxNameBytes),
               "'; expected ", expected);
}

absl::Status CheckEventLog() {
  const std::filesystem::path path = Environment(kEventsVariable);
  if (path.empty()) return absl::OkStatus();
  // With no O_CREAT, so as to leave nothing behind.
  if (Fd(open(path.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_CLOEXEC)).valid() ||
      (errno == ENOENT && access((path.parent_path() / ".").c_str(), W_OK | X_OK) == 0)) {
    return absl::OkStatus();
  }
  const int error = errno;
  return ErrnoError("cannot open the event log " + path.native(), error);
}

// What a replica does with the environment before it connects, as `stayline run` would start it.
absl::Status CheckValues(const Flags& flags) {
  ManagerOptions options;
  options.lighthouse = "unused:1";
  options.replica = Setting("", kReplicaVariable, "replica-0");
  options.checkpoints.folder = flags.checkpoint_dir;
  RETURN_IF_ERROR(Resolve(options).status());
  RETURN_IF_ERROR(net::CallOptions::Of({}).status());
  if (!Environment(kInterfaceVariable).empty()) RETURN_IF_ERROR(net::ChooseAddress({}).status());
  RETURN_IF_ERROR(CheckChoice(kBackendVariable, {"host", "nccl"}, "host or nccl"));
  RETURN_IF_ERROR(
      CheckChoice(kLogVariable, {"info", "warn", "warning", "off"}, "info, warn or off"));
  return CheckEventLog();
}

}  // namespace

// NOLINTBEGIN(concurrency-mt-unsafe): the check's process has one thread.
void CheckVariables(const Flags& flags, const Findings& findings) {
  bool clean = true;
  std::map<std::string, std::string> values;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    std::pair<std::string, std::string> variable = absl::StrSplit(*entry, absl::MaxSplits('=', 1));
    if (std::ranges::count(kKnownVariables, variable.first) > 0) {
      values.insert(std::move(variable));
    } else if (CheckSpelling(variable.first, findings)) {
      clean = false;
    }
  }

  // A replica stops at the first bad value. To find all, they are put back one at a time.
  for (const auto& [name, value] : values) unsetenv(name.c_str());
  if (const absl::Status status = CheckValues(flags); !status.ok()) {
    return findings.Problem(status.message(), "Correct or unset RANK and WORLD_SIZE.");
  }
  std::vector<std::string> names;
  for (const std::string name : kKnownVariables) {
    if (!values.contains(name)) continue;
    setenv(name.c_str(), values[name].c_str(), 1);
    if (name != kPythonVariable) names.push_back(name);  // The wheel's command sets that one.
    if (const absl::Status status = CheckValues(flags); !status.ok()) {
      findings.Problem(status.message(), absl::StrCat("Correct or unset ", name, "."));
      unsetenv(name.c_str());
      clean = false;
    }
  }
  if (clean) findings.Ok(names.empty() ? "none of Stayline's is set" : absl::StrJoin(names, ", "));
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace stayline::cli::doctor
