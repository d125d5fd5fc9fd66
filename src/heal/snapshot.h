// All of a replica's state at one version, and its description on the wire.

#ifndef STAYLINE_HEAL_SNAPSHOT_H_
#define STAYLINE_HEAL_SNAPSHOT_H_

#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "stayline/ids.h"
#include "stayline/state.h"

namespace stayline::heal {

inline constexpr size_t kMaxMetadataBytes = size_t{16} << 20;
inline constexpr size_t kMaxManifestBytes = size_t{64} << 20;

struct Piece {
  std::string name;
  std::string signature;
  State state;
};

struct Snapshot {
  Version version;
  std::vector<Piece> pieces;  // By name.
  std::map<std::string, std::string> settings = {};

  // The buffers of all pieces, in the order by which requests number them.
  std::vector<StateBuffer> Buffers() const;
  size_t bytes() const;
};

// A manifest is a snapshot without the contents of its buffers, so those of a decoded one are null.
std::string EncodeManifest(const Snapshot& snapshot);
absl::StatusOr<Snapshot> DecodeManifest(const std::string& manifest);

// kRanksDisagree, naming the first difference, unless the lists have the same names and shapes.
absl::Status CheckSameBuffers(const std::vector<StateBuffer>& own,
                              const std::vector<StateBuffer>& theirs);

}  // namespace stayline::heal

#endif  // STAYLINE_HEAL_SNAPSHOT_H_
