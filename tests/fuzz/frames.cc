// The data plane: a real communicator runs one operation with a peer that is the fuzzer, over a
// socket or over shared memory. Whatever comes, the operation ends, and touches only its buffers.

#include <cstring>
#include <map>
#include <vector>

#include "backends/host/host_communicator.h"
#include "backends/host/memory_channel.h"
#include "backends/host/socket_channel.h"
#include "base/shared_memory.h"
#include "tests/fuzz/input.h"
#include "tests/support/given_links.h"

namespace stayline::fuzz {
namespace {

using Values = std::vector<int32_t>;

Operation Pick(int choice, Values& in, Values& out, Rank peer) {
  const Buffer half = Buffer::Of(in).Slice(0, in.size() / 2);
  const Buffer out_half = Buffer::Of(out).Slice(0, in.size() / 2);
  switch (choice) {
    case 0:
      return Operation::AllReduce(Buffer::Of(in), ReduceOp::kAvg);
    case 1:
      return Operation::AllGather(half, Buffer::Of(out));
    case 2:
      return Operation::ReduceScatter(Buffer::Of(in), out_half, ReduceOp::kSum);
    case 3:
      return Operation::AllToAll(Buffer::Of(in), Buffer::Of(out));
    case 4:
      return Operation::Broadcast(Buffer::Of(in), Rank(1));
    case 6:
      return Operation::QuantizedAllReduce({in.data(), in.size(), DType::kFloat32}, ReduceOp::kAvg);
    default:
      return peer == 1 ? Operation::Recv(Buffer::Of(out), peer)
                       : Operation::Send(Buffer::Of(in), peer);
  }
}

// A communicator, and the far ends of its two lanes. The peer has joined it, and said nothing
// since.
struct Rig {
  Rig(Rank rank, bool shared) {
    const Rank peer(1 - rank);
    host::Connections connections = {
        {.comm_state = std::make_shared<CommunicatorState>(
             Roster("fuzz", rank, 2, {}), absl::Seconds(20), CommunicatorState::Logging::kNone),
         .topology = {.neighbors = {peer}},
         .deadline = absl::InfiniteFuture()}};
    for (int lane = 0; lane < 2; ++lane) {
      auto [near, far] = net::Socket::Pair().value();
      const Fd memory = SharedMemory::Allocate(host::MemoryChannelBytes()).value();
      const auto map = [&] {
        return SharedMemory::Map(memory, host::MemoryChannelBytes()).value();
      };
      const auto make = [&](net::Socket socket, int side) {
        return shared ? host::MakeMemoryChannel(std::move(socket), map(), side)
                      : host::MakeSocketChannel(std::move(socket));
      };
      connections.lanes[lane] =
          std::make_unique<test::GivenLinks>(peer, make(std::move(near), rank));
      channels.push_back(make(std::move(far), peer));
      memories.push_back(map());
    }
    Descriptor joining = {.sequence = -1};
    const Bytes bytes = BytesOf(joining);
    channels[0]->Write({&bytes, 1});
    communicator = host::HostCommunicator::Open(std::move(connections)).value();
    channels[0]->Read(MutableBytesOf(joining));
  }

  const net::Socket& socket(int lane) const { return *channels[lane]->socket(); }

  std::vector<std::unique_ptr<host::Channel>> channels;
  std::vector<SharedMemory> memories;
  std::unique_ptr<Communicator> communicator;
};

// The start of the memory of a pair: both sides' counters, and rings.
constexpr size_t kSharedBytes = 160 << 10;

// What a real rank 1 sends before it has heard anything.
std::string Record(int choice, bool shared, int lane) {
  Values in(8, 1);
  Values out(8);
  Rig rig(Rank(1), shared);
  Operation operation = Pick(choice, in, out, Rank(0));
  operation.timeout = absl::Milliseconds(50);
  rig.communicator->Submit(std::move(operation)).Wait().IgnoreError();
  if (shared)
    return {reinterpret_cast<const char*>(rig.memories[lane].bytes().data()), kSharedBytes};
  std::string sent(4096, '\0');
  sent.resize(rig.socket(lane).TryReceive(MutableBytesOf(sent)).value());
  return sent;
}

void Fuzz(FuzzedDataProvider& input) {
  const int choice = input.ConsumeIntegralInRange(0, 6);
  const int lane = choice == 5 ? host::kMessageLane : host::kCollectiveLane;
  const bool shared = input.ConsumeBool();
  static std::map<std::pair<int, bool>, std::string> recordings;
  std::string& valid = recordings[{choice, shared}];
  if (valid.empty()) valid = Record(choice, shared, lane);

  Rig rig(Rank(0), shared);
  if (shared) {
    // Most of it is zeros, so aim at the lines that are not.
    const MutableBytes memory = rig.memories[lane].bytes();
    std::vector<size_t> lines;
    std::string used;
    for (size_t at = 0; (at = valid.find_first_not_of('\0', at)) != std::string::npos; at += 64) {
      lines.push_back(at -= at % 64);
      used += valid.substr(at, 64);
    }
    used = Spoil(input, used);
    used.resize(64 * lines.size());
    for (size_t i = 0; i < lines.size(); ++i) std::memcpy(&memory[lines[i]], &used[64 * i], 64);
  } else {
    const std::string bytes = Spoil(input, valid + std::string(64, '\0'));
    const Bytes piece = BytesOf(bytes);
    rig.socket(lane).TrySend({&piece, 1}).IgnoreError();
  }
  rig.socket(lane).ShutdownWrites();

  Values in(8, 2);
  Values out(8);
  const absl::Status result = rig.communicator->Submit(Pick(choice, in, out, Rank(1))).Wait();
  Require(result.code() != kDeadline, "an operation ends when its peer has gone");
}

}  // namespace
}  // namespace stayline::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider input(data, size);
  stayline::fuzz::Fuzz(input);
  return 0;
}
