// Gloo, called as PyTorch's ProcessGroupGloo calls it.

#include "benchmarks/collectives/library.h"
#include "gloo/allreduce.h"
#include "gloo/barrier.h"
#include "gloo/broadcast.h"
#include "gloo/math.h"
#include "gloo/rendezvous/context.h"
#include "gloo/rendezvous/file_store.h"
#include "gloo/transport/tcp/device.h"

namespace stayline::bench {
namespace {

class Gloo final : public Library {
 public:
  explicit Gloo(const Place& place) {
    auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
    gloo::rendezvous::FileStore store(place.folder);
    const auto context = std::make_shared<gloo::rendezvous::Context>(place.rank, place.size);
    context->connectFullMesh(store, device);
    context_ = context;
  }

  int rank() const override { return context_->rank; }

  int Agree(int value) override {
    gloo::BroadcastOptions broadcast(context_);
    broadcast.setRoot(0);
    broadcast.setOutput(&value, 1);
    gloo::broadcast(broadcast);
    gloo::BarrierOptions barrier(context_);
    gloo::barrier(barrier);
    return value;
  }

  void Run(const std::string& /*operation*/, std::span<float> data,
           std::span<float> /*part*/) override {
    gloo::AllreduceOptions options(context_);
    options.setOutput(data.data(), data.size());
    options.setReduceFunction([](void* sum, const void* a, const void* b, size_t count) {
      gloo::sum<float>(sum, a, b, count);
    });
    gloo::allreduce(options);
  }

 private:
  std::shared_ptr<gloo::Context> context_;
};

}  // namespace

std::unique_ptr<Library> OpenGloo(const Place& place) { return std::make_unique<Gloo>(place); }

}  // namespace stayline::bench
