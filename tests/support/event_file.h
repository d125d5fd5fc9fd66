#ifndef STAYLINE_TESTS_SUPPORT_EVENT_FILE_H_
#define STAYLINE_TESTS_SUPPORT_EVENT_FILE_H_

#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "events/event.h"
#include "tests/support/matchers.h"
#include "tests/support/process.h"

namespace stayline::test {

// An event log that replicas are writing.
class EventFile {
 public:
  using Filter = std::function<bool(const Event&)>;

  const std::string& path() const { return path_; }

  // The events of a kind so far.
  std::vector<Event> All(Event::Kind kind) {
    Refresh();
    std::vector<Event> found = events_;
    std::erase_if(found, [kind](const Event& event) { return event.kind != kind; });
    return found;
  }

  // Waits for an event that comes after this call.
  Event AwaitNext(const std::string& what, const Filter& filter) {
    Refresh();
    size_t next = events_.size();
    Eventually(what, [&] {
      Refresh();
      while (next < events_.size() && !filter(events_[next])) ++next;
      return next < events_.size();
    });
    return events_[next];
  }

 private:
  void Refresh() {
    std::ifstream file(path_);
    file.seekg(offset_);
    for (std::string line; std::getline(file, line) && !file.eof(); offset_ = file.tellg()) {
      events_.push_back(Event::FromLine(line).value());
    }
  }

  TempFolder folder_;
  const std::string path_ = folder_ / "events.jsonl";
  std::streamoff offset_ = 0;
  std::vector<Event> events_;
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_EVENT_FILE_H_
