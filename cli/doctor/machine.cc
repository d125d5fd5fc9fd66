// The checks of the kernel, the limit on open files, the GPUs and NCCL.

#include <sys/resource.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "cli/descriptors.h"
#include "cli/doctor/checks.h"
#include "cli/gpus.h"

#include "backends/nccl/library.h"
#include "base/environment.h"
#include "base/process_handle.h"
#include "base/status.h"
#include "base/text.h"
#include "device/gpu.h"

namespace stayline::cli::doctor {
namespace {

// Tried for real, as a sandbox can forbid what the kernel's version promises.
absl::Status WatchAChild() {
  const pid_t child = fork();
  if (child < 0) return ErrnoError("cannot start a process", errno);
  if (child == 0) _exit(EXIT_SUCCESS);
  ASSIGN_OR_RETURN(const ProcessHandle handle, AdoptChild(child));
  if (handle.Reap().has_value()) return absl::OkStatus();
  return ErrnoError("cannot wait for a process", errno);
}

bool BackendIs(const char* name) {
  return absl::EqualsIgnoreCase(Environment("STAYLINE_BACKEND"), name);
}

void ExplainNoGpu(const absl::Status& error, const Findings& findings) {
  std::string text(error.ok() ? "this process sees none" : error.message());
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (const char* visible = std::getenv(kVisibleGpusVariable)) {
    absl::StrAppend(&text, "; ", kVisibleGpusVariable, " is '", visible, "'");
  }
  if (BackendIs("nccl")) {
    return findings.Problem(text, "STAYLINE_BACKEND=nccl needs a GPU; unset it to use the CPU.");
  }
  if (access("/dev/nvidiactl", F_OK) == 0) {
    return findings.Warning(text,
                            "This machine has NVIDIA devices. See whether `nvidia-smi` works, and "
                            "use a Stayline that was built with the CUDA Toolkit.");
  }
  // The rest is the dynamic linker's way to say the same.
  findings.Note(absl::StrContains(text, "libcuda.so.1: cannot open")
                    ? "none, as there is no NVIDIA driver; jobs run on the CPU"
                    : absl::StrCat("none, so jobs run on the CPU (", text, ")"));
}

// Opens each as a replica would, and loads Stayline's kernels on it.
void TryGpus(int count, const Findings& findings) {
  std::map<std::string, int> by_name;
  for (int i = 0; i < count; ++i) {
    const absl::StatusOr<Gpu*> gpu = Gpu::Open(i);
    const absl::Status loaded = gpu.ok() ? (*gpu)->LoadKernels() : gpu.status();
    if (loaded.ok()) {
      ++by_name[(*gpu)->name()];
    } else {
      findings.Problem(Annotate(loaded, "GPU ", i).message(),
                       "See in `nvidia-smi` whether it is in use or the driver is old, or leave it "
                       "out of CUDA_VISIBLE_DEVICES.");
    }
  }
  std::vector<std::string> kinds;
  for (const auto& [name, number] : by_name) kinds.push_back(absl::StrCat(number, " x ", name));
  if (!kinds.empty()) findings.Ok(JoinNames(kinds));
}

void TryNccl(const Findings& findings) {
  const absl::StatusOr<const nccl::Library*> library = nccl::Library::Load();
  if (library.ok()) return findings.Ok((*library)->path());
  if (!Environment(kNcclVariable).empty()) {
    return findings.Problem(library.status().message(),
                            "Set STAYLINE_NCCL to the path of a libnccl.so.2, or unset it.");
  }
  findings.Warning(library.status().message(),
                   "PyTorch for CUDA brings its own. For a C++ program, install NCCL 2.14 or "
                   "later, or set STAYLINE_NCCL to the path of libnccl.so.2.");
}

}  // namespace

void CheckKernel(const Flags& /*flags*/, const Findings& findings) {
  utsname names = {};
  uname(&names);
  const std::string release = &names.release[0];
  const absl::Status watched = WatchAChild();
  if (watched.ok()) return findings.Ok(release);
  findings.Problem(Annotate(watched, release).message(),
                   "Stayline needs Linux 5.4 or later, and in a container a seccomp profile that "
                   "allows pidfd_open.");
}

void CheckOpenFiles(const Flags& flags, const Findings& findings) {
  const absl::Status allowed = AllowDescriptorsFor(flags.replicas, flags.shards,
                                                   /*own_lighthouse=*/flags.lighthouse.empty());
  if (!allowed.ok()) return findings.Problem(allowed.message(), "");
  rlimit limit = {};
  getrlimit(RLIMIT_NOFILE, &limit);
  findings.Ok(absl::StrCat("up to ", limit.rlim_cur));
}

void CheckGpus(const Flags& flags, const Findings& findings) {
  // This comes first, since it forks, which a process that has started the driver must not.
  const absl::StatusOr<GpuPlan> plan = DivideGpus(flags.replicas, flags.shards);
  const absl::StatusOr<int> count = Gpu::Count();
  const bool has_gpus = count.value_or(0) > 0;
  has_gpus ? TryGpus(*count, findings) : ExplainNoGpu(count.status(), findings);
  if (!plan.ok()) {
    findings.Problem(plan.status().message(), "");
  } else if (!plan->shortage.empty()) {
    findings.Warning(plan->shortage, "");
  }
  if (has_gpus && !BackendIs("host")) TryNccl(findings.On("NCCL"));
}

}  // namespace stayline::cli::doctor
