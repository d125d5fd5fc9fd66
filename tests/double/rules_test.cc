// Shows that the double works, and that it catches what it claims to.

#include <cuda.h>
#include <nccl.h>

#include <array>
#include <bit>
#include <future>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

#include "tests/double/control.h"

namespace stayline::test::gpu_double {
namespace {

void UseDevice(int device) {
  CUcontext context = nullptr;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, device);
  cuCtxSetCurrent(context);
}

CUdeviceptr Address(const void* pointer) { return std::bit_cast<CUdeviceptr>(pointer); }

// Room for 8.
float* Allocate() {
  CUdeviceptr address = 0;
  cuMemAlloc(&address, 8 * sizeof(float));
  return std::bit_cast<float*>(address);
}

ncclUniqueId NewId() {
  ncclUniqueId id;
  ncclGetUniqueId(&id);
  return id;
}

// One rank with a non-blocking communicator, by default on the device of that number.
struct Member {
  explicit Member(const ncclUniqueId& id = NewId(), int size = 1, int rank = 0, int device = -1) {
    UseDevice(device < 0 ? rank : device);
    data = Allocate();
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    set_up = Settle(ncclCommInitRankConfig(&comm, size, id, rank, &config));
  }

  ~Member() {
    ncclCommAbort(comm);
    cuStreamDestroy(stream);
    cuMemFree(Address(data));
  }

  ncclResult_t Settle(ncclResult_t state) const {
    for (; state == ncclInProgress; std::this_thread::yield()) ncclCommGetAsyncError(comm, &state);
    return state;
  }

  ncclResult_t Sum(size_t count, float* output = nullptr) const {
    return ncclAllReduce(data, output == nullptr ? data : output, count, ncclFloat32, ncclSum, comm,
                         stream);
  }

  float* data = nullptr;
  CUstream stream = nullptr;
  ncclComm_t comm = nullptr;
  ncclResult_t set_up = ncclInProgress;
};

template <typename Function>
void OnRanks(int size, const Function& function) {
  const ncclUniqueId id = NewId();
  std::vector<std::jthread> threads;
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&, rank] {
      const Member member(id, size, rank);
      function(member, rank);
      cuStreamSynchronize(member.stream);
    });
  }
}

TEST(GpuDouble, SumsOverThreeRanksAndLeavesNothing) {
  OnRanks(3, [](const Member& member, int rank) {
    std::array<float, 2> values = {1, static_cast<float>(10 * rank)};
    cuMemHostRegister(values.data(), sizeof(values), 0);
    cuMemcpyAsync(Address(member.data), Address(values.data()), sizeof(values), member.stream);
    member.Settle(member.Sum(values.size()));
    cuMemcpyAsync(Address(values.data()), Address(member.data), sizeof(values), member.stream);
    cuStreamSynchronize(member.stream);
    cuMemHostUnregister(values.data());
    EXPECT_EQ(values, (std::array<float, 2>{3, 30}));
  });
  const Census census = TakeCensus();
  EXPECT_EQ(census.communicators + census.unused_ids + census.streams, 0);
  EXPECT_EQ(census.device_bytes + census.pinned_bytes, 0);
}

TEST(GpuDouble, RejectsTwoRanksOnOneDevice) {
  const ncclUniqueId id = NewId();
  const auto join = [&](int rank) { EXPECT_EQ(Member(id, 2, rank, 0).set_up, ncclInvalidUsage); };
  const std::jthread first(join, 0);
  const std::jthread second(join, 1);
}

class GpuDoubleDeathTest : public testing::Test {
 protected:
  GpuDoubleDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  void CopyAfterFree() const {
    float* freed = Allocate();
    std::promise<void> gate;
    const auto wait = [](void* of) { static_cast<std::promise<void>*>(of)->get_future().wait(); };
    cuLaunchHostFunc(member.stream, wait, &gate);
    cuMemcpyAsync(Address(member.data), Address(freed), 4, member.stream);
    cuMemFree(Address(freed));
    gate.set_value();
    cuStreamSynchronize(member.stream);
  }

  const Member member;
};

TEST_F(GpuDoubleDeathTest, DeviceMemoryIsOutOfTheHostsReach) {
  EXPECT_DEATH(*static_cast<volatile float*>(member.data) = 1, "");
}

TEST_F(GpuDoubleDeathTest, CallsNeedTheRightContext) {
  EXPECT_DEATH(std::thread(Allocate).join(), "rule broken: .*no current context");
  EXPECT_DEATH((UseDevice(1), member.Sum(1)), "another device's");
}

TEST_F(GpuDoubleDeathTest, ACaptureForbidsCallsThatWait) {
  const auto capture = [&] { cuStreamBeginCapture(member.stream, CU_STREAM_CAPTURE_MODE_GLOBAL); };
  EXPECT_DEATH((capture(), cuStreamSynchronize(nullptr)), "invalidate the capture");
  EXPECT_DEATH((capture(), member.Sum(1)), "being captured");
}

TEST_F(GpuDoubleDeathTest, CopiesStayInLivePinnedOrDeviceMemory) {
  const float pageable = 0;
  const CUdeviceptr data = Address(member.data);
  EXPECT_DEATH(cuMemcpyAsync(data, Address(&pageable), 4, member.stream), "nor pinned");
  EXPECT_DEATH(cuMemcpyAsync(data, data + 30, 4, member.stream), "overruns");
  EXPECT_DEATH(CopyAfterFree(), "freed before");
}

TEST_F(GpuDoubleDeathTest, OnlyBasesAreExportedAndOnlyToOthers) {
  CUipcMemHandle handle;
  CUdeviceptr opened = 0;
  EXPECT_DEATH(cuIpcGetMemHandle(&handle, Address(member.data + 1)), "not the base");
  cuIpcGetMemHandle(&handle, Address(member.data));
  EXPECT_DEATH(cuIpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS), "its own");
}

TEST_F(GpuDoubleDeathTest, ACommunicatorIsUsedByOneThreadWhenReady) {
  EXPECT_DEATH(std::thread([&] { member.Sum(1); }).join(), "another thread");
  EXPECT_DEATH((member.Sum(1), member.Sum(1)), "still in progress");
  EXPECT_DEATH((ncclCommAbort(member.comm), member.Sum(1)), "aborted");
  EXPECT_DEATH((ncclGroupStart(), ncclCommAbort(member.comm)), "a group is open");
}

TEST_F(GpuDoubleDeathTest, BuffersFitAndOverlapOnlyInPlace) {
  EXPECT_DEATH(member.Sum(9), "overruns");
  EXPECT_DEATH(member.Sum(4, member.data + 1), "in-place");
}

TEST_F(GpuDoubleDeathTest, RanksMustMatch) {
  const auto sum = [](const Member& self, int rank) { self.Settle(self.Sum(1 + rank)); };
  EXPECT_DEATH(OnRanks(2, sum), "must match.*all-reduce");
  const auto send = [](const Member& self, int rank) {
    self.Settle(rank == 0 ? ncclSend(self.data, 1, ncclFloat32, 1, self.comm, self.stream)
                          : ncclRecv(self.data, 1, ncclInt32, 0, self.comm, self.stream));
  };
  EXPECT_DEATH(OnRanks(2, send), "must match.*message");
}

}  // namespace
}  // namespace stayline::test::gpu_double
