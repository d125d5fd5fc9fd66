#include "heal/restoration.h"

#include <utility>

#include "base/status.h"
#include "heal/staging.h"

namespace stayline::heal {

Restoration::Restoration(const Registry& registry, Origin origin, Progress& progress)
    : registry_(registry), origin_(std::move(origin)), progress_(progress) {
  progress_.Begin(origin_.manifest);
}

absl::StatusOr<std::unique_ptr<Restoration>> Restoration::FromPeers(const Registry& registry,
                                                                    const PullOptions& options,
                                                                    Progress& progress) {
  ASSIGN_OR_RETURN(Pull opened, Pull::Open(options));
  const auto pull = std::make_shared<const Pull>(std::move(opened));
  const auto check = [&registry, source = options.sources.front().name](Snapshot& manifest) {
    return registry.CheckFits(manifest, source);
  };
  const auto read = [pull, &progress](const auto& targets) {
    return pull->Into(targets, progress);
  };
  return std::make_unique<Restoration>(registry,
                                       Origin{.manifest = pull->manifest(),
                                              .check = check,
                                              .read = read,
                                              .timeout = options.timeout,
                                              .stop = options.stop,
                                              .on_progress = options.on_progress},
                                       progress);
}

absl::Status Restoration::Copy() {
  ASSIGN_OR_RETURN(copied_, progress_.CopyBuffers());
  return origin_.read(*copied_);
}

absl::Status Restoration::Overwrite() {
  if (progress_.has_copy() && !copied_.has_value()) RETURN_IF_ERROR(Copy());
  ASSIGN_OR_RETURN(own_, registry_.Allocate(origin_.manifest));
  const std::vector<StateBuffer> targets = own_.Buffers();
  if (!copied_.has_value()) {
    RETURN_IF_ERROR(AwaitStreams(targets, origin_.timeout, origin_.stop));
    return origin_.read(targets);
  }
  // A revocation must not end this wait, for the old state has been given up and the new is here.
  RETURN_IF_ERROR(AwaitStreams(targets, origin_.timeout, {}));
  Staging copier;
  for (size_t i = 0; i < targets.size(); ++i) {
    RETURN_IF_ERROR(copier.Copy((*copied_)[i].buffer, targets[i].buffer));
    origin_.on_progress();
  }
  return absl::OkStatus();
}

absl::Status Restoration::Load() {
  progress_.Clear();
  return origin_.load ? origin_.load() : registry_.Load(origin_.manifest);
}

}  // namespace stayline::heal
