#include "base/memory_limit.h"

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"

namespace stayline {
namespace {

namespace fs = std::filesystem;

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* prefix;  // Of the keys in memory.stat that include the cgroups below.
};
constexpr CgroupFiles kVersion1 = {"sys/fs/cgroup/memory", "memory.limit_in_bytes",
                                   "memory.usage_in_bytes", "total_"};
constexpr CgroupFiles kVersion2 = {"sys/fs/cgroup", "memory.max", "memory.current", ""};

// The number after the word `key`, or else at the start.
std::optional<uint64_t> NumberIn(const fs::path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

uint64_t FreeIn(const fs::path& cgroup, const CgroupFiles& files) {
  const std::optional<uint64_t> limit = NumberIn(cgroup / files.limit);
  if (!limit.has_value()) return UINT64_MAX;
  uint64_t used = NumberIn(cgroup / files.usage).value_or(0);
  for (const std::string key : {"active_file", "inactive_file"}) {
    used -= std::min(used, NumberIn(cgroup / "memory.stat", files.prefix + key).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

}  // namespace

uint64_t AvailableMemory(const fs::path& root) {
  uint64_t available = NumberIn(root / "proc/meminfo", "MemAvailable:").value_or(0) << 10;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3 || !(fields[1].empty() || absl::StrContains(fields[1], "memory")))
      continue;
    const CgroupFiles& files = fields[1].empty() ? kVersion2 : kVersion1;
    fs::path cgroup = root / files.mount;
    available = std::min(available, FreeIn(cgroup, files));
    for (const fs::path& name : fs::path(fields[2]).relative_path()) {
      available = std::min(available, FreeIn(cgroup /= name, files));
    }
  }
  return available;
}

}  // namespace stayline
