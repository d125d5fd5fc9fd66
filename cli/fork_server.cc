#include "cli/fork_server.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/console.h"

#include "base/clock.h"
#include "base/status.h"
#include "net/waiter.h"
#include "warm_sources.h"

namespace stayline::cli {
namespace {

// A fork takes tens of milliseconds, and the supervisor does nothing else meanwhile.
constexpr absl::Duration kTimeToFork = absl::Seconds(3);

// Empty unless the process is a Python that has loaded PyTorch.
std::string PythonWithTorch(pid_t process) {
  const std::string folder = absl::StrCat("/proc/", process);
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink(folder + "/exe", error);
  if (!absl::StartsWith(program.filename().native(), "python")) return "";
  std::ifstream maps(folder + "/maps");
  for (std::string line; std::getline(maps, line);) {
    if (absl::StrContains(line, "/libtorch")) return program;
  }
  return "";
}

}  // namespace

absl::StatusOr<std::unique_ptr<ForkServer>> ForkServer::Create(std::vector<std::string> command,
                                                               Variables variables,
                                                               bool has_input) {
  ASSIGN_OR_RETURN(Pipe reports, Pipe::Open());
  return std::unique_ptr<ForkServer>(
      new ForkServer(std::move(command), std::move(variables), has_input, std::move(reports)));
}

ForkServer::ForkServer(std::vector<std::string> command, Variables variables, bool has_input,
                       Pipe reports)
    : command_(std::move(command)),
      variables_(std::move(variables)),
      has_input_(has_input),
      report_pipe_(std::move(reports)),
      reports_(report_pipe_.reader.get(), [this](absl::string_view line) { OnReport(line); }) {}

void ForkServer::StartIfUsefulFor(pid_t process) {
  if (server_.has_value() || starts_left_ == 0) return;
  const std::string python = PythonWithTorch(process);
  if (python.empty()) return;
  --starts_left_;
  if (const absl::Status status = Start(python); !status.ok()) Stop(status.message(), false);
}

absl::Status ForkServer::Start(const std::string& python) {
  ASSIGN_OR_RETURN(Pipe requests, Pipe::Open());
  fcntl(requests.writer.get(), F_SETFL, O_NONBLOCK);
  const std::string options = absl::StrCat(
      R"({"requests": )", requests.reader.get(), R"(, "reports": )", report_pipe_.writer.get(),
      R"(, "settings": [)", absl::StrJoin(settings_, ","), "]}");
  std::vector<std::string> command = {python, "-I", "-S", "-c", k_launch_py, options};
  // In the order of launch.py's MODULES.
  command.insert(command.end(), {k_sitecustomize_py, k_fork_server_py, k_import_record_py,
                                 k_import_replay_py, k_process_identity_py});
  command.insert(command.end(), command_.begin(), command_.end());
  ASSIGN_OR_RETURN(
      std::unique_ptr<Child> child,
      Child::Spawn(command, variables_, has_input_ ? Streams::kInput : Streams::kPipes));
  last_words_.clear();
  LineReader out(child->out_fd(), [](absl::string_view) {});
  LineReader err(child->err_fd(), [this](absl::string_view line) {
    const absl::string_view words = absl::StripAsciiWhitespace(line);
    if (!words.empty()) last_words_ = std::string(words);
  });
  server_.emplace(Server{std::move(requests), std::move(child), std::move(out), std::move(err)});
  return absl::OkStatus();
}

std::unique_ptr<Child> ForkServer::Fork(const Variables& variables, Streams streams) {
  if (!server_.has_value() || !server_->ready) return nullptr;
  absl::StatusOr<std::unique_ptr<Child>> child = Child::Adopt(
      [&](const Child::Ends& ends) { return Request(variables, ends, streams); }, streams);
  return child.ok() ? *std::move(child) : nullptr;
}

absl::StatusOr<pid_t> ForkServer::Request(const Variables& variables, const Child::Ends& ends,
                                          Streams streams) {
  const absl::string_view nul("\0", 1);
  const std::string request = absl::StrCat(
      ends.out, nul, ends.err, nul, ends.lifeline, nul, streams == Streams::kPipes ? 0 : 1, nul,
      absl::StrJoin(variables, nul, absl::PairFormatter("=")), nul, nul);
  forked_.reset();
  bool waiting =
      write(server_->requests.writer.get(), request.data(), request.size()) == std::ssize(request);
  const absl::Time deadline = SteadyNow() + kTimeToFork;
  while (waiting && server_.has_value() && !forked_.has_value()) {
    std::vector<pollfd> fds;
    Watch(fds);
    waiting = net::PollUntil(fds, deadline);
    std::span<const pollfd> polled = fds;
    OnPolled(polled);
  }
  if (forked_.has_value()) return *forked_;
  // While the descriptors are open: a fork that came late would take others for them.
  if (server_.has_value()) Stop("the fork server does not answer", false);
  return Error(kPeerLost, "the fork server has not forked");
}

void ForkServer::Watch(std::vector<pollfd>& fds) const {
  const bool runs = server_.has_value();
  for (const int fd : {runs ? server_->out.fd() : -1, runs ? server_->err.fd() : -1,
                       runs ? server_->child->exit_fd() : -1, reports_.fd()}) {
    fds.push_back({fd, POLLIN});
  }
}

void ForkServer::OnPolled(std::span<const pollfd>& polled) {
  const auto ready = [&polled] { return std::exchange(polled, polled.subspan(1))[0].revents != 0; };
  if (ready()) server_->out.Read();
  if (ready()) server_->err.Read();
  if (ready()) OnExit();
  if (ready()) reports_.Read();
}

void ForkServer::OnReport(absl::string_view line) {
  const std::vector<std::string> fields =
      absl::StrSplit(absl::StripTrailingAsciiWhitespace(line), '\t');
  const bool ready = server_.has_value() && server_->ready;
  if (pid_t pid = 0; fields[0] == "forked" && absl::SimpleAtoi(fields.back(), &pid)) {
    forked_ = pid;
  } else if (fields[0] == "ready" && server_.has_value()) {
    server_->ready = true;
    Say(Importance::kNews, "restarts are warm from now on: PyTorch is already imported");
  } else if (fields[0] == "stale" && ready) {
    Stop("the installed packages have changed", false);
  } else if (fields[0] == "differs" && fields.size() == 4) {
    mismatched_.push_back({fields[1]});
    settings_.push_back(fields[3]);
    if (ready) Stop(fields[2], fields[3] == "{}");
  }
}

// A server that exits before it is ready has given up, and the next would too.
void ForkServer::OnExit() {
  const ExitStatus status = server_->child->Reap();
  server_->err.Finish();
  const bool gave_up = status.signal == 0 && !server_->ready;
  Stop(gave_up && !last_words_.empty() ? last_words_ : "the fork server " + status.ToString(),
       gave_up);
}

void ForkServer::Stop(absl::string_view reason, bool for_good) {
  server_.reset();
  if (for_good) starts_left_ = 0;
  Say(Importance::kNews, "restarts are cold", starts_left_ > 0 ? " for now: " : ": ", reason);
}

}  // namespace stayline::cli
