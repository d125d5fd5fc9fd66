#ifndef STAYLINE_TESTS_SUPPORT_LOWER_LIMIT_H_
#define STAYLINE_TESTS_SUPPORT_LOWER_LIMIT_H_

#include <sys/resource.h>

#include <csignal>

#include "absl/cleanup/cleanup.h"

namespace stayline::test {

// Lowers a limit of this process until the result is destroyed. A file that would grow past its
// limit gives an error, as on a full disk, and no signal.
inline auto LowerLimit(decltype(RLIMIT_NOFILE) resource, rlim_t value) {
  const sighandler_t handler = std::signal(SIGXFSZ, SIG_IGN);
  rlimit limit = {};
  getrlimit(resource, &limit);
  const rlimit lowered = {value, limit.rlim_max};
  setrlimit(resource, &lowered);
  return absl::Cleanup([=] {
    setrlimit(resource, &limit);
    std::signal(SIGXFSZ, handler);
  });
}

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_LOWER_LIMIT_H_
