#include "cli/progress_parser.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace stayline::cli {
namespace {

constexpr size_t kLongestRow = size_t{64} << 10;
constexpr size_t kMostRows = 32;
constexpr size_t kLongestEscape = 32;
constexpr size_t kNowhere = absl::string_view::npos;

// Of the escape sequence that `text` begins with. 0 if more of it is to come.
size_t LengthOfEscape(absl::string_view text) {
  if (text.size() < 2) return 0;
  if (text[1] != '[') return 1;
  const size_t last = text.find_first_not_of("0123456789;?", 2);
  if (last == kNowhere) return text.size() < kLongestEscape ? 0 : 1;
  return absl::ascii_isalpha(text[last]) ? last + 1 : 1;
}

// A bar of tqdm's ends in its times and its rate: "[00:07<01:12,  9.5it/s, loss=0.3]". Returns
// where that part begins.
size_t FindTimes(absl::string_view row) {
  for (size_t at = row.find('['); at != kNowhere; at = row.find('[', at + 1)) {
    const size_t end = row.find_first_not_of("0123456789:", at + 1);
    if (end == kNowhere || end <= at + 5 || row[end - 3] != ':') continue;
    const absl::string_view rest = row.substr(end, row.find(']', end) - end);
    const bool has_rate = absl::StrContains(rest, "/s") || absl::StrContains(rest, "s/");
    if (row[end] == '<' || (row[end] == ',' && has_rate)) return at;
  }
  return kNowhere;
}

// 0 if the row does not begin with such a bar.
size_t LengthOfBar(absl::string_view row) {
  int depth = 0;
  for (size_t at = FindTimes(row); at < row.size(); ++at) {
    if (row[at] == '[') ++depth;
    if (row[at] == ']' && --depth == 0) return at + 1;
  }
  return 0;
}

}  // namespace

std::string WithoutControls(absl::string_view text) {
  std::string plain;
  while (!text.empty()) {
    if (!absl::ascii_iscntrl(text[0])) plain += text[0];
    text.remove_prefix(text[0] == '\033' ? std::max<size_t>(LengthOfEscape(text), 1) : 1);
  }
  return std::string(absl::StripTrailingAsciiWhitespace(plain));
}

void ProgressParser::Feed(absl::string_view bytes) {
  std::string joined;
  if (!escape_.empty()) bytes = joined = absl::StrCat(std::exchange(escape_, ""), bytes);
  while (!bytes.empty()) {
    size_t length = 1;
    if (bytes[0] == '\n') {
      OnNewline();
    } else if (bytes[0] == '\r') {
      returned_ = true;
    } else if (bytes[0] != '\033') {
      length = std::min(bytes.find_first_of("\n\r\033"), bytes.size());
      OnText(bytes.substr(0, length));
    } else if (length = LengthOfEscape(bytes); length > 0) {
      OnEscape(bytes.substr(0, length));
    } else {
      escape_ = std::string(bytes);
      return;
    }
    bytes.remove_prefix(length);
  }
}

void ProgressParser::OnText(absl::string_view text) {
  Row& row = rows_[cursor_];
  if (std::exchange(returned_, false)) row = {.redrawn = true};
  absl::StrAppend(&row.text, text);
  if (row.text.size() < kLongestRow) return;
  row.redrawn = false;
  OnNewline();
}

void ProgressParser::OnNewline() {
  const Row& row = rows_[cursor_];
  const bool may_return = row.redrawn || (row.text.empty() && cursor_ > 0);
  if (++cursor_ == rows_.size()) rows_.emplace_back();
  // What is written on a row that has a bar replaces that.
  returned_ = rows_[cursor_].redrawn;
  if (!may_return || cursor_ >= kMostRows) ReleaseRows();
}

void ProgressParser::OnEscape(absl::string_view sequence) {
  if (sequence.back() != 'A') return OnText(sequence);
  size_t count = 1;
  if (!absl::SimpleAtoi(sequence.substr(2, sequence.size() - 3), &count)) count = 1;
  for (count = std::min(count, kMostRows); count > 0; --count) {
    if (cursor_ > 0) {
      --cursor_;
    } else if (rows_.size() < kMostRows) {
      rows_.push_front({.redrawn = true});
    }
  }
  returned_ = rows_[cursor_].redrawn;
}

void ProgressParser::ReleaseRows() {
  for (; cursor_ > 0; --cursor_) {
    HandOver(rows_.front(), true);
    rows_.pop_front();
  }
}

std::string ProgressParser::TakeUnfinished() {
  Row& row = rows_[cursor_];
  return row.redrawn || returned_ ? "" : std::exchange(row.text, "");
}

void ProgressParser::Finish() {
  ReleaseRows();
  for (const Row& row : std::exchange(rows_, {Row()})) {
    if (!row.text.empty()) HandOver(row, false);
  }
}

// A message that is printed while a bar is up lands on the bar's row, and must not go with that.
void ProgressParser::HandOver(const Row& row, bool closed) const {
  absl::string_view text = row.text;
  if (const size_t length = row.redrawn ? LengthOfBar(text) : 0; length > 0) {
    const absl::string_view bar = text.substr(0, length);
    text = absl::StripLeadingAsciiWhitespace(text.substr(length));
    if (closed && WithoutControls(text).empty()) handlers_.on_last_bar(WithoutControls(bar) + "\n");
  }
  if (!row.redrawn || !WithoutControls(text).empty()) handlers_.on_line(absl::StrCat(text, "\n"));
}

std::vector<std::string> ProgressParser::Bars() const {
  std::vector<std::string> bars;
  for (const Row& row : rows_) {
    if (!row.redrawn && !(returned_ && &row == &rows_[cursor_])) continue;
    std::string plain = WithoutControls(row.text);
    if (!plain.empty()) bars.push_back(std::move(plain));
  }
  return bars;
}

std::string GistOfBar(absl::string_view bar) {
  const absl::string_view head = bar.substr(0, FindTimes(bar));
  const size_t first = head.find('|');
  if (first == kNowhere) return std::string(head);
  return absl::StrCat(head.substr(0, first), head.substr(head.rfind('|')));
}

}  // namespace stayline::cli
