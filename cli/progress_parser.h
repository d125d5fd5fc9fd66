// Tells the lines of a program's output from its progress bars. A bar is a row that is drawn again
// and again after "\r". tqdm reaches a nested bar with newlines and comes back with cursor-up, so a
// newline below a bar does not yet say that the bar has ended.

#ifndef STAYLINE_CLI_PROGRESS_PARSER_H_
#define STAYLINE_CLI_PROGRESS_PARSER_H_

#include <deque>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"

namespace stayline::cli {

class ProgressParser {
 public:
  // Each gets its text with a newline. A line of more than 64 KiB comes in pieces.
  struct Handlers {
    std::function<void(absl::string_view line)> on_line;
    std::function<void(absl::string_view bar)> on_last_bar;  // The last state of one of tqdm's.
  };

  explicit ProgressParser(Handlers handlers) : handlers_(std::move(handlers)) {}

  void Feed(absl::string_view bytes);

  // Whether there are rows above the cursor, to which it may come back.
  bool holds_rows() const { return cursor_ > 0; }
  // For when it has not: hands them over.
  void ReleaseRows();
  // Takes the start of a line that has no end yet, and is no bar.
  std::string TakeUnfinished();
  // At the end of the output. Bars that were not closed are dropped.
  void Finish();

  // As they stand, from the top, with no control characters.
  std::vector<std::string> Bars() const;

 private:
  struct Row {
    std::string text = {};
    bool redrawn = false;
  };

  void OnText(absl::string_view text);
  void OnNewline();
  void OnEscape(absl::string_view sequence);
  void HandOver(const Row& row, bool closed) const;

  Handlers handlers_;
  std::deque<Row> rows_ = {Row()};
  size_t cursor_ = 0;
  bool returned_ = false;  // The next text replaces the cursor's row.
  std::string escape_;     // The start of a sequence whose end has yet to come.
};

// What all replicas' copies of a finished bar have in common: its title and its count.
std::string GistOfBar(absl::string_view bar);

// Without colours, other control characters, and white space at the end.
std::string WithoutControls(absl::string_view text);

}  // namespace stayline::cli

#endif  // STAYLINE_CLI_PROGRESS_PARSER_H_
