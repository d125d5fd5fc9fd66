#ifndef STAYLINE_TESTS_SUPPORT_STALLED_DISK_H_
#define STAYLINE_TESTS_SUPPORT_STALLED_DISK_H_

#include <string>

namespace stayline::test {

// While it lasts, this process's fsync does not return for a file whose path has `pattern` in it.
// There is one at a time.
class StalledDisk {
 public:
  explicit StalledDisk(const std::string& pattern);
  StalledDisk(const StalledDisk&) = delete;
  StalledDisk& operator=(const StalledDisk&) = delete;
  ~StalledDisk();

  // Returns once so many threads are held up.
  static void AwaitWriters(int count);
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_STALLED_DISK_H_
