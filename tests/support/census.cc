#include "tests/support/census.h"

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

#include "tests/support/matchers.h"

namespace stayline::test {
namespace {

int Entries(const std::string& folder) {
  return static_cast<int>(std::distance(std::filesystem::directory_iterator(folder), {}));
}

// What follows the program's name in /proc/PID/stat.
std::istringstream StatOf(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(absl::StrCat("/proc/", pid, "/stat")), line);
  return std::istringstream(line.substr(line.rfind(')') + 1));
}

}  // namespace

Census Census::Take(pid_t pid) {
  if (pid == 0) pid = getpid();
  const std::string folder = absl::StrCat("/proc/", pid);
  Census census = {.threads = Entries(folder + "/task"),
                   .descriptors = Entries(folder + "/fd"),
                   .children = static_cast<int>(ChildrenOf(pid).size())};
  std::ifstream maps(folder + "/maps");
  for (std::string line; std::getline(maps, line);) {
    census.shared_mappings += absl::StrContains(line, "memfd:stayline") ? 1 : 0;
  }
  return census;
}

void ExpectNoMoreThan(const Census& before) {
  const auto fits = [&before](const char* what, int Census::* count) {
    Eventually(absl::StrCat("at most ", before.*count, " ", what, ", from ", Census::Take().*count),
               [&] { return Census::Take().*count <= before.*count; });
  };
  fits("threads", &Census::threads);
  fits("descriptors", &Census::descriptors);
  fits("shared mappings", &Census::shared_mappings);
  fits("children", &Census::children);
}

std::vector<pid_t> ChildrenOf(pid_t pid) {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    pid_t candidate = 0;
    if (!absl::SimpleAtoi(entry.path().filename().string(), &candidate)) continue;
    char state = 0;
    pid_t parent = 0;
    StatOf(candidate) >> state >> parent;
    if (parent == pid) children.push_back(candidate);
  }
  return children;
}

char StateOf(pid_t pid) {
  char state = 0;
  StatOf(pid) >> state;
  return state;
}

bool HasEnded(pid_t pid) { return StateOf(pid) == 'Z' || StateOf(pid) == 0; }

void Freeze(pid_t pid) {
  ASSERT_EQ(kill(pid, SIGSTOP), 0);
  Eventually("a process to stop", [pid] { return StateOf(pid) == 'T'; });
}

}  // namespace stayline::test
