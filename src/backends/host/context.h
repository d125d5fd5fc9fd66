// What the algorithms of one communicator work with: its mesh, its shape, and the ranks' agreement
// on each operation.

#ifndef STAYLINE_BACKENDS_HOST_CONTEXT_H_
#define STAYLINE_BACKENDS_HOST_CONTEXT_H_

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

#include "backends/host/butterfly_plan.h"
#include "backends/host/mesh.h"
#include "backends/host/topology.h"
#include "backends/host/tree.h"
#include "group/descriptor.h"

namespace stayline::host {

// For one thread at a time, except as Mesh allows.
class Context {
 public:
  // `roster` outlives it.
  Context(const Roster& roster, Topology topology, std::unique_ptr<Links> links);

  const Roster& roster() const { return mesh_.roster(); }
  const Topology& topology() const { return topology_; }
  Mesh& mesh() { return mesh_; }
  const ButterflyPlan& butterfly();

  // Starts an operation. Nothing may be received before Agree. In a flat group sending may begin at
  // once, so that the check costs no round trip.
  void Begin(const Descriptor& descriptor, absl::Time now, absl::Duration timeout);
  // Waits for every rank's descriptor, unless it has, and checks that they match.
  absl::Status Agree();
  std::span<const Descriptor> descriptors() const { return descriptors_; }

  // These two are for a group that is not flat, and are as in Tree. The first includes Agree.
  absl::StatusOr<Bytes> ThroughRoot(Bytes own, Tree::AtRoot at_root);
  absl::Status Listen() { return tree_->Listen(); }

 private:
  absl::Status CheckDescriptors();

  const Topology topology_;
  Mesh mesh_;
  std::optional<Tree> tree_;
  std::optional<ButterflyPlan> butterfly_;
  std::vector<Descriptor> descriptors_;  // By rank.
  bool agreed_ = false;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_CONTEXT_H_
