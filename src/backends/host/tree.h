// A round over the tree of a large group: one message up each edge, and one down. It is how such a
// group compares descriptors, and it carries small collectives along. That takes twice the depth in
// message delays, and a rank handles at most kFanOut + 1 messages each way.
//
// Descriptors travel as runs of equal ones, so a message is short unless they differ.
//
// A rank cannot see who holds up a neighbour. So once it has waited for long, it tells each
// neighbour which ranks it knows to be absent, and those do the same at once. By the deadline all
// know whom to name.

#ifndef STAYLINE_BACKENDS_HOST_TREE_H_
#define STAYLINE_BACKENDS_HOST_TREE_H_

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

#include "backends/host/mesh.h"
#include "backends/host/topology.h"
#include "group/descriptor.h"

namespace stayline::host {

// For the thread that has the mesh.
class Tree {
 public:
  // Turns all ranks' bytes, joined in rank order, into those that go back to all.
  using AtRoot = absl::FunctionRef<absl::StatusOr<std::vector<std::byte>>(Bytes)>;

  // `mesh` outlives it.
  Tree(Mesh& mesh, const Topology& topology);

  // Fills in the other ranks' `descriptors`, and returns the result of `at_root`, which lasts until
  // the next call. The root calls that only once it has filled them in, and only if they match.
  absl::StatusOr<Bytes> Round(std::span<Descriptor> descriptors, Bytes own, AtRoot at_root);

  // For a rank that is between operations, so that no news stops at it. Returns when there was
  // some, or at Mesh::Wake; with an error if a neighbour is gone.
  absl::Status Listen();

 private:
  struct Header {
    uint64_t runs = 0;  // None in a list of the absent.
    uint64_t bytes = 0;
    // A child says nothing after its message, so that says when it wants to know who is absent.
    int64_t ask_in_micros = 0;
  };

  struct Neighbor {
    Rank rank;
    Header header = {};
    bool in_body = false;
    bool listening = false;
    std::vector<std::byte> body = {};
    bool delivered = false;  // Its message of this round is in `header` and `body`.
    Header after = {};       // Nothing should come here, but a wait for it notices a loss.
    // The absent on its side of the edge as it has said, and on this side as it has been told.
    std::optional<std::vector<Rank>> absent = {};
    std::optional<std::vector<Rank>> told = {};
  };

  // Waits until all of `awaited` have delivered.
  absl::Status Await(std::span<const Neighbor> awaited);
  // Takes in what has come from all neighbours, and listens for more.
  absl::Status Hear();
  absl::Status Hear(Neighbor& neighbor);
  // Those on all sides but that of `except`.
  std::vector<Rank> Absent(const Neighbor* except) const;
  void TellOfAbsent();
  // Waits for news from a neighbour, or for `until`. Tells of the absent first, once that is due.
  absl::Status Sleep(absl::Time until);
  void Send(Rank to, const Header& header, Bytes runs, Bytes bytes);

  Mesh& mesh_;
  std::vector<Neighbor> neighbors_;
  std::span<Neighbor> children_;
  Neighbor* parent_ = nullptr;

  // Of this round.
  bool begun_ = false;
  bool sent_up_ = false;
  absl::Time ask_at_ = absl::InfiniteFuture();  // When somebody wants to know who is absent.
  std::list<std::vector<std::byte>> sending_;
  std::vector<std::byte> result_;
};

}  // namespace stayline::host

#endif  // STAYLINE_BACKENDS_HOST_TREE_H_
