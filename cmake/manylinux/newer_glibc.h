// What Stayline uses of Linux and glibc that the headers of glibc 2.28 lack. The toolchain file
// beside this one puts it ahead of each source file of the manylinux wheel, and no other build sees
// it. If that build alone fails for an undeclared name, add the name here.

#pragma once

#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ctime>

#define SYS_pidfd_open 434
#define MADV_POPULATE_WRITE 23

inline pid_t gettid() { return static_cast<pid_t>(syscall(SYS_gettid)); }
inline int tgkill(pid_t process, pid_t thread, int signal) {
  return static_cast<int>(syscall(SYS_tgkill, process, thread, signal));
}

extern "C" const char* const sys_sigabbrev[];
inline const char* sigabbrev_np(int signal) {
  return signal > 0 && signal < NSIG ? sys_sigabbrev[signal] : nullptr;
}

inline void closefrom(int first) {
  DIR* const open = opendir("/proc/self/fd");
  if (open == nullptr) return;
  while (const dirent* entry = readdir(open)) {
    const int fd = std::atoi(entry->d_name);
    if (fd >= first && fd != dirfd(open)) close(fd);
  }
  closedir(open);
}

// Without this, std::condition_variable waits by the time of day, and setting the clock back would
// hold up a heartbeat. That is then so only where the user's glibc is older than 2.30.
#define _GLIBCXX_USE_PTHREAD_COND_CLOCKWAIT 1
inline int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex,
                                  clockid_t clock, const timespec* deadline) {
  using Function = int(pthread_cond_t*, pthread_mutex_t*, clockid_t, const timespec*);
  static auto* const real =
      reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, "pthread_cond_clockwait"));
  if (real != nullptr) return real(condition, mutex, clock, deadline);

  constexpr long kSecond = 1'000'000'000;
  timespec now = {};
  timespec end = {};
  clock_gettime(clock, &now);
  clock_gettime(CLOCK_REALTIME, &end);
  const long nanoseconds = end.tv_nsec + deadline->tv_nsec - now.tv_nsec + kSecond;
  end.tv_sec += deadline->tv_sec - now.tv_sec - 1 + nanoseconds / kSecond;
  end.tv_nsec = nanoseconds % kSecond;
  return pthread_cond_timedwait(condition, mutex, &end);
}
