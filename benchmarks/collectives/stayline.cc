#include "benchmarks/collectives/subjects.h"
#include "stayline/process_group_wrapper.h"

namespace stayline::bench {
namespace {

Buffer OwnPart(const ProcessGroup& group, std::span<float> whole) {
  const size_t count = whole.size() / group.size();
  return Buffer::Of(whole).Slice(count * group.rank(), count);
}

}  // namespace

std::shared_ptr<ProcessGroup> OpenGroup(const World& world, Transport transport) {
  return OpenGroup(world, {.transport = transport, .interface = "lo", .encrypt = false});
}

std::shared_ptr<ProcessGroup> OpenGroup(const World& world, const NetworkOptions& network) {
  std::shared_ptr<ProcessGroup> group = Check(ProcessGroupWrapper::Create({.network = network}));
  Check(group->Configure({.id = "benchmark", .handles = world.Exchange(group->handle())}));
  return group;
}

std::shared_ptr<ProcessGroupBaby> OpenBaby(const World& world, const BabyOptions& options) {
  std::shared_ptr<ProcessGroupBaby> group =
      Check(ProcessGroupBaby::Create({.network = {.interface = "lo"}}, options));
  Check(group->Configure({.id = "benchmark", .handles = world.Exchange(group->handle())}));
  return group;
}

Call StaylineSum(std::shared_ptr<ProcessGroup> group) {
  return [group = std::move(group)](std::span<float> data, auto) {
    Check(group->AllReduce(Buffer::Of(data)));
  };
}

Call StaylineBroadcast(std::shared_ptr<ProcessGroup> group) {
  return [group = std::move(group)](std::span<float> data, auto) {
    Check(group->Broadcast(Buffer::Of(data), Rank(0)));
  };
}

Call StaylineSumOfBFloat16(std::shared_ptr<ProcessGroup> group) {
  return [group = std::move(group)](std::span<float> data, auto) {
    Check(group->AllReduce(
        {.data = data.data(), .count = 2 * data.size(), .dtype = DType::kBFloat16}));
  };
}

Call StaylineSumOutOfPlace(std::shared_ptr<ProcessGroup> group) {
  return [group = std::move(group)](std::span<float> data, std::span<float> spare) {
    Check(group->Run(Operation::AllReduce(Buffer::Of(data), Buffer::Of(spare))));
  };
}

Call StaylineReduceScatter(std::shared_ptr<ProcessGroup> group, bool in_place) {
  return [group = std::move(group), in_place](std::span<float> data, std::span<float> spare) {
    Check(group->ReduceScatter(Buffer::Of(data), OwnPart(*group, in_place ? data : spare)));
  };
}

Call StaylineAllGather(std::shared_ptr<ProcessGroup> group, bool in_place) {
  return [group = std::move(group), in_place](std::span<float> data, std::span<float> spare) {
    Check(group->AllGather(OwnPart(*group, in_place ? data : spare), Buffer::Of(data)));
  };
}

}  // namespace stayline::bench
