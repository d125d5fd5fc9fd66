#include "benchmarks/scale/sockets.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <filesystem>
#include <string>

#include "base/fd.h"
#include "base/process_handle.h"
#include "net/address.h"

namespace stayline::bench {

Descriptors Descriptors::Of(pid_t pid, uint16_t lighthouse_port) {
  const ProcessHandle process(pid);
  Descriptors all;
  for (const auto& entry :
       std::filesystem::directory_iterator("/proc/" + std::to_string(pid) + "/fd")) {
    ++all.count;
    const int number = std::stoi(entry.path().filename());
    const Fd copy(static_cast<int>(syscall(SYS_pidfd_getfd, process.fd(), number, 0)));
    net::SocketAddress peer;
    struct stat file = {};
    if (getpeername(copy.get(), peer.get(), &peer.length) != 0 || fstat(copy.get(), &file) != 0) {
      continue;
    }
    Connection& connection = all.connections[file.st_ino];
    tcp_info info = {};
    socklen_t length = sizeof(info);
    if (getsockopt(copy.get(), IPPROTO_TCP, TCP_INFO, &info, &length) != 0) continue;
    connection = {peer.ToHostPort().port == lighthouse_port,
                  {info.tcpi_data_segs_in + info.tcpi_data_segs_out,
                   static_cast<int64_t>(info.tcpi_bytes_received + info.tcpi_bytes_sent)}};
  }
  return all;
}

Traffic Descriptors::Since(const Descriptors& before, bool with_lighthouse) const {
  Traffic total;
  for (const auto& [id, now] : connections) {
    if (now.to_lighthouse != with_lighthouse) continue;
    const Traffic then =
        before.connections.contains(id) ? before.connections.at(id).traffic : Traffic();
    total.messages += now.traffic.messages - then.messages;
    total.bytes += now.traffic.bytes - then.bytes;
  }
  return total;
}

}  // namespace stayline::bench
