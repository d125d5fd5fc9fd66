#include "heal/restoration.h"

#include <new>

#include "base/status.h"
#include "heal/staging.h"

namespace stayline::heal {

absl::StatusOr<std::unique_ptr<Restoration>> Restoration::FromPeers(const Registry& registry,
                                                                    const PullOptions& options) {
  ASSIGN_OR_RETURN(Pull opened, Pull::Open(options));
  const auto pull = std::make_shared<const Pull>(std::move(opened));
  const auto check = [&registry, source = options.sources.front().name](Snapshot& manifest) {
    return registry.CheckFits(manifest, source);
  };
  return std::make_unique<Restoration>(
      registry, Origin{.manifest = pull->manifest(),
                       .check = check,
                       .read = [pull](const auto& targets) { return pull->Into(targets); },
                       .timeout = options.timeout,
                       .stop = options.stop,
                       .on_progress = options.on_progress});
}

absl::Status Restoration::Copy() {
  copy_.reset(new (std::nothrow) std::byte[bytes()]);
  if (copy_ == nullptr) return Error(kExhausted, "no memory to stage ", bytes(), " bytes");
  copied_ = origin_.manifest.Buffers();
  std::byte* next = copy_.get();
  for (StateBuffer& entry : copied_) {
    entry.buffer.data = std::exchange(next, next + entry.buffer.bytes());
  }
  return origin_.read(copied_);
}

absl::Status Restoration::Overwrite() {
  ASSIGN_OR_RETURN(own_, registry_.Allocate(origin_.manifest));
  const std::vector<StateBuffer> targets = own_.Buffers();
  if (copy_ == nullptr) {
    RETURN_IF_ERROR(AwaitStreams(targets, origin_.timeout, origin_.stop));
    return origin_.read(targets);
  }
  // A revocation must not end this wait, for the old state has been given up and the new is here.
  RETURN_IF_ERROR(AwaitStreams(targets, origin_.timeout, {}));
  Staging copier;
  for (size_t i = 0; i < targets.size(); ++i) {
    RETURN_IF_ERROR(copier.Copy(copied_[i].buffer, targets[i].buffer));
    origin_.on_progress();
  }
  return absl::OkStatus();
}

}  // namespace stayline::heal
