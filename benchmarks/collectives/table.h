// Measures subjects side by side. Rank 0 prints the tables, in Markdown.

#ifndef STAYLINE_BENCHMARKS_COLLECTIVES_TABLE_H_
#define STAYLINE_BENCHMARKS_COLLECTIVES_TABLE_H_

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "benchmarks/collectives/subjects.h"

namespace stayline::bench {

inline constexpr size_t kKiB = 1024;
inline constexpr size_t kMiB = 1024 * kKiB;

struct Table {
  struct Subject {
    std::string label;
    Call call;
    bool sums = false;  // It is a sum of float32 in place, so its result can be checked.
  };

  // One subject's time over another's, by their indices.
  struct Ratio {
    size_t over;
    size_t under;
  };

  std::string title;
  std::vector<Subject> subjects;
  std::vector<Ratio> ratios;
  // The group whose allocator all subjects' memory comes from, if any.
  std::shared_ptr<ProcessGroupBaby> allocator = {};
  std::vector<size_t> sizes = {8,    kKiB,     64 * kKiB, 256 * kKiB,
                               kMiB, 4 * kMiB, 25 * kMiB, 256 * kMiB};
  int rounds = 31;
};

void PrintTimes(const World& world, const Table& table);

// How long Configure takes, for each kind of group.
void PrintRebuilds(const World& world);

// One row: the memory and the idle processor time that a group adds, after sums of `bytes`.
void PrintFootprint(const World& world, Transport transport, size_t bytes);

}  // namespace stayline::bench

#endif  // STAYLINE_BENCHMARKS_COLLECTIVES_TABLE_H_
