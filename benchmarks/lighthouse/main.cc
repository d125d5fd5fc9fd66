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
#include <utility>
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
#include "protocol/failover.h"
#include "stayline/wire/lighthouse.grpc.pb.h"

namespace stayline::bench {
namespace {

constexpr int kKills = 4;
constexpr absl::Duration kBetweenRounds = absl::Milliseconds(300);
constexpr absl::Duration kHold = absl::Seconds(10);

struct Flags {
  std::string lighthouse;
  pid_t pid = 0;
  int jobs = 1;
  int replicas = 100;
  int shards = 1;
  bool flood = false;
  bool presence = false;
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
    const auto stream = stub->Session(&call);
    stream->Write(codec::Encode(protocol::Hello{.job = "flood", .replica = {"flood"}}));
    protocol::Ready ready = {.version = Version(), .shards = {{}}};
    for (ready.sequence = 1; stream->Write(codec::Encode(ready));) ++ready.sequence;
  }
}

FakeReplicas::Session& Start(FakeReplicas& fakes, const protocol::Hello& hello, bool presence) {
  FakeReplicas::Session& session = fakes.Connect(hello);
  if (presence) session.presence = &fakes.Connect(protocol::PresenceHello(hello));
  session.Send(protocol::Layout{{{"model", "float32[1000000]"}}});
  return session;
}

// All shards but the first of each replica are left waiting for that, as they do while it loads.
Job Connect(FakeReplicas& fakes, const std::string& name, const Flags& flags) {
  Job job;
  for (int i = 0; i < flags.replicas; ++i) {
    protocol::Hello hello = {.job = name,
                             .replica = {absl::StrCat("replica-", i)},
                             .shard_count = flags.shards,
                             .incarnation = static_cast<uint64_t>(i),
                             .min_replicas = flags.replicas - 1,
                             .standing = {.version = Version{Step(1000), {1, 1}}}};
    job.push_back(&Start(fakes, hello, flags.presence));
    hello.rendezvous = "";
    for (hello.shard = 1; hello.shard < flags.shards; ++hello.shard) fakes.Connect(hello);
  }
  return job;
}

// Handles of the real size, which differ for each incarnation.
void Ask(FakeReplicas::Session& session, std::string handle, const protocol::Exit& exit = {}) {
  const protocol::Hello& hello = session.hello;
  handle.replace(0, 8, absl::StrFormat("%08x", hello.incarnation));
  session.told_of_change = false;
  session.Send(protocol::Ready{
      .sequence = static_cast<uint64_t>(session.offers + 1),
      .version = hello.standing.version,
      .shards = std::vector<protocol::Handles>(hello.shard_count, {handle, handle, handle}),
      .exit = exit});
}

// The first `asking` replicas of `job` ask at once, and the rest have done so. Times from then to
// the last offer.
absl::StatusOr<absl::Duration> Reform(FakeReplicas& fakes, const Job& job, size_t asking,
                                      const std::string& handle, const protocol::Exit& exit) {
  std::vector<int> offers;
  for (const FakeReplicas::Session* session : job) offers.push_back(session->offers + 1);
  for (size_t i = 0; i < asking; ++i) Ask(*job[i], handle, exit);
  const absl::Time asked_at = SteadyNow();
  absl::Time last = asked_at;
  for (size_t i = 0; i < job.size(); ++i) {
    fakes.RunUntil([&] { return job[i]->offers == offers[i]; });
    last = std::max(last, job[i]->offered_at);
  }
  const protocol::Offer& offer = job[0]->offer;
  if (std::cmp_not_equal(offer.sequence, offers[0]) || offer.quorum->members.size() != job.size()) {
    return Error(kCorrupt, "the offer is not the one that was asked for");
  }
  return last - asked_at;
}

void AwaitNewsOfChange(FakeReplicas& fakes, const Job& members) {
  for (const FakeReplicas::Session* session : members) {
    fakes.RunUntil([session] { return session->told_of_change; });
  }
}

// One member is killed, and then comes back as a new process. Adds the times of both quorums.
absl::Status KillAndRejoin(FakeReplicas& fakes, Job& job, const std::string& handle,
                           std::vector<absl::Duration>& times) {
  FakeReplicas::Session& victim = *job[job.size() / 2];
  std::erase(job, &victim);
  victim.Close();
  AwaitNewsOfChange(fakes, job);
  const protocol::FailureReport failure = {.quorum = job[0]->offer.quorum->id,
                                           .unreachable = {victim.hello.replica}};
  ASSIGN_OR_RETURN(times.emplace_back(), Reform(fakes, job, job.size(), handle,
                                                {.reason = "a peer is lost", .failure = failure}));
  fakes.RunFor(kBetweenRounds);

  protocol::Hello hello = victim.hello;
  hello.incarnation += protocol::kMaxReplicas;
  hello.standing.version = Version();
  FakeReplicas::Session& joiner = Start(fakes, hello, victim.presence != nullptr);
  Ask(joiner, handle);
  fakes.RunFor(kBetweenRounds);
  AwaitNewsOfChange(fakes, job);
  job.push_back(&joiner);
  ASSIGN_OR_RETURN(times.emplace_back(), Reform(fakes, job, job.size() - 1, handle,
                                                {.settled = job[0]->offer.quorum->id}));
  fakes.RunFor(kBetweenRounds);
  return absl::OkStatus();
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

  // The first quorum is not to wait for the lighthouse's start, which takes a heartbeat timeout.
  const size_t sessions = fakes.size();
  const absl::Duration used_before = ProcessorTime(flags.pid);
  fakes.RunFor(kHold);
  const double load = absl::FDivDuration(ProcessorTime(flags.pid) - used_before, kHold);
  Job& job = jobs[0];
  ASSIGN_OR_RETURN(const absl::Duration first, Reform(fakes, job, job.size(), real.handle(), {}));
  const size_t first_bytes = job[0]->offer_bytes;
  fakes.RunFor(kBetweenRounds);
  std::vector<absl::Duration> times;
  for (int i = 0; i < kKills; ++i) RETURN_IF_ERROR(KillAndRejoin(fakes, job, real.handle(), times));
  std::ranges::sort(times);
  const double kib = (ResidentKib(flags.pid) - kib_before) / static_cast<double>(sessions);
  absl::PrintF(
      "| %d x %d x %d%s%s | %d | %d | %.0f KiB | %.0f%% | %.1f KiB | %d ms | %d B | %d ms | %d ms "
      "|\n",
      flags.jobs, flags.replicas, flags.shards, flags.flood ? ", flooded" : "",
      flags.presence ? ", with presence" : "", sessions, fakes.evicted(), kib, load * 100,
      static_cast<double>(first_bytes) / 1024, absl::ToInt64Milliseconds(first),
      job[0]->offer_bytes, absl::ToInt64Milliseconds(times[times.size() / 2]),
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
  app.add_flag("--presence", flags.presence, "Add what replicas with a list of lighthouses send");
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
