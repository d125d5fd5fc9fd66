// The environment variables that Stayline reads.

#ifndef STAYLINE_BASE_ENVIRONMENT_H_
#define STAYLINE_BASE_ENVIRONMENT_H_

#include <cstdlib>
#include <string>

#include "absl/strings/ascii.h"

namespace stayline {

inline constexpr const char* kAuditVariable = "STAYLINE_AUDIT_STEPS";
inline constexpr const char* kAutoSaveVariable = "STAYLINE_AUTO_SAVE";
inline constexpr const char* kBabyVariable = "STAYLINE_BABY";
inline constexpr const char* kCheckpointDirVariable = "STAYLINE_CHECKPOINT_DIR";
inline constexpr const char* kCheckpointEveryVariable = "STAYLINE_CHECKPOINT_EVERY";
inline constexpr const char* kCheckpointStepsVariable = "STAYLINE_CHECKPOINT_STEPS";
inline constexpr const char* kDrainVariable = "STAYLINE_DRAIN_ON_SIGTERM";
inline constexpr const char* kEncryptVariable = "STAYLINE_ENCRYPT";
inline constexpr const char* kEventsVariable = "STAYLINE_EVENTS";
inline constexpr const char* kInterfaceVariable = "STAYLINE_INTERFACE";
inline constexpr const char* kJobVariable = "STAYLINE_JOB";
inline constexpr const char* kKeepStepsVariable = "STAYLINE_KEEP_STEPS";
inline constexpr const char* kLighthouseVariable = "STAYLINE_LIGHTHOUSE";
inline constexpr const char* kLogVariable = "STAYLINE_LOG";
inline constexpr const char* kMaxReplicasVariable = "STAYLINE_MAX_REPLICAS";
inline constexpr const char* kMaxSkippedVariable = "STAYLINE_MAX_SKIPPED_SAMPLES";
inline constexpr const char* kMinReplicasVariable = "STAYLINE_MIN_REPLICAS";
inline constexpr const char* kNcclVariable = "STAYLINE_NCCL";
inline constexpr const char* kReplicaVariable = "STAYLINE_REPLICA";
inline constexpr const char* kReplicaIndexVariable = "REPLICA_GROUP_ID";
inline constexpr const char* kResumeAnywayVariable = "STAYLINE_RESUME_ANYWAY";
inline constexpr const char* kRunIdVariable = "STAYLINE_RUN_ID";
inline constexpr const char* kShardsVariable = "STAYLINE_SHARDS";
inline constexpr const char* kTlsCaVariable = "STAYLINE_TLS_CA";
inline constexpr const char* kTlsCertVariable = "STAYLINE_TLS_CERT";
inline constexpr const char* kTlsKeyVariable = "STAYLINE_TLS_KEY";
inline constexpr const char* kTokenVariable = "STAYLINE_TOKEN";
inline constexpr const char* kTransportVariable = "STAYLINE_TRANSPORT";
inline constexpr const char* kWatchdogVariable = "STAYLINE_WATCHDOG";
// Private to `stayline run`: the pipe on which it hears of its replicas' events, the replica's
// StatusPage, the SnapshotStore, the run's own folder, and why NCCL cannot be used if there are too
// few GPUs.
inline constexpr const char* kLauncherPipeVariable = "STAYLINE_LAUNCHER_PIPE";
inline constexpr const char* kStatusPageVariable = "STAYLINE_STATUS_PAGE";
inline constexpr const char* kSnapshotsVariable = "STAYLINE_SNAPSHOT_STORE";
inline constexpr const char* kGpuShortageVariable = "STAYLINE_GPU_SHORTAGE";
inline constexpr const char* kRunFolderVariable = "STAYLINE_RUN_FOLDER";

// The variable's value without surrounding white space. Empty if it is not set.
inline std::string Environment(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

// Whether the variable is set to nothing, as by a shell variable that was not.
inline bool IsBlank(const char* variable) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  return std::getenv(variable) != nullptr && Environment(variable).empty();
}

// The first of `option`, the variable's value and `fallback` that is not empty.
inline std::string Setting(const std::string& option, const char* variable,
                           const std::string& fallback = "") {
  std::string value(absl::StripAsciiWhitespace(option));
  if (value.empty()) value = Environment(variable);
  return value.empty() ? fallback : value;
}

}  // namespace stayline

#endif  // STAYLINE_BASE_ENVIRONMENT_H_
