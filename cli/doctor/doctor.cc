// Runs the checks one after another, each in a child with a deadline. What they examine may hang
// or crash (a GPU driver, a network disk, an import), and that is then one more finding.

#include "cli/doctor/doctor.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <optional>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "cli/doctor/checks.h"
#include "cli/pipe.h"

#include "base/clock.h"
#include "base/environment.h"
#include "base/exit_status.h"
#include "base/status.h"
#include "base/text.h"

namespace stayline::cli::doctor {
namespace {

using Level = Finding::Level;

struct Check {
  const char* topic;
  void (*run)(const Flags&, const Findings&);
  const char* fix_if_stuck;  // Or if it crashes.
  absl::Duration patience = absl::Seconds(30);
};

constexpr const char* kLookAtTheDisk = "See whether its file system is mounted and answers.";

constexpr std::array kChecks = {
    Check{"Linux", CheckKernel, "See whether a sandbox forbids pidfd_open or waitid."},
    Check{"variables", CheckVariables, "See whether the files that they name can be reached."},
    Check{"open files", CheckOpenFiles, "Look at `ulimit -Hn`."},
    Check{"/dev/shm", CheckSharedMemory, kLookAtTheDisk},
    Check{"run folder", CheckRunFolder, kLookAtTheDisk},
    Check{"checkpoints", CheckCheckpointFolder, kLookAtTheDisk},
    Check{"lighthouse", CheckLighthouses, "See whether this machine can resolve its name."},
    Check{"Python", CheckPython,
          "See where it stops, with: python -X faulthandler -X importtime -c 'import stayline'",
          absl::Minutes(3)},
    Check{"GPUs", CheckGpus, "See whether `nvidia-smi` works; the machine may need a restart.",
          absl::Minutes(1)},
};

// Prints findings, and counts them.
class Printer {
 public:
  void Print(const Finding& finding) {
    if (IsRedundant(finding)) return;
    shown_.push_back(finding);
    constexpr std::array kLabels = {"ok", "note", "warning", "PROBLEM"};
    constexpr std::array kColours = {"32", "2", "1;33", "1;31"};
    const auto level = static_cast<size_t>(finding.level);
    std::string label = absl::StrFormat("%-9s", kLabels.at(level));
    if (coloured_) label = absl::StrCat("\033[", kColours.at(level), "m", label, "\033[0m");
    std::cout << absl::StrFormat("%s%-14s%s\n", label, finding.topic, Safe(finding.text));
    if (!finding.fix.empty()) std::cout << absl::StrFormat("%23s%s\n", "", Safe(finding.fix));
    std::cout.flush();
  }

  // Returns the exit status.
  int Conclude() const {
    const auto count = [this](Level level, const char* noun) {
      const auto n = std::ranges::count(shown_, level, &Finding::level);
      return absl::StrCat(n == 0 ? "no" : absl::StrCat(n), " ", noun, n == 1 ? "" : "s");
    };
    std::cout << "\nFound " << count(Level::kProblem, "problem") << " and "
              << count(Level::kWarning, "warning") << ".\n";
    return std::ranges::count(shown_, Level::kProblem, &Finding::level) > 0 ? 1 : 0;
  }

 private:
  // A bad variable fails several checks in the same words. And once PyTorch's own NCCL has been
  // tried, it is of no interest that the system has none.
  bool IsRedundant(const Finding& finding) const {
    return std::ranges::any_of(shown_, [&](const Finding& earlier) {
      if (finding.level == Level::kProblem) {
        return earlier.topic == "variables" && earlier.text == finding.text;
      }
      return finding.topic == "NCCL" && earlier.topic == "NCCL";
    });
  }

  // People paste this output into bug reports, and may have put the token where an error quotes it.
  std::string Safe(const std::string& text) const {
    constexpr size_t kShortestSecret = 8;  // A shorter one would match ordinary words.
    if (token_.size() < kShortestSecret) return Printable(text);
    return Printable(absl::StrReplaceAll(text, {{token_, "(the token)"}}));
  }

  const std::string token_ = Environment(kTokenVariable);
  const bool coloured_ = isatty(STDOUT_FILENO) != 0 && Environment("NO_COLOR").empty() &&
                         Environment("TERM") != "dumb";
  std::vector<Finding> shown_;
};

// Gives nothing if the child is still running at the deadline. It uses no ProcessHandle, since
// whether this kernel allows those is one of the checks.
std::optional<ExitStatus> Follow(pid_t child, LineReader& lines, absl::Time deadline) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (SteadyNow() >= deadline) return std::nullopt;
    pollfd readable = {.fd = lines.fd(), .events = POLLIN};
    poll(&readable, 1, 10);
    lines.Read();
  }
  if (WIFSIGNALED(status)) return ExitStatus{.signal = WTERMSIG(status)};
  return ExitStatus{.code = WEXITSTATUS(status)};
}

// An error says that the check itself did not come to its end.
absl::Status RunInChild(const Check& check, const Flags& flags, Printer& printer) {
  ASSIGN_OR_RETURN(Pipe pipe, Pipe::Open());
  const pid_t child = fork();
  if (child < 0) return ErrnoError("cannot start a process for the check", errno);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    check.run(flags, Findings(pipe.writer.get(), check.topic));
    _exit(EXIT_SUCCESS);
  }
  pipe.writer = Fd();
  LineReader lines(pipe.reader.get(), [&printer](absl::string_view line) {
    if (const std::optional<Finding> finding = Finding::FromLine(line)) printer.Print(*finding);
  });
  const std::optional<ExitStatus> ending = Follow(child, lines, SteadyNow() + check.patience);
  lines.Finish();
  if (ending.has_value()) {
    return ending->ok() ? absl::OkStatus() : Error(kAborted, "the check ", ending->ToString());
  }
  kill(child, SIGKILL);  // It may be stuck in the kernel, so nothing waits for it.
  return Error(kDeadline, "the check did not end within ", absl::FormatDuration(check.patience),
               " (see --timeout)");
}

}  // namespace

absl::StatusOr<int> Run(const Flags& flags) {
  std::optional<absl::Duration> timeout;
  if (!flags.timeout.empty()) {
    ASSIGN_OR_RETURN(timeout, ParseDuration("--timeout", flags.timeout));
  }
  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, no child's status could be had.
  Printer printer;
  printer.Print({Level::kOk, "Stayline", STAYLINE_VERSION});
  for (Check check : kChecks) {
    check.patience = timeout.value_or(check.patience);
    const absl::Status ran = RunInChild(check, flags, printer);
    if (ran.ok()) continue;
    printer.Print({Level::kProblem, check.topic, std::string(ran.message()), check.fix_if_stuck});
  }
  return printer.Conclude();
}

}  // namespace stayline::cli::doctor
