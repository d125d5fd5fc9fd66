// Assertions on absl::Status and absl::StatusOr, and waiting for a condition.

#ifndef STAYLINE_TESTS_SUPPORT_MATCHERS_H_
#define STAYLINE_TESTS_SUPPORT_MATCHERS_H_

#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

#include "stayline/errors.h"

namespace stayline::test {

// Far longer than anything should take. It only turns a hang into a failure.
inline constexpr absl::Duration kPatience = absl::Seconds(60);

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// The status has `code`, and its message contains `text`.
MATCHER_P2(Fails, code, text, "") {
  const absl::Status status = StatusOf(arg);
  *result_listener << status;
  return status.code() == code && status.message().find(text) != absl::string_view::npos;
}

// The value. An error ends the test, from however deep.
template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) throw std::runtime_error(result.status().ToString());
  return *std::move(result);
}

// Returns once `condition` holds, or ends the test.
inline void Eventually(const std::string& what, const std::function<bool()>& condition) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (!condition()) {
    if (absl::Now() > deadline) throw std::runtime_error("gave up waiting for " + what);
    absl::SleepFor(absl::Milliseconds(1));
  }
}

}  // namespace stayline::test

#define EXPECT_OK(expression) EXPECT_EQ(::stayline::test::StatusOf(expression), absl::OkStatus())
#define ASSERT_OK(expression) ASSERT_EQ(::stayline::test::StatusOf(expression), absl::OkStatus())

#endif  // STAYLINE_TESTS_SUPPORT_MATCHERS_H_
