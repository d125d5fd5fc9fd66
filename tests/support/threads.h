#ifndef STAYLINE_TESTS_SUPPORT_THREADS_H_
#define STAYLINE_TESTS_SUPPORT_THREADS_H_

#include <functional>
#include <future>
#include <vector>

namespace stayline::test {

// Calls `function` with 0 to count - 1, each on a thread of its own, and waits for all.
inline void InParallel(int count, const std::function<void(int)>& function) {
  std::vector<std::future<void>> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.push_back(std::async(std::launch::async, function, i));
  for (std::future<void>& thread : threads) thread.get();
}

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_THREADS_H_
