#include "backends/host/butterfly_plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace stayline::host {
namespace {

struct Team {
  std::vector<Rank> members;  // In the order of their units, of which they own equally many.
  int level = 0;
};

// Into how many parts to divide `count` teams, of which there are more than kFanOut, so that it
// takes the fewest stages. Equal parts need the fewest connections.
int PartsOf(int count) {
  int stages = 1;
  int reach = 1;  // The most that one stage fewer can merge.
  for (; reach * kFanOut < count; reach *= kFanOut) ++stages;
  const int least = (count + reach - 1) / reach;
  const int even = std::max(least, static_cast<int>(std::lround(std::pow(count, 1.0 / stages))));
  const auto cost = [&](int parts) {
    return std::pair(count % parts != 0, std::abs(parts - even));
  };
  int best = even;
  for (int parts = least; parts <= kFanOut; ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

class Planner {
 public:
  Planner(Rank rank, int units) : rank_(rank), units_(units) {}

  Team Merge(std::span<const Team> teams) {
    if (teams.size() == 1 && teams[0].level > 0) return teams[0];
    if (teams.size() <= kFanOut) return MergeInOneStage(teams);
    const size_t parts = PartsOf(static_cast<int>(teams.size()));
    std::vector<Team> merged;
    for (size_t part = 0, begin = 0; part < parts; ++part) {
      const size_t end = teams.size() * (part + 1) / parts;
      merged.push_back(Merge(teams.subspan(begin, end - begin)));
      begin = end;
    }
    return MergeInOneStage(merged);
  }

  std::vector<ButterflyPlan::Stage> TakeStages() && { return std::move(stages_); }

 private:
  Team MergeInOneStage(std::span<const Team> teams) {
    // Each member is placed by the middle of the run that it owns.
    std::vector<std::pair<double, Rank>> places;
    Team merged;
    for (const Team& team : teams) {
      const auto size = static_cast<double>(team.members.size());
      for (double place = 0.5; const Rank rank : team.members) {
        places.emplace_back(place++ / size, rank);
      }
      merged.level = std::max(merged.level, team.level + 1);
    }
    std::ranges::stable_sort(places, {}, &std::pair<double, Rank>::first);
    for (const auto& [place, rank] : places) merged.members.push_back(rank);
    if (std::ranges::count(merged.members, rank_) > 0) AddStage(teams, merged);
    return merged;
  }

  void AddStage(std::span<const Team> teams, const Team& merged) {
    ButterflyPlan::Stage& stage = stages_.emplace_back();
    stage.level = merged.level;
    for (const Team& team : teams) {
      if (std::ranges::count(team.members, rank_) > 0) {
        stage.own_team = static_cast<int>(stage.teams.size());
      }
      stage.teams.push_back(team.members);
    }
    for (int begin = 0; begin < units_;) {
      ButterflyPlan::Segment segment = {.begin = begin, .end = units_};
      const auto owner_in = [&](const Team& team) {
        const int size = static_cast<int>(team.members.size());
        const int place = (((begin + 1) * size) - 1) / units_;
        segment.end = std::min(segment.end, (place + 1) * units_ / size);
        return team.members[place];
      };
      for (const Team& team : teams) segment.old_owners.push_back(owner_in(team));
      segment.new_owner = owner_in(merged);
      if (segment.old_owners[stage.own_team] == rank_) stage.before.push_back(segment);
      if (segment.new_owner == rank_) stage.after.push_back(segment);
      begin = segment.end;
    }
  }

  const Rank rank_;
  const int units_;
  std::vector<ButterflyPlan::Stage> stages_;
};

}  // namespace

ButterflyPlan ButterflyPlan::Of(Rank rank, std::span<const int> hosts) {
  const int size = static_cast<int>(hosts.size());
  const int host_count = std::ranges::max(hosts) + 1;
  // With one rank on each host there is nothing to do there first.
  std::vector<std::vector<Team>> singles(host_count < size ? host_count : 1);
  for (int one = 0; one < size; ++one) {
    singles[host_count < size ? hosts[one] : 0].push_back({.members = {Rank(one)}});
  }
  Planner planner(rank, size);
  std::vector<Team> of_hosts;
  of_hosts.reserve(singles.size());
  for (const std::vector<Team>& on_host : singles) of_hosts.push_back(planner.Merge(on_host));
  Team all = planner.Merge(of_hosts);
  return {.stages = std::move(planner).TakeStages(), .owners = std::move(all.members)};
}

}  // namespace stayline::host
