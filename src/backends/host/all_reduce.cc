// All-reduce of b bytes over n ranks. Either way elements are combined in rank order, so the result
// depends neither on the size nor on the transport.
//
// Small: everyone sends everything to everyone. One message delay, (n - 1) b bytes a rank.
//
// Large: the buffer is cut into rounds, and each round into one chunk for each rank, its owner. The
// owner collects its chunk from all, reduces it where it arrived, and sends the result back. That
// is 2 (n - 1) b / n bytes a rank, the least possible, and a chunk stays in cache from end to end.

#include <algorithm>

#include "backends/host/algorithms.h"
#include "base/status.h"
#include "device/memory.h"
#include "device/reduce.h"

namespace stayline::host {
namespace {

absl::Status AllReduceSmall(Mesh& mesh, const Buffer& input, const Buffer& output, ReduceOp op) {
  const Bytes own = MemoryOf(input);
  for (const Rank peer : mesh.roster().peers()) mesh.Send(peer, own);
  RETURN_IF_ERROR(mesh.Collect(own.size(), own.data()));
  RETURN_IF_ERROR(mesh.Flush());  // The output may be the input.
  Reduce(mesh.parts(), op, output);
  mesh.Release();
  return absl::OkStatus();
}

absl::Status AllReduceLarge(Mesh& mesh, const Buffer& input, const Buffer& output, ReduceOp op) {
  const Roster& roster = mesh.roster();
  const size_t ranks = roster.size();
  const size_t round_count = mesh.chunk_bytes() / SizeOf(input.dtype) * ranks;
  const size_t rounds = (input.count + round_count - 1) / round_count;

  const auto chunk = [&](const Buffer& buffer, size_t round, Rank owner) {
    const size_t start = round * round_count;
    const size_t count = std::min(round_count, buffer.count - start);
    const size_t begin = count * owner / ranks;
    return buffer.Slice(start + begin, (count * (owner + 1) / ranks) - begin);
  };
  const auto send_inputs = [&](size_t round) {
    for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(chunk(input, round, peer)));
  };
  const auto receive_results = [&](size_t round) {
    for (const Rank peer : roster.peers()) mesh.Receive(peer, MemoryOf(chunk(output, round, peer)));
  };

  // Inputs travel one round ahead of results, so that no rank waits out a message delay. On each
  // channel the order is: input 0, input 1, result 0, input 2, result 1, ...
  send_inputs(0);
  for (size_t round = 0; round < rounds; ++round) {
    if (round + 1 < rounds) send_inputs(round + 1);
    const Bytes own = MemoryOf(chunk(input, round, roster.rank()));
    const Buffer result = chunk(output, round, roster.rank());
    RETURN_IF_ERROR(mesh.Collect(own.size(), own.data()));
    Reduce(mesh.parts(), op, result);
    mesh.Release();
    for (const Rank peer : roster.peers()) mesh.Send(peer, MemoryOf(result));
    if (round > 0) receive_results(round - 1);
  }
  receive_results(rounds - 1);
  return mesh.Flush();
}

}  // namespace

absl::Status AllReduce(Mesh& mesh, const Operation& operation) {
  const Buffer& input = operation.inputs[0];
  const bool small = input.bytes() * mesh.roster().peers().size() <= mesh.chunk_bytes();
  return (small ? AllReduceSmall : AllReduceLarge)(mesh, input, operation.outputs[0],
                                                   operation.reduce_op);
}

}  // namespace stayline::host
