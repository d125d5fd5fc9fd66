// How much more memory this process may take before it, or its neighbours, are in trouble.

#ifndef STAYLINE_BASE_MEMORY_LIMIT_H_
#define STAYLINE_BASE_MEMORY_LIMIT_H_

#include <cstdint>
#include <filesystem>

namespace stayline {

// In bytes: the least that the machine, the process's cgroup or any above that has free. Cached
// files count as free. /proc and /sys are looked for in `root`.
uint64_t AvailableMemory(const std::filesystem::path& root = "/");

}  // namespace stayline

#endif  // STAYLINE_BASE_MEMORY_LIMIT_H_
