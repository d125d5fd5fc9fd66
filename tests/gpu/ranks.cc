#include "tests/gpu/ranks.h"

#include <cuda.h>

#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"

#include "base/environment.h"
#include "base/library.h"

namespace stayline::test {
namespace {

constexpr int kRanks = 3;

// What tests need of the driver, and the library does not.
struct Extras {
  Library library = Must(Library::Load("libcuda.so.1"));
  STAYLINE_IMPORT(cuLaunchHostFunc);
  STAYLINE_IMPORT(cuMemGetInfo);
};

std::vector<std::string> ThroughFiles(const std::string& own, int rank, int size,
                                      const std::string& stem) {
  std::ofstream(absl::StrCat(stem, rank, ".part")) << own;
  std::filesystem::rename(absl::StrCat(stem, rank, ".part"), absl::StrCat(stem, rank));
  std::vector<std::string> all(size);
  for (int peer = 0; peer < size; ++peer) {
    Eventually("a peer's handle",
               [&] { return !!(std::ifstream(absl::StrCat(stem, peer)) >> all[peer]); });
  }
  return all;
}

}  // namespace

Variables SharingOneGpu() {
  return {{"NCCL_SOCKET_IFNAME", "lo"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_RAS_ENABLE", "0"}};
}

RankContext::RankContext(const Flavor& flavor, int rank, int size, const std::string& folder)
    : rank_(rank),
      group_(MakeGroup(flavor.base, {.kind = flavor.backend})),
      side_(Must(ProcessGroupWrapper::Create())),
      handles_(ThroughFiles(group_->handle(), rank, size, folder + "group")) {
  EXPECT_OK(side_->Configure(
      {"side", ThroughFiles(side_->handle(), rank, size, folder + "side"), kPatience}));
}

bool RankContext::Configure(int size) {
  Meet();
  ConfigureOptions options = {absl::StrCat("round ", ++rounds_), handles_, kPatience};
  if (size > 0) options.handles.resize(size);
  if (rank_ >= std::ssize(options.handles)) return false;
  const absl::Status configured = group_->Configure(options);
  if (!configured.ok()) throw std::runtime_error(configured.ToString());
  return true;
}

void RankContext::Meet() const {
  const absl::Status met = side_->Barrier();
  if (!met.ok()) throw std::runtime_error(met.ToString());
}

Gpu::Memory RankContext::Allocate(size_t bytes, bool shared) const {
  auto* baby = dynamic_cast<ProcessGroupBaby*>(group_.get());
  if (baby == nullptr || !shared) return Must(gpu().Allocate(bytes));
  return std::static_pointer_cast<std::byte>(
      Must(baby->AllocateBytes(bytes, {Device::Kind::kCuda, 0})));
}

void OnEachRank(const Flavor& flavor, const std::function<void(RankContext&)>& program,
                const Variables& variables) {
  if (const std::string rank = Environment("TEST_RANK"); !rank.empty()) {
    RankContext context(flavor, std::stoi(rank), kRanks, Environment("TEST_FOLDER"));
    context.Configure();
    program(context);
    context.Meet();
    return;
  }
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const TempFolder folder;
  std::vector<std::unique_ptr<Process>> ranks;
  for (int rank = 0; rank < kRanks; ++rank) {
    Variables all = SharingOneGpu();
    all.insert(variables.begin(), variables.end());
    all.insert({{"TEST_RANK", absl::StrCat(rank)},
                {"TEST_FOLDER", folder / ""},
                {"NCCL_HOSTID", absl::StrCat("rank-", rank)}});
    ranks.push_back(std::make_unique<Process>(
        std::vector<std::string>{
            std::filesystem::read_symlink("/proc/self/exe"),
            absl::StrCat("--gtest_filter=", test.test_suite_name(), ".", test.name())},
        all));
  }
  for (const std::unique_ptr<Process>& rank : ranks) {
    EXPECT_TRUE(rank->Wait().ok());
    EXPECT_THAT(rank->output(), testing::HasSubstr("[  PASSED  ] 1 test"));
  }
}

Gate::Gate(Gpu& gpu) : gpu_(gpu), stream_(Must(gpu.NewStream())) {
  EXPECT_OK(gpu.MakeCurrent());
  const auto wait = [](void* open) { static_cast<std::shared_future<void>*>(open)->wait(); };
  EXPECT_EQ(Extras().cuLaunchHostFunc(static_cast<CUstream>(stream()), wait, &open_), CUDA_SUCCESS);
}

Gate::~Gate() {
  Open();
  gpu_.Synchronize(stream()).IgnoreError();
}

void Gate::Open() {
  if (open_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) opened_.set_value();
}

size_t FreeBytes(Gpu& gpu) {
  size_t free = 0;
  size_t total = 0;
  EXPECT_OK(gpu.MakeCurrent());
  EXPECT_EQ(Extras().cuMemGetInfo(&free, &total), CUDA_SUCCESS);
  return free;
}

}  // namespace stayline::test
