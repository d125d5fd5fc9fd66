// For a call into the kernel that may never return, as one to a network disk that has gone.

#ifndef STAYLINE_BASE_ABANDONABLE_H_
#define STAYLINE_BASE_ABANDONABLE_H_

#include <future>
#include <optional>
#include <thread>
#include <type_traits>
#include <utility>

#include "absl/time/time.h"

namespace stayline {

// Gives nothing if `function` takes longer than `patience`. Its thread is then abandoned, so it
// must own all that it uses.
template <typename Function, typename Result = std::invoke_result_t<Function>>
std::optional<Result> RunOrAbandon(absl::Duration patience, Function function) {
  if (patience == absl::InfiniteDuration()) return function();
  std::packaged_task<Result()> task(std::move(function));
  std::future<Result> result = task.get_future();
  std::thread thread(std::move(task));
  if (result.wait_for(absl::ToChronoNanoseconds(patience)) != std::future_status::ready) {
    thread.detach();
    return std::nullopt;
  }
  thread.join();
  return result.get();
}

}  // namespace stayline

#endif  // STAYLINE_BASE_ABANDONABLE_H_
