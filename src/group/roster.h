// The members of a communicator, as its parts see them. It never changes, so any thread may read
// it.

#ifndef STAYLINE_GROUP_ROSTER_H_
#define STAYLINE_GROUP_ROSTER_H_

#include <string>
#include <vector>

#include "absl/status/statusor.h"

#include "stayline/process_group.h"

namespace stayline {

// Who is in a communicator, and what its errors call them.
class Roster {
 public:
  static constexpr int kMaxRanks = 4096;

  // Checks `options`, and finds `own_handle` in them.
  static absl::StatusOr<Roster> Create(const ConfigureOptions& options,
                                       const std::string& own_handle);

  // `names` is empty, or has one for each rank.
  Roster(std::string id, Rank rank, int size, std::vector<std::string> names);

  const std::string& id() const { return id_; }
  Rank rank() const { return rank_; }
  int size() const { return size_; }
  const std::vector<std::string>& names() const { return names_; }

  // All ranks but this one. They start after it and wrap around, so that ranks which go through
  // their peers in order do not all turn to the same one first.
  const std::vector<Rank>& peers() const { return peers_; }

  // "rank 2 (its name)", and a list of such.
  std::string Describe(Rank rank) const;
  std::string Describe(std::vector<Rank> ranks) const;

 private:
  std::string id_;
  Rank rank_;
  int size_ = 0;
  std::vector<Rank> peers_;
  std::vector<std::string> names_;
};

}  // namespace stayline

#endif  // STAYLINE_GROUP_ROSTER_H_
