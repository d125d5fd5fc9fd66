#include "manager/settings.h"

#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"

#include "base/environment.h"
#include "base/random.h"
#include "base/status.h"
#include "base/switch.h"
#include "base/text.h"
#include "manager/standalone.h"
#include "net/interface.h"
#include "protocol/checks.h"

namespace stayline {
namespace {

// Where the process was started, which is what a relative path in a variable is meant from. The
// program may have changed its directory by the time that it makes a Manager.
const std::filesystem::path kFirstDirectory = [] {
  std::error_code error;
  return std::filesystem::current_path(error);
}();

absl::Status Unreadable(const char* variable, const char* expected) {
  return Error(kBadArgument, variable, " is '", Printable(Environment(variable), kMaxNameBytes),
               "'; expected ", expected);
}

// Each takes the option from the variable, unless the program has set it.
template <std::integral Int>
absl::Status Default(Int& option, const char* variable) {
  const std::string text = Environment(variable);
  if (option != 0 || text.empty() || absl::SimpleAtoi(text, &option)) return absl::OkStatus();
  return Unreadable(variable, "a number");
}

absl::Status Default(std::optional<bool>& option, const char* variable,
                     std::optional<bool> fallback = false) {
  ASSIGN_OR_RETURN(option, ReadSwitch(option, variable));
  if (!option.has_value()) option = fallback;
  return absl::OkStatus();
}

absl::Status Default(std::optional<absl::Duration>& option, const char* variable,
                     std::optional<absl::Duration> fallback) {
  const std::string text = Environment(variable);
  if (!option.has_value() && !text.empty()) {
    ASSIGN_OR_RETURN(option, ParseDuration(variable, text));
  }
  if (!option.has_value()) option = fallback;
  return absl::OkStatus();
}

absl::Status ResolveShards(ManagerOptions& options) {
  const bool launched = !Environment("MASTER_ADDR").empty() && !Environment("RANK").empty();
  if (options.shard_count == 0) {
    RETURN_IF_ERROR(Default(options.shard_count, kShardsVariable));
    if (launched) RETURN_IF_ERROR(Default(options.shard_count, "WORLD_SIZE"));
    if (options.shard_count > 1) RETURN_IF_ERROR(Default(options.shard, "RANK"));
    if (options.shard_count == 0) options.shard_count = 1;
  }
  options.replica = Setting(options.replica, kReplicaVariable);
  if (!options.replica.empty()) return absl::OkStatus();
  if (options.shard_count == 1) {
    options.replica = absl::StrCat(net::HostName(), "-", getpid());
    return absl::OkStatus();
  }
  if (!launched) {
    return Error(kBadArgument, "the shards of a replica find each other by its name: set ",
                 kReplicaVariable, ", or start them with torchrun or `stayline run --shards`");
  }
  const std::string master = Environment("MASTER_ADDR");
  const bool local = master == "localhost" || master == "::1" || absl::StartsWith(master, "127.");
  options.replica = absl::StrCat(local ? net::HostName() : master, "-", Environment("MASTER_PORT"));
  return absl::OkStatus();
}

absl::Status ResolveCheckpoints(CheckpointOptions& options) {
  const std::string given(absl::StripAsciiWhitespace(options.folder));
  const std::string named = Environment(kCheckpointDirVariable);
  if (!given.empty()) {
    std::error_code error;
    options.folder = std::filesystem::absolute(given, error);
  } else if (!named.empty()) {
    options.folder = kFirstDirectory / named;
  } else if (!options.folder.empty() || IsBlank(kCheckpointDirVariable)) {
    return Error(kBadArgument, "the name of the checkpoint folder is empty; give one, or unset ",
                 kCheckpointDirVariable);
  }
  RETURN_IF_ERROR(Default(options.auto_save, kAutoSaveVariable, true));
  if (options.folder.empty() && !*options.auto_save &&
      (options.steps != 0 || options.every.has_value())) {
    return Error(kBadArgument, "checkpoints need a folder, as auto_save is off");
  }
  RETURN_IF_ERROR(Default(options.steps, kCheckpointStepsVariable));
  RETURN_IF_ERROR(Default(options.resume_anyway, kResumeAnywayVariable));
  return Default(options.every, kCheckpointEveryVariable, std::nullopt);
}

absl::Status CheckRanges(const ManagerOptions& options) {
  for (const auto& [name, span] :
       {std::pair("timeout", options.timeout),
        std::pair("connect_timeout", options.connect_timeout),
        std::pair("watchdog", *options.watchdog),
        std::pair("checkpoints.every", options.checkpoints.every.value_or(absl::Hours(1)))}) {
    if (span <= absl::ZeroDuration()) return Error(kBadArgument, name, " must be positive");
  }
  using Range = std::tuple<const char*, int64_t, int>;
  for (const auto& [name, value, least] :
       {Range("initial_step", options.initial_step, 0), Range("max_vetoes", options.max_vetoes, 1),
        Range("audit_steps", options.audit_steps, 0),
        Range("max_skipped_samples", options.max_skipped_samples, 0),
        Range("checkpoints.steps", options.checkpoints.steps, 0),
        Range("checkpoints.keep", options.checkpoints.keep, 1)}) {
    if (value < least) return Error(kBadArgument, name, " is ", value, "; the least is ", least);
  }
  return protocol::CheckHello(IdentityOf(options));
}

}  // namespace

absl::StatusOr<ManagerOptions> Resolve(ManagerOptions options) {
  options.lighthouse = Setting(options.lighthouse, kLighthouseVariable);
  options.job = Setting(options.job, kJobVariable, "default");
  options.run_id = Setting(options.run_id, kRunIdVariable);
  options.events_path = Setting(options.events_path, kEventsVariable);
  RETURN_IF_ERROR(ResolveShards(options));
  if (options.min_replicas == 0 && Environment(kMinReplicasVariable).empty()) {
    options.min_replicas = 1;
  }
  RETURN_IF_ERROR(Default(options.min_replicas, kMinReplicasVariable));
  RETURN_IF_ERROR(Default(options.max_replicas, kMaxReplicasVariable));
  RETURN_IF_ERROR(Default(options.audit_steps, kAuditVariable));
  RETURN_IF_ERROR(Default(options.max_skipped_samples, kMaxSkippedVariable));
  RETURN_IF_ERROR(Default(options.drain_on_sigterm, kDrainVariable, std::nullopt));
  RETURN_IF_ERROR(Default(options.keep_steps, kKeepStepsVariable));
  RETURN_IF_ERROR(Default(options.watchdog, kWatchdogVariable, absl::Seconds(30)));
  RETURN_IF_ERROR(ResolveCheckpoints(options.checkpoints));
  RETURN_IF_ERROR(CheckRanges(options));
  if (options.lighthouse.empty()) RETURN_IF_ERROR(CheckStandalone(options));
  return options;
}

protocol::Hello IdentityOf(const ManagerOptions& options) {
  // A nonce of its own makes a state differ from all others, so that all but one replica heal.
  // A checkpoint always gets one: nothing says that two of them are equal.
  const bool unique = options.init_sync || options.initial_step > 0;
  const Version version = {options.initial_step, {.nonce = unique ? RandomNonce() : 0}};
  return {.job = options.job,
          .replica = {options.replica},
          .shard = options.shard,
          .shard_count = options.shard_count,
          .incarnation = RandomNonce(),
          .run_id = options.run_id,
          .min_replicas = options.min_replicas,
          .standing = {.version = version},
          .max_replicas = options.max_replicas,
          .keeps_checkpoints = !options.checkpoints.folder.empty(),
          .auto_saves = options.checkpoints.auto_save.value_or(false)};
}

bool AwaitsFirstReplica(const ManagerOptions& options) {
  int index = 0;
  return options.init_sync && options.initial_step == 0 &&
         absl::SimpleAtoi(Environment(kReplicaIndexVariable), &index) && index > 0;
}

std::string SharedSettings(const ManagerOptions& options) {
  return absl::StrCat("initial_step ", options.initial_step.value(), ", audit_steps ",
                      options.audit_steps, " and ", options.checkpoints.folder.empty() ? "no " : "",
                      "checkpoints", *options.checkpoints.auto_save ? "" : ", without auto_save",
                      *options.keep_steps ? ", with keep_steps" : "");
}

}  // namespace stayline
