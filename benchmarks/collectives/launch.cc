#include "benchmarks/collectives/launch.h"

#include <filesystem>
#include <iostream>
#include <memory>
#include <sstream>

#include "absl/cleanup/cleanup.h"
#include "cli/child.h"
#include "cli/pipe.h"

#include "base/clock.h"
#include "base/random.h"
#include "base/status.h"
#include "net/waiter.h"

namespace stayline::bench {
namespace {

using Command = std::vector<std::string>;

std::vector<Command> CommandsFor(const std::string& library, int ranks, const std::string& folder) {
  const std::string program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("collectives_rank");
  if (library.starts_with("mpi")) {
    return {{"mpirun",
             "--allow-run-as-root",
             "--oversubscribe",
             "-n",
             absl::StrCat(ranks),
             "--mca",
             "pml",
             "ob1",
             "--mca",
             "btl",
             library == "mpi" ? "self,vader" : "self,tcp",
             "--mca",
             "btl_tcp_if_include",
             "lo",
             "--mca",
             "oob_tcp_if_include",
             "lo",
             program,
             library,
             "0",
             absl::StrCat(ranks),
             folder}};
  }
  std::vector<Command> commands;
  for (int rank = 0; rank < ranks; ++rank) {
    commands.push_back({program, library, absl::StrCat(rank), absl::StrCat(ranks), folder});
  }
  return commands;
}

}  // namespace

absl::StatusOr<Figures> Launch(const std::string& library, int ranks,
                               const std::vector<std::string>& cases) {
  const auto folder =
      std::filesystem::temp_directory_path() / ("stayline-benchmark-" + RandomHex(8));
  std::filesystem::create_directory(folder);
  const absl::Cleanup remove = [&folder] { std::filesystem::remove_all(folder); };

  std::vector<std::unique_ptr<cli::Child>> children;
  for (Command& command : CommandsFor(library, ranks, folder)) {
    command.insert(command.end(), cases.begin(), cases.end());
    ASSIGN_OR_RETURN(children.emplace_back(), cli::Child::Spawn(command, {}));
  }

  Figures figures;
  const absl::Time deadline = SteadyNow() + absl::Minutes(5);
  for (const std::unique_ptr<cli::Child>& child : children) {
    std::vector<pollfd> exit = {{child->exit_fd(), POLLIN}};
    net::PollUntil(exit, deadline);
    const cli::ExitStatus status = child->Reap();
    cli::LineReader(child->err_fd(), [](absl::string_view line) { std::cerr << line; }).Finish();
    if (!status.ok()) return Error(kPeerLost, "a rank of ", library, " ", status.ToString());
    cli::LineReader(child->out_fd(), [&figures](absl::string_view line) {
      std::istringstream words{std::string(line)};
      if (std::string name; words >> name) words >> figures[name];
    }).Finish();
  }
  return figures;
}

}  // namespace stayline::bench
