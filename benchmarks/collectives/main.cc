// One table of scripts/bench, which starts this under mpirun:
//
//   collectives_benchmark host | tcp | crowded | network | encryption | others | baby | rebuilds
//   collectives_benchmark hosts NAMESPACE_PREFIX (blocks | cyclic)
//   collectives_benchmark footprint (auto | tcp) MIB

#include <fcntl.h>
#include <sched.h>

#include <optional>

#include "base/fd.h"
#include "base/status.h"
#include "benchmarks/collectives/table.h"

namespace stayline::bench {
namespace {

std::optional<Table> TableNamed(const std::string& name, const World& world) {
  const auto stayline = [&](const char* label, Transport transport) {
    return Table::Subject{label, StaylineSum(OpenGroup(world, transport)), true};
  };
  if (name == "host") {
    return Table{"One host, 2 ranks",
                 {stayline("Stayline", Transport::kAuto),
                  {"Open MPI", MpiSum(), true},
                  {"Gloo", GlooSum(world), true},
                  {"memcpy", Memcpy()}},
                 {{1, 0}, {2, 0}}};
  }
  if (name == "tcp") {
    return Table{"TCP, 2 ranks",
                 {stayline("Stayline", Transport::kTcp),
                  {"Open MPI", MpiSum(), true},
                  {"Gloo", GlooSum(world), true},
                  {"bare TCP", BareTcp(world)}},
                 {{1, 0}, {2, 0}}};
  }
  if (name == "crowded") {
    return Table{std::to_string(world.size()) + " ranks",
                 {stayline("Stayline", Transport::kAuto), {"Gloo", GlooSum(world), true}},
                 {{1, 0}}};
  }
  if (name == "network") {
    return Table{.title = "TCP, " + std::to_string(world.size()) + " ranks",
                 .subjects = {stayline("Stayline", Transport::kTcp),
                              {"Open MPI", MpiSum(), true},
                              {"Gloo", GlooSum(world), true}},
                 .ratios = {{1, 0}, {2, 0}},
                 .sizes = {kMiB, 4 * kMiB, 25 * kMiB, 100 * kMiB},
                 .rounds = 15};
  }
  if (name == "encryption") {
    const auto plain = OpenGroup(world, Transport::kTcp);
    const auto encrypted =
        OpenGroup(world, {.transport = Transport::kTcp, .interface = "lo", .encrypt = true});
    return Table{.title = "Encryption, 2 ranks",
                 .subjects = {{"one way, plain", StaylineBroadcast(plain)},
                              {"one way, TLS", StaylineBroadcast(encrypted)},
                              {"OpenSSL's cipher alone", BareCipher()},
                              {"all-reduce, plain", StaylineSum(plain), true},
                              {"all-reduce, TLS", StaylineSum(encrypted), true}},
                 .ratios = {{1, 0}, {1, 2}, {4, 3}},
                 .sizes = {8, 64 * kKiB, kMiB, 25 * kMiB, 100 * kMiB}};
  }
  if (name == "baby") {
    const std::shared_ptr<ProcessGroupBaby> owner = OpenBaby(world);
    return Table{"Baby group, one host, 2 ranks",
                 {stayline("direct", Transport::kAuto),
                  {"Baby, shared", StaylineSum(owner), true},
                  {"Baby, staged", StaylineSum(OpenBaby(world)), true}},
                 {{1, 0}, {2, 0}},
                 owner};
  }
  if (name != "others") return std::nullopt;
  const std::shared_ptr<ProcessGroup> group = OpenGroup(world, Transport::kAuto);
  return Table{"Other operations, one host, 2 ranks",
               {{"all_reduce", StaylineSum(group), true},
                {"bfloat16", StaylineSumOfBFloat16(group)},
                {"reduce_scatter", StaylineReduceScatter(group, true)},
                {"all_gather", StaylineAllGather(group, true)},
                {"all_reduce (out)", StaylineSumOutOfPlace(group)},
                {"reduce_scatter (out)", StaylineReduceScatter(group, false)},
                {"all_gather (out)", StaylineAllGather(group, false)}},
               {{1, 0}, {2, 0}, {3, 0}, {5, 4}, {6, 4}}};
}

// Moves this rank into one of the four network namespaces of benchmarks/hosts.sh. MPI has shared
// memory, and goes on working.
Table TableOnHosts(const World& world, const std::string& prefix, const std::string& order) {
  constexpr int kHosts = 4;
  const int host = order == "cyclic" ? world.rank() % kHosts : world.rank() * kHosts / world.size();
  const Fd network(open(absl::StrCat("/run/netns/", prefix, host).c_str(), O_RDONLY | O_CLOEXEC));
  if (setns(network.get(), CLONE_NEWNET) != 0) Check(ErrnoError("setns", errno));
  const std::string address = absl::StrCat("10.77.0.", host + 1);
  return {.title = absl::StrCat("4 hosts, ", world.size(), " ranks, placed: ", order),
          .subjects = {{"Stayline", StaylineSum(OpenGroup(world, {.interface = address})), true},
                       {"Gloo", GlooSum(world, address), true}},
          .ratios = {{1, 0}},
          .sizes = {kMiB, 4 * kMiB, 25 * kMiB},
          .rounds = 5};
}

void Main(const std::vector<std::string>& arguments) {
  const World world;
  if (arguments.size() == 4 && arguments[1] == "footprint") {
    PrintFootprint(world, arguments[2] == "tcp" ? Transport::kTcp : Transport::kAuto,
                   std::stoul(arguments[3]) * kMiB);
    return;
  }
  if (arguments.size() == 2 && arguments[1] == "rebuilds") return PrintRebuilds(world);
  const std::optional<Table> table =
      arguments.size() == 4 && arguments[1] == "hosts"
          ? TableOnHosts(world, arguments[2], arguments[3])
          : TableNamed(arguments.size() == 2 ? arguments[1] : "", world);
  if (!table.has_value()) Check(absl::InvalidArgumentError("no such table; run scripts/bench"));
  PrintTimes(world, *table);
  World::Max(0);  // No rank closes its connections while another still uses them.
}

}  // namespace
}  // namespace stayline::bench

int main(int argc, char** argv) { stayline::bench::Main({argv, argv + argc}); }
