#include "backends/nccl/launch_order.h"

#include <map>
#include <set>

#include "base/mutex.h"

namespace stayline::nccl {
namespace {

struct Turns {
  Mutex mutex;
  uint64_t next ABSL_GUARDED_BY(mutex) = 0;
  std::map<int, std::set<uint64_t>> open ABSL_GUARDED_BY(mutex);  // By GPU.
};

// Never destroyed: an abandoned thread may use it while the process exits.
Turns& AllTurns() {
  static auto& turns = *new Turns;
  return turns;
}

}  // namespace

LaunchTurn::LaunchTurn(const Gpu& gpu) : gpu_(gpu.index()) {
  Turns& turns = AllTurns();
  const MutexLock lock(turns.mutex);
  number_ = turns.next++;
  turns.open[gpu_].insert(number_);
}

bool LaunchTurn::due() const {
  Turns& turns = AllTurns();
  const MutexLock lock(turns.mutex);
  const std::set<uint64_t>& open = turns.open[gpu_];
  return !open.empty() && *open.begin() == number_;
}

void LaunchTurn::Pass() const {
  Turns& turns = AllTurns();
  const MutexLock lock(turns.mutex);
  turns.open[gpu_].erase(number_);
}

}  // namespace stayline::nccl
