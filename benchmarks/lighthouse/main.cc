// Loads a lighthouse on this machine with replicas that do not train, and prints a row of a table.

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <iostream>
#include <thread>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/strings/str_format.h"
#include "absl/synchronization/mutex.h"

#include "base/clock.h"
#include "base/status.h"
#include "benchmarks/lighthouse/fake_replicas.h"
#include "client/channel.h"
#include "codec/lighthouse.h"
#include "net/listener.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::bench {
namespace {

constexpr int kRounds = 7;
constexpr absl::Duration kHold = absl::Seconds(10);

struct Flags {
  std::string lighthouse;
  pid_t pid = 0;
  int jobs = 1;
  int replicas = 100;
  int shards = 1;
  bool flood = false;
};

using Job = std::vector<FakeReplicas::Session*>;

double ResidentKib(pid_t pid) {
  double pages = 0;
  std::ifstream(absl::StrCat("/proc/", pid, "/statm")) >> pages >> pages;
  return pages * getpagesize() / 1024;
}

absl::Duration ProcessorTime(pid_t pid) {
  clockid_t clock = 0;
  timespec used = {};
  clock_getcpuclockid(pid, &clock);
  clock_gettime(clock, &used);
  return absl::DurationFromTimespec(used);
}

// A replica of another job, which reads nothing, asks for quorums as fast as it can, and comes back
// whenever it is cut off.
void Flood(const client::Endpoint& lighthouse) {
  for (;;) {
    const auto stub = wire::Lighthouse::NewStub(client::Dial(lighthouse));
    grpc::ClientContext call;
    client::Authorize(call, lighthouse);
    const auto stream = stub->Session(&call);
    stream->Write(codec::Encode(protocol::Hello{.job = "flood", .replica = {"flood"}}));
    protocol::Ready ready = {.version = Version(), .shards = {{}}};
    for (ready.sequence = 1; stream->Write(codec::Encode(ready));) ++ready.sequence;
  }
}

// All shards but the first of each replica are left waiting for that, as they do while it loads.
Job Connect(FakeReplicas& fakes, const std::string& name, const Flags& flags) {
  Job job;
  for (int i = 0; i < flags.replicas; ++i) {
    protocol::Hello hello = {.job = name,
                             .replica = {absl::StrCat("replica-", i)},
                             .shard_count = flags.shards,
                             .incarnation = static_cast<uint64_t>(i),
                             .min_replicas = flags.replicas,
                             .standing = {.version = Version{Step(1000), {1, 1}}}};
    job.push_back(&fakes.Connect(hello));
    job.back()->Send(protocol::Layout{{{"model", "float32[1000000]"}}});
    hello.rendezvous = "";
    for (hello.shard = 1; hello.shard < flags.shards; ++hello.shard) fakes.Connect(hello);
  }
  return job;
}

// All give their quorum up at once, as after a failure. Times from the last `ready` to the last
// offer.
absl::StatusOr<absl::Duration> Reform(FakeReplicas& fakes, const Job& job,
                                      const std::string& handle) {
  const int offers = job[0]->offers + 1;
  const protocol::Hello& hello = job[0]->hello;
  const protocol::Ready ready = {
      .sequence = static_cast<uint64_t>(offers),
      .version = hello.standing.version,
      .shards = std::vector<protocol::Handles>(hello.shard_count, {handle, handle, handle})};
  for (FakeReplicas::Session* session : job) session->Send(ready);
  const absl::Time asked_at = SteadyNow();
  absl::Time last = asked_at;
  for (const FakeReplicas::Session* session : job) {
    fakes.RunUntil([&] { return session->offers == offers; });
    last = std::max(last, session->offered_at);
  }
  const protocol::Offer offer = job[0]->ParseOffer();
  if (offer.sequence != ready.sequence || offer.quorum->members.size() != job.size()) {
    return Error(kCorrupt, "the offer is not the one that was asked for");
  }
  return last - asked_at;
}

absl::Status Measure(const Flags& flags) {
  ASSIGN_OR_RETURN(const client::Endpoint lighthouse, client::Endpoint::Of(flags.lighthouse));
  ASSIGN_OR_RETURN(const net::Listener real, net::Listener::Open({.route_to = flags.lighthouse}));
  const double kib_before = ResidentKib(flags.pid);
  // The program ends without taking its sessions down one by one.
  static FakeReplicas& fakes = *new FakeReplicas(lighthouse);
  std::vector<Job> jobs(flags.jobs);
  for (int i = 0; i < flags.jobs; ++i) jobs[i] = Connect(fakes, absl::StrCat("job-", i), flags);
  fakes.AwaitWelcomes();
  if (flags.flood) std::thread(Flood, lighthouse).detach();

  // The first quorum also waits for the lighthouse's start.
  RETURN_IF_ERROR(Reform(fakes, jobs[0], real.handle()).status());
  const absl::Duration used_before = ProcessorTime(flags.pid);
  fakes.RunFor(kHold);
  const double load = absl::FDivDuration(ProcessorTime(flags.pid) - used_before, kHold);
  std::vector<absl::Duration> times(kRounds);
  for (absl::Duration& time : times) {
    ASSIGN_OR_RETURN(time, Reform(fakes, jobs[0], real.handle()));
    fakes.RunFor(absl::Milliseconds(500));
  }
  std::ranges::sort(times);
  const double kib = (ResidentKib(flags.pid) - kib_before) / static_cast<double>(fakes.size());
  absl::PrintF("| %d x %d x %d%s | %d | %d | %.0f KiB | %.0f%% | %d KiB | %d ms | %d ms |\n",
               flags.jobs, flags.replicas, flags.shards, flags.flood ? ", flooded" : "",
               fakes.size(), fakes.evicted(), kib, load * 100, jobs[0][0]->offer_bytes >> 10,
               absl::ToInt64Milliseconds(times[kRounds / 2]),
               absl::ToInt64Milliseconds(times.back()));
  return absl::OkStatus();
}

int Main(int argc, char** argv) {
  Flags flags;
  CLI::App app("Loads a lighthouse on this machine.");
  app.add_option("--lighthouse", flags.lighthouse, "Its host:port")->required();
  app.add_option("--pid", flags.pid, "Its process, whose memory and time are read")->required();
  app.add_option("--jobs", flags.jobs)->check(CLI::PositiveNumber);
  app.add_option("--replicas", flags.replicas, "In each job")
      ->check(CLI::Range(10, protocol::kMaxReplicas));
  app.add_option("--shards", flags.shards, "In each replica")->check(CLI::PositiveNumber);
  app.add_flag("--flood", flags.flood, "Add a client that sends without pause, and never reads");
  CLI11_PARSE(app, argc, argv);

  // The two share the machine, so the less time this program takes the better.
  mallopt(M_TRIM_THRESHOLD, INT_MAX);  // NOLINT(concurrency-mt-unsafe)
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  const absl::Status status = Measure(flags);
  if (!status.ok()) std::cerr << status.message() << "\n";
  std::fflush(stdout);
  std::_Exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
}

}  // namespace
}  // namespace stayline::bench

int main(int argc, char** argv) { return stayline::bench::Main(argc, argv); }
