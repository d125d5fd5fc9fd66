#include "cli/live_view.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <tuple>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/terminal.h"
#include "cli/wording.h"

#include "base/clock.h"
#include "base/environment.h"

namespace stayline::cli {
namespace {

constexpr absl::Duration kRefreshEvery = absl::Milliseconds(200);
constexpr absl::Duration kRateWindow = absl::Seconds(30);
constexpr absl::Duration kPrintBarsEvery = absl::Seconds(30);

std::string RateText(double per_second) {
  if (per_second < 1) return absl::StrFormat("%.1f s/step", 1 / per_second);
  return absl::StrFormat("%.*f steps/s", per_second < 100 ? 1 : 0, per_second);
}

// In its two largest units.
std::string SpanText(double span) {
  const auto seconds = static_cast<int64_t>(std::ceil(std::min(span, 1e12)));
  const int64_t minutes = seconds / 60;
  const int64_t hours = minutes / 60;
  if (minutes == 0) return absl::StrCat(seconds, "s");
  if (hours == 0) return absl::StrFormat("%dm%02ds", minutes, seconds % 60);
  if (hours < 24) return absl::StrFormat("%dh%02dm", hours, minutes % 60);
  return absl::StrFormat("%dd%02dh", hours / 24, hours % 24);
}

// The leader's if it has any, since a script may draw them only there. Else those of a replica that
// is at the job's step, and not of one that is still loading its model or has been left behind.
const ReplicaProcess* WhoseBars(const Slots& slots, const std::string& leader) {
  const int64_t job_step = Furthest(slots);
  const auto merit = [&](const Slot& slot) {
    const bool has_bars = slot.process != nullptr && !slot.process->Bars(true).empty();
    const bool keeps_up = slot.has_trained() && slot.page->held + 1 >= job_step;
    return std::tuple(has_bars, slot.has_trained() && slot.name.text == leader, keeps_up);
  };
  return std::ranges::max_element(slots, {}, merit)->process.get();
}

}  // namespace

void StepRate::OnStep(int64_t step, absl::Time now) {
  if (!seen_.empty() && step == seen_.back().second) return;
  if (!seen_.empty() && step < seen_.back().second) seen_.clear();
  seen_.emplace_back(now, step);
  while (seen_.size() > 2 && seen_[1].first < now - kRateWindow) seen_.pop_front();
}

std::optional<double> StepRate::per_second() const {
  if (seen_.size() < 2) return std::nullopt;
  return static_cast<double>(seen_.back().second - seen_.front().second) /
         absl::ToDoubleSeconds(seen_.back().first - seen_.front().first);
}

bool StepRate::IsOverdue(absl::Time now) const {
  const std::optional<double> rate = per_second();
  return !rate.has_value() || now > seen_.back().first + absl::Seconds(1 + (3 / *rate));
}

std::string LiveLine(const LiveFacts& facts, int columns) {
  std::vector<std::pair<int, std::string>> parts;  // Each with how much it matters.
  const int64_t steps_left = facts.expected_steps - facts.step;
  const std::string total =
      facts.expected_steps > 0 && steps_left >= 0 ? absl::StrCat("/", facts.expected_steps) : "";
  if (!facts.state.empty()) parts.emplace_back(5, facts.state);
  if (facts.step > 0) parts.emplace_back(6, absl::StrCat("step ", facts.step, total));
  if (const std::optional<double> rate = facts.steps_per_second) {
    parts.emplace_back(2, RateText(*rate));
    if (steps_left > 0) {
      parts.emplace_back(3, SpanText(static_cast<double>(steps_left) / *rate) + " left");
    }
  }
  parts.emplace_back(4, absl::StrCat(facts.replicas_up, "/", facts.replicas, " replicas up"));
  if (facts.faults > 0) parts.emplace_back(1, Count(facts.faults, "fault"));
  if (facts.saved_step > 0) parts.emplace_back(0, absl::StrCat("saved step ", facts.saved_step));
  for (;; parts.erase(std::ranges::min_element(parts))) {
    std::string line = absl::StrJoin(
        parts, " | ", [](std::string* out, const auto& part) { *out += part.second; });
    if (std::ssize(line) < columns) return line;
    if (parts.size() == 1) return line.substr(0, std::max(columns - 1, 0));
  }
}

LiveView::LiveView(Console& console)
    : console_(console), print_bars_at_(SteadyNow() + kPrintBarsEvery) {}

void LiveView::Refresh(const Slots& slots, const std::string& leader, LiveFacts facts) {
  const absl::Time now = SteadyNow();
  refresh_at_ = now + kRefreshEvery;
  bool may_prompt = false;
  int64_t live_step = 0;
  for (const Slot& slot : slots) {
    facts.replicas += slot.wanted() ? 1 : 0;
    facts.replicas_up += slot.has_trained() && !slot.scaled_away ? 1 : 0;
    facts.expected_steps = std::max<int64_t>(facts.expected_steps, slot.page->expected_steps);
    if (slot.has_trained()) live_step = std::max<int64_t>(live_step, slot.page->held);
    if (slot.process == nullptr) continue;
    may_prompt |= slot.process->has_input();
    slot.process->FitTerminal();
  }
  if (live_step > 0) rate_.OnStep(live_step, now);
  facts.step = live_step > 0 ? live_step : Furthest(slots);
  facts.steps_per_second = rate_.per_second();
  facts.saved_step = LastSaver(slots)->saved_step;

  const ReplicaProcess* const drawer = WhoseBars(slots, leader);
  std::vector<std::string> rows;
  if (drawer != nullptr) {
    rows = drawer->Bars(false);
    PrintNowAndThen(drawer->Bars(true), console_.has_footer() || rows.empty());
  }
  if (!console_.has_footer()) return;
  const winsize size = TerminalSize();
  rows.resize(std::min<size_t>(rows.size(), size.ws_row / 2));
  // A program that has stopped stepping may be reading, and the user typing where the line would
  // be.
  if (console_.shows(Importance::kNews) && !(may_prompt && rate_.IsOverdue(now))) {
    const std::string line = LiveLine(facts, size.ws_col);
    rows.push_back(Environment("NO_COLOR").empty() ? absl::StrCat("\033[1m", line, "\033[0m")
                                                   : line);
  }
  console_.SetFooter(!suspended_ && InForeground() ? absl::StrJoin(rows, "\n") : "");
}

void LiveView::Suspend(bool suspended) {
  suspended_ = suspended;
  console_.SetFooter("");
}

void LiveView::PrintNowAndThen(const std::vector<std::string>& bars, bool on_screen) {
  if (SteadyNow() < print_bars_at_ || bars.empty() || bars == printed_bars_) return;
  print_bars_at_ = SteadyNow() + kPrintBarsEvery;
  printed_bars_ = bars;
  const std::string text = absl::StrJoin(bars, "\n") + "\n";
  on_screen ? console_.Log(text) : console_.Print(STDERR_FILENO, text);
}

}  // namespace stayline::cli
