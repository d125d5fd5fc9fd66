#include <sys/resource.h>

#include <algorithm>
#include <fstream>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

#include "base/clock.h"
#include "benchmarks/collectives/table.h"

namespace stayline::bench {
namespace {

// The resident set now ("VmRSS:") or at its peak ("VmHWM:"), shared pages included.
double ResidentMiB(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  double kib = 0;
  status >> kib;
  return kib / kKiB;
}

absl::Duration ProcessorTime() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return absl::DurationFromTimeval(usage.ru_utime) + absl::DurationFromTimeval(usage.ru_stime);
}

}  // namespace

void PrintFootprint(const World& world, Transport transport, size_t bytes) {
  std::vector<float> data(bytes / sizeof(float), 1);
  world.Exchange("");  // MPI makes its own connections before the measurement.
  const double before = ResidentMiB("VmRSS:");
  const absl::Time start = SteadyNow();
  const std::shared_ptr<ProcessGroup> group = OpenGroup(world, transport);
  const absl::Duration set_up = SteadyNow() - start;
  for (int i = 0; i < 2; ++i) Check(group->AllReduce(Buffer::Of(data)));
  if (std::ranges::count(data, static_cast<float>(world.size() * world.size())) !=
      std::ssize(data)) {
    Check(absl::InternalError("the sum is wrong"));
  }
  const double added = World::Max(ResidentMiB("VmHWM:") - before);

  const absl::Duration busy = ProcessorTime();
  absl::SleepFor(absl::Seconds(1));
  const double idle = World::Max(absl::ToDoubleMilliseconds(ProcessorTime() - busy));
  if (world.rank() != 0) return;
  std::cout << absl::StreamFormat("| %d | %s | %d MiB | %.0f ms | %.1f MiB | %.2f ms |\n",
                                  world.size(),
                                  transport == Transport::kTcp ? "TCP" : "shared memory",
                                  bytes / kMiB, absl::ToDoubleMilliseconds(set_up), added, idle);
}

}  // namespace stayline::bench
