#include "cli/summary.h"

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "cli/run_files.h"
#include "cli/run_record.h"
#include "cli/wording.h"

#include "checkpoint/run_folder.h"

namespace stayline::cli {
namespace {

// The run's own command, with `folder` as its --resume, or with none.
std::string CommandToResume(const std::vector<std::string>& arguments, bool resumed,
                            const std::string& folder) {
  std::vector<std::string> words;
  bool in_flags = true;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    in_flags &= word != "--";
    if (in_flags && resumed && (word == "--resume" || absl::StartsWith(word, "--resume="))) {
      i += word == "--resume" ? 1 : 0;
      in_flags = false;
      continue;
    }
    words.push_back(ShellWord(word));
  }
  if (!folder.empty()) words.insert(words.begin() + 2, {"--resume", ShellWord(folder)});
  return absl::StrJoin(words, " ");
}

}  // namespace

std::string Summary(const Outcome& outcome, const RunFacts& run) {
  std::string text = absl::StrFormat("stayline: the job %s after %.1f s\n",
                                     outcome.finished ? "finished" : "stopped before its end",
                                     absl::ToDoubleSeconds(run.elapsed));
  const auto [exit_code, cause] = outcome.Judge();
  if (!cause.empty()) text += SummaryLine("cause", cause);
  text += SummaryLine("steps", absl::StrCat(outcome.steps));
  if (!run.brief) text += outcome.figures;
  if (!run.brief && outcome.steps > 0) {
    text += SummaryLine("report", "stayline report " + ShellWord(run.logs));
  }
  if (exit_code == 0) return text;

  text += SummaryLine("log", LogIn(run.logs).native());
  if (outcome.saved_step < outcome.steps) {
    text += SummaryLine(
        "not saved",
        absl::StrCat("steps ", outcome.saved_step, " to ", outcome.steps,
                     run.shares_job ? ", unless the job's other machines have them" : " are lost"));
  }
  if (outcome.saved_step == 0) return text;
  text +=
      SummaryLine("saved", absl::StrCat("step ", outcome.saved_step, ", in ", outcome.saved_in));
  const bool needs_folder = checkpoint::HasCheckpoints(run.folder);
  return absl::StrCat(text, "to resume:\n  ",
                      CommandToResume(run.arguments, run.resumed, needs_folder ? run.folder : ""),
                      "\n");
}

}  // namespace stayline::cli
