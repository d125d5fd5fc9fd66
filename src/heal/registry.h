// The state that a program has registered, and the calls to its hooks.

#ifndef STAYLINE_HEAL_REGISTRY_H_
#define STAYLINE_HEAL_REGISTRY_H_

#include <map>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#include "heal/snapshot.h"
#include "protocol/messages.h"
#include "stayline/state.h"

namespace stayline::heal {

// For the training thread only.
class Registry {
 public:
  absl::Status Add(const std::string& name, StateHooks hooks);
  absl::Status AddBuffer(const std::string& name, const Buffer& buffer, StateKind kind);
  absl::Status AddSetting(const std::string& name, std::string value);

  protocol::Layout layout() const;

  // What the save hooks give, with no version. Read it through a StateCapture.
  absl::StatusOr<Snapshot> View() const;

  // Taking over the state that `incoming` describes: check that it fits, which changes nothing; get
  // the buffers to fill; and load the rest once they are full.
  absl::Status CheckFits(const Snapshot& incoming, const ReplicaName& source) const;
  // The first half of that, which leaves out the buffers and so calls no hook.
  absl::Status CheckLayout(const Snapshot& incoming, const ReplicaName& source) const;
  // Makes `incoming` pass that check whatever its settings and signatures, if its buffers fit.
  void Adopt(Snapshot& incoming) const;
  absl::StatusOr<Snapshot> Allocate(const Snapshot& incoming) const;
  absl::Status Load(const Snapshot& incoming) const;

  const std::map<std::string, StateHooks>& hooks() const { return hooks_; }
  // Calls the `reshard` hook of that state, or else its `load`.
  absl::Status Reshard(const std::string& name, const std::vector<SavedState>& shards) const;

 private:
  // The buffers of `piece` on this replica: the present ones, or with `allocate` new ones.
  absl::StatusOr<State> Counterpart(const Piece& piece, bool allocate) const;

  std::map<std::string, StateHooks> hooks_;
  std::map<std::string, std::string> settings_;
};

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_REGISTRY_H_
