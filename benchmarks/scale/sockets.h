// What the kernel knows of another process's descriptors, and of the traffic on its TCP sockets.

#ifndef STAYLINE_BENCHMARKS_SCALE_SOCKETS_H_
#define STAYLINE_BENCHMARKS_SCALE_SOCKETS_H_

#include <sys/types.h>

#include <cstdint>
#include <map>

namespace stayline::bench {

struct Traffic {
  int64_t messages = 0;  // Segments with data, sent and received. On loopback one has up to 64 KiB.
  int64_t bytes = 0;
};

struct Connection {
  bool to_lighthouse = false;
  Traffic traffic;
};

struct Descriptors {
  static Descriptors Of(pid_t pid, uint16_t lighthouse_port);

  // What has passed since `before`, on the connections that are still there.
  Traffic Since(const Descriptors& before, bool with_lighthouse) const;

  int count = 0;
  std::map<ino_t, Connection> connections;
};

}  // namespace stayline::bench

#endif  // STAYLINE_BENCHMARKS_SCALE_SOCKETS_H_
