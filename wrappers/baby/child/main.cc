// stayline-baby, the child of a ProcessGroupBaby. See child_channel.h for how it is started.

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"

#include "base/status.h"
#include "base/wire_version.h"
#include "wrappers/baby/child/child_worker.h"

namespace stayline::baby {
namespace {

// Returns only if it cannot begin.
absl::Status Run(const std::vector<std::string>& arguments) {
  uint32_t version = 0;
  if (arguments.size() != 3 || !absl::SimpleAtoi(arguments[1], &version)) {
    return Error(kBadArgument, "this is ProcessGroupBaby's helper, and not to be run by hand");
  }
  RETURN_IF_ERROR(CheckWireVersion("the library that has started this program", version));
  // NCCL's sockets, for one, are not closed on exec.
  closefrom(kSocketFd + 1);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // It is sent to whole process groups, and the parent may want one more step before it leaves.
  std::signal(SIGTERM, SIG_IGN);
  // The parent has died before that took effect, and there is nobody to tell.
  if (absl::StrCat(getppid()) != arguments[2]) _exit(1);

  ASSIGN_OR_RETURN(const net::Waiter waiter, net::Waiter::Create(absl::InfiniteDuration(), {}));
  Fd arena;
  ASSIGN_OR_RETURN(ChildChannel channel,
                   ChildChannel::Accept(net::Socket::Adopt(Fd(kSocketFd)), arena, waiter));
  ChildWorker worker(std::move(channel), std::move(arena));
  const std::jthread others([&worker] { worker.Serve(kOthers); });
  worker.Serve(kCollectives);
}

}  // namespace
}  // namespace stayline::baby

int main(int argc, char** argv) {
  const absl::Status error = stayline::baby::Run({argv, argv + argc});
  std::cerr << "stayline-baby: " << error.message() << "\n";
  return 2;
}
