// What a job and its parts are lent while they handle one event.

#ifndef STAYLINE_LIGHTHOUSE_QUORUM_CONTEXT_H_
#define STAYLINE_LIGHTHOUSE_QUORUM_CONTEXT_H_

#include <cstdint>
#include <functional>
#include <utility>

#include "absl/time/time.h"

#include "lighthouse/quorum/effects.h"
#include "lighthouse/quorum/finished_runs.h"
#include "lighthouse/quorum/settings.h"

namespace stayline::lighthouse {

struct Context {
  void Send(SessionId to, protocol::Downward message) const {
    effects.deliveries.push_back({to, std::move(message)});
  }

  const Settings& settings;
  const std::function<uint64_t()>& draw_nonce;
  absl::Time now;
  Effects& effects;
  FinishedRuns& finished_runs;
};

}  // namespace stayline::lighthouse

#endif  // STAYLINE_LIGHTHOUSE_QUORUM_CONTEXT_H_
