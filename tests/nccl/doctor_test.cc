// What `stayline doctor` says of GPUs and NCCL. tests/operations/test_doctor.py has its other
// checks.

#include <fstream>

#include "tests/support/matchers.h"
#include "tests/support/process.h"

namespace stayline::test {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

// With no Python on the PATH, so that PyTorch has no say.
std::string Doctor(int expected_code, Variables variables, const std::string& replicas = "1") {
  variables["PATH"] = "/nowhere";
  Process process({"stayline", "doctor", "--replicas", replicas}, variables);
  EXPECT_EQ(process.Wait().code, expected_code);
  return process.output();
}

TEST(Doctor, CountsTheGpusAndFindsNccl) {
  EXPECT_THAT(Doctor(0, {{"CUDA_VISIBLE_DEVICES", "1,2"}}, "2"),
              AllOf(ContainsRegex("ok +GPUs +2 x "), ContainsRegex("ok +NCCL +/.*libnccl.so.2")));
}

TEST(Doctor, TakesNoGpuForAProblemOnlyIfNcclIsAskedFor) {
  const TempFolder folder;
  std::ofstream(folder / "libcuda.so.1").flush();  // Hides any real one.
  EXPECT_THAT(Doctor(0, {{"LD_LIBRARY_PATH", folder / ""}}),
              AllOf(HasSubstr("no NVIDIA driver"), Not(ContainsRegex(" NCCL  "))));
  EXPECT_THAT(Doctor(1, {{"CUDA_VISIBLE_DEVICES", "-1"}, {"STAYLINE_BACKEND", "nccl"}}),
              AllOf(HasSubstr("CUDA_VISIBLE_DEVICES is '-1'"), HasSubstr("nccl needs a GPU")));
}

TEST(Doctor, JudgesTooFewGpusAsARunWould) {
  EXPECT_THAT(Doctor(0, {}, "5"), ContainsRegex("warning +GPUs +.*the machine has 4"));
  EXPECT_THAT(Doctor(1, {{"CUDA_VISIBLE_DEVICES", "0"}}, "2"),
              ContainsRegex("PROBLEM +GPUs +.*CUDA_VISIBLE_DEVICES names 1"));
}

TEST(Doctor, NamesAGpuThatCannotRunTheKernels) {
  EXPECT_THAT(Doctor(1, {{"GPU_DOUBLE_FAULTS", "kOldDriver,kNoCompiler"}}),
              AllOf(ContainsRegex("PROBLEM +GPUs +GPU 0: "), HasSubstr("nvidia-smi")));
}

TEST(Doctor, NamesAnNcclThatIsNotThere) {
  EXPECT_THAT(Doctor(1, {{"STAYLINE_NCCL", "/nowhere/libnccl.so"}}),
              ContainsRegex("PROBLEM +NCCL +.*/nowhere/libnccl.so"));
}

}  // namespace
}  // namespace stayline::test
