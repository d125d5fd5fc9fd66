// The shared memory through which the ranks of a communicator meet and move bytes. It has no locks,
// so a rank may die or freeze at any point, and nobody notices.

#ifndef STAYLINE_TESTS_DOUBLE_FABRIC_H_
#define STAYLINE_TESTS_DOUBLE_FABRIC_H_

#include <nccl.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string>

namespace stayline::test::gpu_double {

enum class Verb : uint8_t { kAllReduce, kReduce, kReduceScatter, kBroadcast, kAllGather, kMessage };

// What both ends of a transfer must agree on.
struct Signature {
  std::string ToString() const;
  friend bool operator==(const Signature&, const Signature&) = default;

  Verb verb = Verb::kMessage;
  size_t count = 0;
  ncclDataType_t type = ncclInt8;
  ncclRedOp_t op = ncclSum;  // Once checked, ncclNumOps for any premultiplied sum.
  int root = 0;
};

// One rank's end. For one thread at a time, except for Abort.
class Fabric {
 public:
  static ncclUniqueId NewId();

  Fabric(const ncclUniqueId& id, int size, int rank);
  ~Fabric();

  int size() const { return size_; }
  int rank() const { return rank_; }

  // `gpu` names this rank's host and device.
  void Join(uint64_t gpu);
  bool AllJoined() const;
  // Once all have joined.
  bool SharesGpu() const;

  // Queue a transfer. Messages do not queue behind collectives, nor the other way round. No byte
  // moves until both ends are in Flush.
  void Send(int to, const Signature& signature, std::span<std::byte> bytes);
  void Receive(int from, const Signature& signature, std::span<std::byte> bytes);

  // Advances all transfers until those of collectives are done, or `all`. After Abort it drops them
  // instead; with `spill`, their other ends then finish as if they had met, and receive junk.
  void Flush(bool all, bool spill);

  // Tests `done` whenever a peer has done something, and after Abort.
  void SleepUntil(const std::function<bool()>& done);

  void Abort();
  bool aborted() const { return aborted_; }

 private:
  struct Header;
  struct Channel;
  struct Route {
    friend auto operator<=>(const Route&, const Route&) = default;

    bool message;
    bool sends;
    int peer;
  };
  struct Transfer {
    Signature signature;
    std::span<std::byte> rest;
  };

  Channel& ChannelOf(const Route& route) const;
  // Moves at most one chunk, and returns whether the transfer is done.
  bool Advance(const Route& route, Transfer& transfer);
  void Drop(bool spill);
  void Ring(int rank);

  const int size_;
  const int rank_;
  const size_t mapped_bytes_;
  int id_fd_ = -1;  // Keeps the id valid, if it was made in this process.
  Header* header_ = nullptr;
  std::atomic<bool> aborted_ = false;
  std::map<Route, std::deque<Transfer>> queues_;  // None is empty.
};

}  // namespace stayline::test::gpu_double

#endif  // STAYLINE_TESTS_DOUBLE_FABRIC_H_
