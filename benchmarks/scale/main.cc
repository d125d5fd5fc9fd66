// Runs a job of many replicas on this machine, a process each, through steps and kills. It prints a
// row of a table: of times, or with --traffic of what each replica sends and receives over TCP.

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <functional>
#include <map>
#include <numeric>
#include <span>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/time/clock.h"

#include "base/clock.h"
#include "benchmarks/figures.h"
#include "benchmarks/scale/sockets.h"
#include "net/address.h"
#include "stayline/stayline.h"

namespace stayline::bench {
namespace {

constexpr int kKills = 7;

struct Flags {
  std::string lighthouse;
  int replicas = 8;
  size_t floats = 256;
  int steps = 100;
  bool traffic = false;
};

// In memory that all processes share.
struct Report {
  std::atomic<int64_t> step;          // Committed.
  std::atomic<int64_t> members;       // Of that step.
  std::atomic<int64_t> changed_at;    // The first commit with that many, in microseconds.
  std::atomic<int64_t> stop_at_step;  // From the parent.
};

int64_t Micros() { return absl::ToUnixMicros(SteadyNow()); }

[[noreturn]] void Train(const Flags& flags, int index, Report& report) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const NetworkOptions network = {.transport = flags.traffic ? Transport::kTcp : Transport::kAuto,
                                  .interface = "lo"};
  ManagerOptions options = {.lighthouse = flags.lighthouse,
                            .replica = absl::StrFormat("replica-%04d", index),
                            .min_replicas = std::max(1, flags.replicas - kKills),
                            .network = network};
  options.checkpoints.auto_save = false;
  const auto manager =
      Check(Manager::Create(Check(ProcessGroupWrapper::Create({.network = network})), options));
  std::vector<float> weights(flags.floats);
  Check(manager->RegisterBuffer("weights", Buffer::Of(weights)));
  for (std::vector<float> gradient;;) {
    while (report.step >= report.stop_at_step) absl::SleepFor(absl::Milliseconds(200));
    const StepInfo step = Check(manager->StartStep());
    // A replica that has healed has the job's count of steps in its weights.
    if (weights.back() != static_cast<float>(step.number))
      Check(absl::DataLossError("wrong weights"));
    gradient.assign(flags.floats, 1);
    manager->AllReduce(Buffer::Of(gradient));
    if (!Check(manager->Commit()).committed) continue;
    std::ranges::transform(weights, gradient, weights.begin(), std::plus());
    if (report.members != std::ssize(step.members)) report.changed_at = Micros();
    report.members = std::ssize(step.members);
    report.step = step.number + 1;
  }
}

class Fleet {
 public:
  explicit Fleet(const Flags& flags)
      : port_(Check(net::HostPort::Parse(flags.lighthouse)).port),
        reports_(
            static_cast<Report*>(mmap(nullptr, flags.replicas * sizeof(Report),
                                      PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {
    for (int index = 0; index < flags.replicas; ++index) {
      reports_[index].stop_at_step = INT64_MAX;
      pids_[index] = fork();
      if (pids_[index] == 0) Train(flags, index, reports_[index]);
    }
    AwaitQuorum();
  }

  ~Fleet() {
    for (const auto& [index, pid] : pids_) kill(pid, SIGKILL);
    while (wait(nullptr) > 0) {
    }
  }

  int64_t step() const { return reports_[pids_.begin()->first].step; }

  // Returns the microseconds that each took.
  double Run(int steps) const {
    const int64_t first = step() + 1;
    Await([&](const Report& report) { return report.step >= first; });
    const int64_t start = Micros();
    const int64_t from = step();
    Await([&](const Report& report) { return report.step >= from + steps; });
    return static_cast<double>(Micros() - start) / static_cast<double>(step() - from);
  }

  // Returns the microseconds until every survivor has committed a step without it.
  double Kill(size_t place) {
    const auto victim = std::next(pids_.begin(), static_cast<ptrdiff_t>(place % pids_.size()));
    const int64_t start = Micros();
    kill(victim->second, SIGKILL);
    waitpid(victim->second, nullptr, 0);
    pids_.erase(victim);
    AwaitQuorum();
    int64_t last = 0;
    for (const auto& [index, pid] : pids_)
      last = std::max<int64_t>(last, reports_[index].changed_at);
    return static_cast<double>(last - start);
  }

  // Has all stand still at one step, so that their sockets can be read.
  std::pair<int64_t, std::map<int, Descriptors>> Inspect() const {
    const int64_t at = step() + (pids_.size() > 20 ? 5 : 500);
    for (const auto& [index, pid] : pids_) reports_[index].stop_at_step = at;
    Await([&](const Report& report) { return report.step >= at; });
    std::map<int, Descriptors> all;
    for (const auto& [index, pid] : pids_) all[index] = Descriptors::Of(pid, port_);
    for (const auto& [index, pid] : pids_) reports_[index].stop_at_step = INT64_MAX;
    return {at, all};
  }

 private:
  void AwaitQuorum() const {
    Await([&](const Report& report) { return report.members == std::ssize(pids_); });
  }

  void Await(const std::function<bool(const Report&)>& reached) const {
    for (const auto& [index, pid] : pids_) {
      while (!reached(reports_[index])) {
        if (waitpid(-1, nullptr, WNOHANG) > 0) Check(absl::InternalError("a replica has ended"));
        absl::SleepFor(absl::Milliseconds(2));
      }
    }
  }

  const uint16_t port_;
  Report* const reports_;
  std::map<int, pid_t> pids_;  // Of those that live, by index.
};

// "mean (most)" over the replicas.
std::string Spread(const std::map<int, Descriptors>& all,
                   const std::function<double(int, const Descriptors&)>& figure) {
  Samples figures;
  for (const auto& [index, own] : all) figures.push_back(figure(index, own));
  const double mean = std::reduce(figures.begin(), figures.end()) / static_cast<double>(all.size());
  return absl::StrFormat("%.*f (%.0f)", mean < 10 ? 1 : 0, mean, std::ranges::max(figures));
}

void PrintTimes(const Flags& flags, Fleet& fleet) {
  fleet.Run(flags.steps / 2);
  const double step = fleet.Run(flags.steps);
  Samples kills;
  // The first is of the leader, which is also the root of the tree.
  for (size_t kill = 0; kill < kKills; ++kill) {
    kills.push_back(fleet.Kill(kill * 37));
    fleet.Run(1 + (flags.steps / 10));
  }
  const auto count = [](int, const Descriptors& own) { return own.count; };
  absl::PrintF("| %d | %d KiB | %s | %s | %s | %s |\n", flags.replicas,
               flags.floats * sizeof(float) >> 10, TimeText(step), TimeText(Median(kills)),
               TimeText(std::ranges::max(kills)), Spread(fleet.Inspect().second, count));
}

void PrintTraffic(const Flags& flags, Fleet& fleet) {
  const auto start = fleet.Inspect();
  fleet.Run(flags.steps);
  const auto steady = fleet.Inspect();
  fleet.Kill(flags.replicas / 2);
  const auto after = fleet.Inspect();

  const auto for_a_step = [&](int64_t Traffic::* field) {
    return Spread(steady.second, [&](int index, const Descriptors& own) {
      return static_cast<double>(own.Since(start.second.at(index), false).*field) /
             static_cast<double>(steady.first - start.first);
    });
  };
  const auto for_the_kill = [&](int64_t Traffic::* field) {
    return Spread(after.second, [&](int index, const Descriptors& own) {
      return static_cast<double>(own.Since(steady.second.at(index), true).*field);
    });
  };
  const auto made = [&](int index, const Descriptors& own) {
    return static_cast<double>(std::ranges::count_if(own.connections, [&](const auto& one) {
      return !steady.second.at(index).connections.contains(one.first);
    }));
  };
  absl::PrintF("| %d | %s | %s | %s | %s | %s |\n", flags.replicas, for_a_step(&Traffic::messages),
               for_a_step(&Traffic::bytes), for_the_kill(&Traffic::messages),
               for_the_kill(&Traffic::bytes), Spread(after.second, made));
}

int Main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Runs a job of many replicas on this machine.");
  app.add_option("--lighthouse", flags.lighthouse, "Its host:port")->required();
  app.add_option("--replicas", flags.replicas)->check(CLI::Range(kKills + 1, 4096));
  app.add_option("--floats", flags.floats, "In the gradient")->check(CLI::PositiveNumber);
  app.add_option("--steps", flags.steps, "To time")->check(CLI::PositiveNumber);
  app.add_flag("--traffic", flags.traffic, "Use TCP, and count what passes");
  CLI11_PARSE(app, argc, argv);
  Fleet fleet(flags);
  flags.traffic ? PrintTraffic(flags, fleet) : PrintTimes(flags, fleet);
  return 0;
}

}  // namespace
}  // namespace stayline::bench

int main(int argc, char** argv) { return stayline::bench::Main(argc, argv); }
