#include "heal/restore.h"

#include <memory>
#include <new>
#include <optional>
#include <utility>
#include <vector>

#include "base/status.h"
#include "heal/staging.h"

namespace stayline::heal {
namespace {

class Restoration {
 public:
  Restoration(const Registry& registry, const PullOptions& from)
      : registry_(registry), from_(from) {}

  size_t bytes() const { return bytes_; }

  absl::Status Open() {
    ASSIGN_OR_RETURN(pull_, Pull::Open(from_));
    bytes_ = manifest().bytes();
    return absl::OkStatus();
  }

  absl::Status Check() const { return registry_.CheckFits(manifest(), from_.sources.front().name); }

  absl::Status Stage() {
    staging_.reset(new (std::nothrow) std::byte[bytes_]);
    if (staging_ == nullptr) return Error(kExhausted, "no memory to stage ", bytes_, " bytes");
    staged_ = manifest().Buffers();
    std::byte* next = staging_.get();
    for (StateBuffer& entry : staged_) {
      entry.buffer.data = std::exchange(next, next + entry.buffer.bytes());
    }
    return pull_->Into(staged_);
  }

  absl::Status Overwrite() {
    ASSIGN_OR_RETURN(own_, registry_.Allocate(manifest()));
    const std::vector<StateBuffer> targets = own_.Buffers();
    if (staging_ == nullptr) {
      RETURN_IF_ERROR(AwaitStreams(targets, from_.timeout, from_.stop));
      return pull_->Into(targets);
    }
    // A revocation must not end this wait, for the old state has been given up and the new is here.
    RETURN_IF_ERROR(AwaitStreams(targets, from_.timeout, {}));
    Staging copier;
    for (size_t i = 0; i < targets.size(); ++i) {
      RETURN_IF_ERROR(copier.Copy(staged_[i].buffer, targets[i].buffer));
      from_.on_progress();
    }
    return absl::OkStatus();
  }

  absl::Status Load() const { return registry_.Load(manifest()); }

 private:
  const Snapshot& manifest() const { return pull_->manifest(); }

  const Registry& registry_;
  const PullOptions& from_;
  std::optional<Pull> pull_;
  size_t bytes_ = 0;
  std::unique_ptr<std::byte[]> staging_;
  std::vector<StateBuffer> staged_;
  Snapshot own_;
};

}  // namespace

absl::StatusOr<size_t> Restore(const Registry& registry, const PullOptions& from,
                               const RestoreOptions& how) {
  Restoration restoration(registry, from);
  RETURN_IF_ERROR(how.together([&] { return restoration.Open(); }));
  RETURN_IF_ERROR(how.together([&] { return restoration.Check(); }));
  if (how.stage) RETURN_IF_ERROR(how.together([&] { return restoration.Stage(); }));
  how.before_overwrite();
  RETURN_IF_ERROR(how.together([&] { return restoration.Overwrite(); }));
  RETURN_IF_ERROR(how.together([&] { return restoration.Load(); }));
  return restoration.bytes();
}

}  // namespace stayline::heal
