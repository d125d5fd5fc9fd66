// Gloo, called as PyTorch's ProcessGroupGloo calls it.

#include <sched.h>

#include <filesystem>

#include "base/random.h"
#include "benchmarks/collectives/subjects.h"
#include "gloo/allreduce.h"
#include "gloo/math.h"
#include "gloo/rendezvous/context.h"
#include "gloo/rendezvous/file_store.h"
#include "gloo/transport/tcp/device.h"

namespace stayline::bench {

Call GlooSum(const World& world, const std::string& address) {
  const auto folder =
      std::filesystem::temp_directory_path() / ("gloo-" + world.Exchange(RandomHex(8))[0]);
  std::filesystem::create_directory(folder);
  gloo::rendezvous::FileStore store(folder);
  // With as many ranks as cores, Gloo's I/O thread tends to preempt the thread whose lock it then
  // spins on, which costs 4 ms a call. Starting it as a batch thread spares Gloo that.
  const sched_param priority = {};
  sched_setscheduler(0, SCHED_BATCH, &priority);
  auto device = gloo::transport::tcp::CreateDevice(address.c_str());
  sched_setscheduler(0, SCHED_OTHER, &priority);
  const auto context = std::make_shared<gloo::rendezvous::Context>(world.rank(), world.size());
  context->connectFullMesh(store, device);
  World::Max(0);
  if (world.rank() == 0) std::filesystem::remove_all(folder);

  return [context](std::span<float> data, auto) {
    gloo::AllreduceOptions options(context);
    options.setOutput(data.data(), data.size());
    options.setReduceFunction([](void* sum, const void* a, const void* b, size_t count) {
      gloo::sum<float>(sum, a, b, count);
    });
    gloo::allreduce(options);
  };
}

}  // namespace stayline::bench
