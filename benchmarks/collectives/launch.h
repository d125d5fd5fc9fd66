#ifndef STAYLINE_BENCHMARKS_COLLECTIVES_LAUNCH_H_
#define STAYLINE_BENCHMARKS_COLLECTIVES_LAUNCH_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace stayline::bench {

using Figures = std::map<std::string, double>;

// Runs collectives_rank for `library` on `ranks` processes, and returns what it printed. All
// traffic stays on loopback, and a run that takes more than five minutes is ended.
absl::StatusOr<Figures> Launch(const std::string& library, int ranks,
                               const std::vector<std::string>& cases);

}  // namespace stayline::bench

#endif  // STAYLINE_BENCHMARKS_COLLECTIVES_LAUNCH_H_
