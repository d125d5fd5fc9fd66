#include "heal/registry.h"

#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "device/memory.h"
#include "protocol/checks.h"

namespace stayline::heal {
namespace {

// Whatever its code, a hook's error must not be taken for a peer's failure, which would be retried.
absl::Status HookError(const std::string& name, const absl::Status& status) {
  if (status.ok()) return status;
  return Error(kBadArgument, "a hook of state '", name, "' failed: ", status.message());
}

absl::Status CheckLongName(absl::string_view what, const std::string& name) {
  if (!name.empty() && Printable(name, kMaxReasonBytes) == name) return absl::OkStatus();
  return Error(kBadArgument, "the name of a ", what, " must be 1 to ", kMaxReasonBytes,
               " bytes of printable UTF-8");
}

absl::Status CheckMemory(const Buffer& buffer) {
  RETURN_IF_ERROR(CheckBuffer(buffer));
  if (!OnGpu(buffer)) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Gpu* gpu, Gpu::Open(buffer.device.index));
  return buffer.count > 0 ? gpu->CheckOwns(buffer.data) : absl::OkStatus();
}

absl::StatusOr<State> Checked(const std::string& name, absl::StatusOr<State> state) {
  RETURN_IF_ERROR(HookError(name, state.status()));
  for (const StateBuffer& entry : state->buffers) {
    RETURN_IF_ERROR(Annotate(CheckMemory(entry.buffer), "state '", name, "'"));
  }
  return state;
}

}  // namespace

absl::Status Registry::Add(const std::string& name, StateHooks hooks) {
  RETURN_IF_ERROR(CheckLongName("state", name));
  if (hooks.save == nullptr) return Error(kBadArgument, "state '", name, "' has no save hook");
  hooks.signature = Printable(hooks.signature);
  if (!hooks_.emplace(name, std::move(hooks)).second) {
    return Error(kBadArgument, "state '", name, "' is already registered");
  }
  return absl::OkStatus();
}

absl::Status Registry::AddBuffer(const std::string& name, const Buffer& buffer, StateKind kind) {
  ASSIGN_OR_RETURN(State state, Checked(name, State{.buffers = {{name, buffer, kind}}}));
  return Add(name, {.signature = ShapeOf(buffer), .save = [state] { return state; }});
}

absl::Status Registry::AddSetting(const std::string& name, std::string value) {
  RETURN_IF_ERROR(CheckLongName("setting", name));
  if (settings_.emplace(name, std::move(value)).second) return absl::OkStatus();
  return Error(kBadArgument, "setting '", name, "' is already registered");
}

protocol::Layout Registry::layout() const {
  protocol::Layout layout = {.settings = settings_};
  for (const auto& [name, hooks] : hooks_) layout.signatures[name] = hooks.signature;
  return layout;
}

absl::StatusOr<Snapshot> Registry::View() const {
  Snapshot snapshot = {.settings = settings_};
  for (const auto& [name, hooks] : hooks_) {
    ASSIGN_OR_RETURN(State state, Checked(name, hooks.save()));
    snapshot.pieces.push_back({name, hooks.signature, std::move(state)});
  }
  return snapshot;
}

void Registry::Adopt(Snapshot& incoming) const {
  incoming.settings = settings_;
  for (Piece& piece : incoming.pieces) {
    if (hooks_.contains(piece.name)) piece.signature = hooks_.at(piece.name).signature;
  }
}

absl::Status Registry::CheckLayout(const Snapshot& incoming, const ReplicaName& source) const {
  protocol::Layout theirs = {.settings = incoming.settings};
  for (const Piece& piece : incoming.pieces) theirs.signatures[piece.name] = piece.signature;
  return protocol::CheckLayout(layout(), theirs, source);
}

absl::Status Registry::CheckFits(const Snapshot& incoming, const ReplicaName& source) const {
  RETURN_IF_ERROR(CheckLayout(incoming, source));
  for (const Piece& piece : incoming.pieces) {
    if (hooks_.at(piece.name).allocate == nullptr) {
      RETURN_IF_ERROR(Counterpart(piece, false).status());
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Snapshot> Registry::Allocate(const Snapshot& incoming) const {
  Snapshot targets = incoming;
  for (Piece& piece : targets.pieces) {
    ASSIGN_OR_RETURN(piece.state, Counterpart(piece, hooks_.at(piece.name).allocate != nullptr));
  }
  return targets;
}

absl::Status Registry::Load(const Snapshot& incoming) const {
  for (const Piece& piece : incoming.pieces) {
    const auto& load = hooks_.at(piece.name).load;
    if (load != nullptr) RETURN_IF_ERROR(HookError(piece.name, load(piece.state.metadata)));
  }
  return absl::OkStatus();
}

absl::Status Registry::Reshard(const std::string& name,
                               const std::vector<SavedState>& shards) const {
  const StateHooks& hooks = hooks_.at(name);
  if (hooks.reshard != nullptr) return HookError(name, hooks.reshard(shards));
  return HookError(name, hooks.load ? hooks.load(shards[0].state.metadata) : absl::OkStatus());
}

absl::StatusOr<State> Registry::Counterpart(const Piece& piece, bool allocate) const {
  const StateHooks& hooks = hooks_.at(piece.name);
  ASSIGN_OR_RETURN(State own,
                   Checked(piece.name, allocate ? hooks.allocate(piece.state) : hooks.save()));
  RETURN_IF_ERROR(Annotate(CheckSameBuffers(own.buffers, piece.state.buffers),
                           "this replica's state '", piece.name, "' differs from the job's"));
  return own;
}

}  // namespace stayline::heal
