// One process of a measurement: collectives_rank LIBRARY RANK SIZE FOLDER OPERATION:BYTES...
//
// Rank 0 prints "OPERATION:BYTES MICROSECONDS" for each case. With "footprint:BYTES" as the only
// case it prints what a group costs instead.

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <functional>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"

#include "base/clock.h"
#include "benchmarks/collectives/library.h"

namespace stayline::bench {
namespace {

constexpr int kBatches = 7;
constexpr absl::Duration kBatchTime = absl::Milliseconds(15);

std::unique_ptr<Library> Open(const std::string& name, const Place& place) {
  if (name == "gloo") return OpenGloo(place);
  if (name == "mpi" || name == "mpi_tcp") return OpenMpi();
  if (name == "memcpy") return OpenMemcpy(place);
  if (name == "loopback") return OpenLoopback(place);
  return OpenStayline(place, name == "stayline_tcp");
}

// Runs an all-reduce, checks its result, and leaves zeros, which any number of further sums keep.
void SumOnce(Library& library, int size, std::vector<float>& data) {
  std::ranges::fill(data, 1);
  library.Run("all_reduce", data, {});
  if (library.computes() &&
      std::ranges::count(data, static_cast<float>(size)) != std::ssize(data)) {
    Check(absl::InternalError("the sum is wrong"));
  }
  std::ranges::fill(data, 0);
}

// The median, over some batches of calls, of the mean time of a call.
absl::Duration Measure(Library& library, const std::function<void()>& call) {
  const auto time = [&](int calls) {
    library.Agree(0);
    const absl::Time start = SteadyNow();
    for (int i = 0; i < calls; ++i) call();
    return (SteadyNow() - start) / calls;
  };
  // Finding out how many calls fill a batch is also the warm-up.
  int calls = 1;
  while (library.Agree(static_cast<int>(time(calls) * calls < kBatchTime)) != 0) calls *= 2;
  std::vector<absl::Duration> times(kBatches);
  std::ranges::generate(times, [&] { return time(calls); });
  std::ranges::sort(times);
  return times[kBatches / 2];
}

// The resident set, shared pages included, in MiB.
double ResidentMiB(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

absl::Duration ProcessorTime() {
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  return absl::DurationFromTimeval(usage.ru_utime) + absl::DurationFromTimeval(usage.ru_stime);
}

void PrintFootprint(const std::string& name, const Place& place, size_t bytes) {
  std::vector<float> data(bytes / sizeof(float), 1);
  const double before = ResidentMiB("VmRSS:");
  const std::unique_ptr<Library> library = Open(name, place);
  for (int i = 0; i < 2; ++i) SumOnce(*library, place.size, data);
  const double scratch = ResidentMiB("VmHWM:") - before;
  library->Agree(0);
  const absl::Duration busy = ProcessorTime();
  absl::SleepFor(absl::Seconds(1));
  const absl::Duration idle = ProcessorTime() - busy;
  if (place.rank == 0)
    std::cout << "scratch " << scratch << "\nidle " << absl::ToDoubleMicroseconds(idle) << "\n";
}

void Main(const std::vector<std::string>& arguments) {
  const std::string& name = arguments.at(1);
  const Place place = {std::stoi(arguments.at(2)), std::stoi(arguments.at(3)), arguments.at(4)};
  std::unique_ptr<Library> library;
  for (const std::string& item : std::span(arguments).subspan(5)) {
    const std::pair<std::string, std::string> fields = absl::StrSplit(item, ':');
    const size_t bytes = std::stoul(fields.second);
    if (fields.first == "footprint") return PrintFootprint(name, place, bytes);
    if (library == nullptr) library = Open(name, place);
    std::vector<float> data(bytes / sizeof(float));
    std::vector<float> part(data.size() / place.size);
    SumOnce(*library, place.size, data);
    const absl::Duration time = Measure(*library, [&] { library->Run(fields.first, data, part); });
    if (library->rank() == 0) std::cout << item << " " << absl::ToDoubleMicroseconds(time) << "\n";
  }
  library->Agree(0);
}

}  // namespace

std::vector<std::string> Place::Exchange(const std::string& value) const {
  std::ofstream(folder / std::to_string(rank)) << value << "\n";
  std::vector<std::string> values(size);
  for (int peer = 0; peer < size; ++peer) {
    while (!std::getline(std::ifstream(folder / std::to_string(peer)), values[peer]).good()) {
      absl::SleepFor(absl::Milliseconds(1));
    }
  }
  return values;
}

}  // namespace stayline::bench

int main(int argc, char** argv) { stayline::bench::Main({argv, argv + argc}); }
