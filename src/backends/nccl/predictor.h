// Lets a collective be launched before the ranks have compared their descriptors, though NCCL must
// never see two that differ.
//
// All ranks have the same past, so they predict the same next collective from it. A rank launches
// early only if its own is the predicted one; any other waits for the comparison. So whatever has
// been launched matches. If the comparison then fails, those kernels are aborted like any that wait
// for a peer in vain.

#ifndef STAYLINE_BACKENDS_NCCL_PREDICTOR_H_
#define STAYLINE_BACKENDS_NCCL_PREDICTOR_H_

#include <cstddef>
#include <cstdint>
#include <set>
#include <vector>

namespace stayline::nccl {

// Collectives go by their fingerprints. It predicts what followed the longest earlier run like the
// latest, and so learns any loop within three rounds.
class Predictor {
 public:
  // The longest loop that it can learn.
  static constexpr size_t kMemory = 4096;

  // Takes in the next collective, and returns whether it was predicted and is allowed.
  bool Observe(uint64_t collective);

  // From now on this one may be launched early. All ranks must say so at the same point.
  void Allow(uint64_t collective);

 private:
  size_t AfterLongestMatch() const;

  std::vector<uint64_t> past_;
  size_t next_ = 0;  // Where the prediction stands in `past_`. There is none at its end.
  std::set<uint64_t> allowed_;
};

}  // namespace stayline::nccl

#endif  // STAYLINE_BACKENDS_NCCL_PREDICTOR_H_
