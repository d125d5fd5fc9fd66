#include "cli/report/page.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <span>
#include <tuple>
#include <utility>

#include "absl/strings/str_replace.h"
#include "nlohmann/json.hpp"

#include "base/text.h"
#include "report_page.h"

namespace stayline::cli::report {
namespace {

using nlohmann::json;

constexpr size_t kMostFaults = 5000;
constexpr size_t kMostLanes = 1000;
constexpr size_t kMostStateChanges = 60'000;  // In all lanes together.
constexpr size_t kMostStops = 1000;

constexpr std::array kFaultKinds = {"death",      "dropout", "non_finite",  "damage",
                                    "bad_sample", "stop",    "failed_step", "rollback"};

// To a tenth of a millisecond, which keeps the numbers short.
double Rounded(Seconds seconds) { return std::round(seconds * 1e4) / 1e4; }

// The states at `count` even times, for a lane with more changes than the page has room for.
std::vector<StateChange> Resample(const std::vector<StateChange>& changes, size_t count) {
  const Seconds begin = changes.front().time;
  const Seconds step = (changes.back().time - begin) / static_cast<double>(count);
  std::vector<StateChange> sample;
  for (size_t i = 0; i < count; ++i) {
    const Seconds time = begin + (step * static_cast<double>(i));
    const auto after = std::ranges::upper_bound(changes, time + (step / 2), {}, &StateChange::time);
    sample.push_back({time, std::prev(after)->state});
  }
  sample.push_back(changes.back());
  return sample;
}

// Times in the JSON are in seconds from the run's beginning.
class Encoder {
 public:
  explicit Encoder(const Analysis& analysis) : analysis_(analysis) {}

  double At(Seconds time) const { return Rounded(time - analysis_.wall.begin); }

  json Points(const std::vector<Progress>& points) const {
    json list = json::array();
    for (const Progress& point : points) list.push_back({At(point.time), point.steps});
    return list;
  }

  json Stops() const {
    json list = json::array();
    for (const Interval& stop : analysis_.stops) {
      if (list.size() < kMostStops) list.push_back({At(stop.begin), At(stop.end)});
    }
    return list;
  }

  json Spent() const {
    const TimeSpent& spent = analysis_.spent;
    return {{"training", Rounded(spent.training)},     {"lost", Rounded(spent.lost)},
            {"recovering", Rounded(spent.recovering)}, {"resizing", Rounded(spent.resizing)},
            {"starting", Rounded(spent.starting)},     {"ending", Rounded(spent.ending)},
            {"stopped", Rounded(spent.stopped)}};
  }

  json Totals() const {
    std::map<std::string, int64_t> by_kind;
    int64_t retried = 0;
    int64_t lost = 0;
    for (const Incident& incident : analysis_.incidents) {
      for (const Fault& fault : incident.faults) ++by_kind[KindOf(fault)];
      retried += incident.retried_steps;
      lost += incident.lost_steps;
    }
    return {{"faults", by_kind}, {"retried_steps", retried}, {"lost_steps", lost}};
  }

  // The costliest, if there are too many.
  json Incidents() const {
    std::vector<const Incident*> chosen;
    for (const Incident& incident : analysis_.incidents) chosen.push_back(&incident);
    std::ranges::stable_sort(chosen, std::greater(), &Incident::cost);
    json list = json::array();
    for (size_t room = kMostFaults; const Incident* incident : chosen) {
      if (room == 0) break;
      const auto faults =
          std::span(incident->faults).first(std::min(room, incident->faults.size()));
      room -= faults.size();
      list.push_back({{"faults", Faults(faults)},
                      {"paused_at", At(std::max(incident->pause.begin, analysis_.wall.begin))},
                      {"pause", Rounded(incident->pause.end - incident->pause.begin)},
                      {"healing", Rounded(incident->healing)},
                      {"lost", Rounded(incident->lost)},
                      {"retried_steps", incident->retried_steps},
                      {"lost_steps", incident->lost_steps}});
    }
    return list;
  }

  json Lanes(const History& history) const {
    const size_t count = std::min(history.replicas.size(), kMostLanes);
    json list = json::array();
    for (const auto& [name, changes] : history.replicas) {
      if (list.size() < count) list.push_back(Lane(name, changes, kMostStateChanges / count));
    }
    return list;
  }

 private:
  static const char* KindOf(const Fault& fault) {
    return kFaultKinds.at(static_cast<size_t>(fault.kind));
  }

  json Faults(std::span<const Fault> faults) const {
    json list = json::array();
    for (const Fault& fault : faults) {
      list.push_back(
          {{"kind", KindOf(fault)},
           {"time", At(fault.time)},
           {"step", fault.step},
           {"replica", Printable(fault.replica, kMaxNameBytes)},
           {"cause", fault.cause},
           {"away", fault.back ? json(Rounded(fault.back->time - fault.time)) : json()}});
    }
    return list;
  }

  json Lane(const std::string& name, std::vector<StateChange> changes, size_t room) const {
    std::ranges::stable_sort(changes, {}, &StateChange::time);
    Seconds training = 0;
    for (size_t i = 1; i < changes.size(); ++i) {
      if (changes[i - 1].state == ReplicaState::kTraining) {
        training += changes[i].time - changes[i - 1].time;
      }
    }
    const bool sampled = changes.size() > room;
    if (sampled) changes = Resample(changes, room);
    const auto repeats = std::ranges::unique(changes, {}, &StateChange::state);
    changes.erase(repeats.begin(), repeats.end());
    json list = json::array();
    for (const auto& [time, state] : changes) list.push_back({At(time), static_cast<int>(state)});
    return {{"name", Printable(name, kMaxNameBytes)},
            {"training", Rounded(training)},
            {"sampled", sampled},
            {"changes", std::move(list)}};
  }

  const Analysis& analysis_;
};

// Null unless a launcher's `end` is the last that happened.
json EndingOf(const History& history, const Analysis& analysis) {
  const std::optional<Event>& end = history.ending;
  if (!end || absl::ToDoubleSeconds(end->time - absl::UnixEpoch()) < analysis.wall.end) return {};
  return {{"status", end->participants}, {"cause", Printable(end->reason, kMaxReasonBytes)}};
}

}  // namespace

std::string MakePage(const History& history, const Analysis& analysis,
                     const std::vector<std::string>& logs, const std::vector<std::string>& notes) {
  const Encoder encoder(analysis);
  const json run = {{"job", history.jobs.empty() ? json() : json(*history.jobs.begin())},
                    {"logs", logs},
                    {"notes", notes},
                    {"has_launcher", history.has_launcher},
                    {"ending", EndingOf(history, analysis)},
                    {"begin", analysis.wall.begin},
                    {"wall", encoder.At(analysis.wall.end)},
                    {"steps", analysis.steps},
                    {"step_time", analysis.step_time},
                    {"replicas", history.replicas.size()},
                    {"spent", encoder.Spent()},
                    {"totals", encoder.Totals()},
                    {"incidents", encoder.Incidents()},
                    {"lanes", encoder.Lanes(history)},
                    {"progress", encoder.Points(analysis.progress)},
                    {"checkpoints", encoder.Points(history.checkpoints.points())},
                    {"stops", encoder.Stops()}};
  // With no "<" in it, nothing can end the element that holds it.
  const std::string data = absl::StrReplaceAll(run.dump(), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(k_report_html, {{"{{data}}", data},
                                             {"{{style}}", k_report_css},
                                             {"{{timeline}}", k_timeline_js},
                                             {"{{format}}", k_format_js},
                                             {"{{report}}", k_report_js}});
}

}  // namespace stayline::cli::report
