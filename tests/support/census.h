// What /proc says of a process: what it holds, for finding leaks, and whether it runs.

#ifndef STAYLINE_TESTS_SUPPORT_CENSUS_H_
#define STAYLINE_TESTS_SUPPORT_CENSUS_H_

#include <sys/types.h>

#include <vector>

namespace stayline::test {

struct Census {
  static Census Take(pid_t pid = 0);  // 0 is this process.

  int threads = 0;
  int descriptors = 0;
  int shared_mappings = 0;  // Of Stayline's.
  int children = 0;         // Zombies included.
};

// Waits until this process holds no more of anything than in `before`. A thread is listed for a
// moment after it has been joined.
void ExpectNoMoreThan(const Census& before);

std::vector<pid_t> ChildrenOf(pid_t pid);

// The letter in /proc/PID/stat, such as T for stopped and Z for a zombie; or 0 if it is gone.
char StateOf(pid_t pid);
// A zombie has: whether orphans are reaped is up to the machine.
bool HasEnded(pid_t pid);
// Returns once it has stopped.
void Freeze(pid_t pid);

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_CENSUS_H_
