// A library to preload, which pauses threads at random where they lock, wake up, wake another or
// sync a file. It makes common the schedules that a busy machine gives once in a thousand runs.
// scripts/test-jitter runs the tests under it.
//
// A race takes one thread that falls behind while the others run on, so only a few threads are slow
// at a time. At its nth visit to a place, a slow one pauses with a chance that falls as 1/n. So a
// rare path is held up as readily as a hot loop, and the loop loses little.

#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <cstdint>
#include <ctime>
#include <string_view>

namespace {

// Their lengths are spread evenly over the logarithm of the range.
struct Pauses {
  double share_of_threads;
  double chance_at_first_visit;
  double shortest_ms;
  double longest_ms;
};
constexpr Pauses kForTheProcessor = {0.1, 0.3, 2, 100};
constexpr Pauses kForTheDisk = {1, 1, 20, 400};
constexpr int kCallsAtOneSpeed = 100;  // On average.

// Nothing here locks or allocates, as it runs in signal handlers, in forks and inside malloc.
std::array<std::atomic<uint32_t>, size_t{1} << 16> visits;
[[gnu::tls_model("initial-exec")]] thread_local uint64_t random_state = 0;
// From 0 to 1. The threads with the lowest are the slow ones.
[[gnu::tls_model("initial-exec")]] thread_local double speed = -1;

uint64_t Mix(uint64_t bits) {
  bits = (bits ^ (bits >> 31)) * 0x9e3779b97f4a7c15;
  return bits ^ (bits >> 29);
}

// From 0 to 1.
double Draw() {
  if (random_state == 0 && getrandom(&random_state, sizeof random_state, 0) < 0) return 1;
  return static_cast<double>(Mix(Mix(++random_state)) >> 11) * 0x1p-53;
}

// The stack's address tells apart the threads, and the paths, that come to one `caller`.
void MaybePause(const Pauses& pauses, const void* caller) {
  const int error = errno;
  const uint64_t place =
      Mix(Mix(reinterpret_cast<uintptr_t>(caller)) ^ reinterpret_cast<uintptr_t>(&error));
  // Relaxed, so that it orders nothing.
  const uint32_t visit = visits[place % visits.size()].fetch_add(1, std::memory_order_relaxed) + 1;
  if (speed < 0 || Draw() * kCallsAtOneSpeed < 1) speed = Draw();
  if (speed < pauses.share_of_threads && Draw() * visit < pauses.chance_at_first_visit) {
    const double ms = pauses.shortest_ms * std::pow(pauses.longest_ms / pauses.shortest_ms, Draw());
    const timespec pause = {.tv_sec = 0, .tv_nsec = static_cast<int64_t>(ms * 1e6)};
    nanosleep(&pause, nullptr);
  }
  errno = error;
}

// Python, PyTorch and gRPC lock in so many places that they would hardly move.
bool IsInStayline(void* code) {
  dl_find_object found;
  if (_dl_find_object(code, &found) != 0) return false;
  const std::string_view path = found.dlfo_link_map->l_name;
  return path.empty() ? !std::string_view(program_invocation_short_name).starts_with("py")
                      : path.find("/stayline/_core.") != std::string_view::npos;
}

// The C library's function, which kOurs hides.
template <auto kOurs>
auto Hidden(const char* name) {
  static constinit std::atomic<void*> hidden = nullptr;
  if (hidden == nullptr) hidden = dlsym(RTLD_NEXT, name);
  return reinterpret_cast<decltype(kOurs)>(hidden.load());
}

template <auto kOurs, const Pauses& kPauses = kForTheProcessor, typename... Arguments>
[[gnu::always_inline]] inline auto CallAndPause(const char* name, Arguments... arguments) {
  const auto result = Hidden<kOurs>(name)(arguments...);
  MaybePause(kPauses, __builtin_return_address(0));
  return result;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's are reserved.
extern "C" {

int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  void* caller = __builtin_return_address(0);
  if (IsInStayline(caller)) MaybePause(kForTheProcessor, caller);
  return Hidden<pthread_mutex_lock>(__func__)(mutex);
}

int poll(pollfd* files, nfds_t count, int timeout) {
  return CallAndPause<poll>(__func__, files, count, timeout);
}

int ppoll(pollfd* files, nfds_t count, const timespec* timeout, const sigset_t* signals) {
  return CallAndPause<ppoll>(__func__, files, count, timeout, signals);
}

int epoll_wait(int file, epoll_event* events, int count, int timeout) {
  return CallAndPause<epoll_wait>(__func__, file, events, count, timeout);
}

ssize_t write(int file, const void* data, size_t size) {
  return CallAndPause<write>(__func__, file, data, size);
}

ssize_t send(int file, const void* data, size_t size, int flags) {
  return CallAndPause<send>(__func__, file, data, size, flags);
}

ssize_t sendmsg(int file, const msghdr* message, int flags) {
  return CallAndPause<sendmsg>(__func__, file, message, flags);
}

int close(int file) { return CallAndPause<close>(__func__, file); }

int fsync(int file) { return CallAndPause<fsync, kForTheDisk>(__func__, file); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
