#include "benchmarks/collectives/library.h"
#include "stayline/process_group_wrapper.h"

namespace stayline::bench {
namespace {

class Stayline final : public Library {
 public:
  Stayline(const Place& place, bool tcp)
      : group_(Check(ProcessGroupWrapper::Create(
            {.network = {.transport = tcp ? Transport::kTcp : Transport::kAuto,
                         .interface = "lo"}}))) {
    Check(group_->Configure({.id = "benchmark", .handles = place.Exchange(group_->handle())}));
  }

  int rank() const override { return group_->rank(); }

  int Agree(int value) override {
    Check(group_->Broadcast(Buffer::Of(&value, 1), Rank(0)));
    return value;
  }

  void Run(const std::string& operation, std::span<float> data, std::span<float> part) override {
    if (operation == "all_reduce") {
      Check(group_->AllReduce(Buffer::Of(data)));
    } else if (operation == "all_reduce_bfloat16") {
      Check(group_->AllReduce(
          {.data = data.data(), .count = 2 * data.size(), .dtype = DType::kBFloat16}));
    } else if (operation == "reduce_scatter") {
      Check(group_->ReduceScatter(Buffer::Of(data), Buffer::Of(part)));
    } else {
      Check(group_->AllGather(Buffer::Of(part), Buffer::Of(data)));
    }
  }

 private:
  const std::shared_ptr<ProcessGroup> group_;
};

}  // namespace

std::unique_ptr<Library> OpenStayline(const Place& place, bool tcp) {
  return std::make_unique<Stayline>(place, tcp);
}

}  // namespace stayline::bench
