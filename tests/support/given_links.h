// A lane whose one channel a test has made itself.

#ifndef STAYLINE_TESTS_SUPPORT_GIVEN_LINKS_H_
#define STAYLINE_TESTS_SUPPORT_GIVEN_LINKS_H_

#include <memory>
#include <utility>
#include <vector>

#include "backends/host/links.h"
#include "net/waiter.h"

namespace stayline::test {

class GivenLinks final : public host::Links {
 public:
  GivenLinks(Rank peer, std::unique_ptr<host::Channel> channel) {
    inbox_.Deliver({peer, std::move(channel)});
  }

  host::LinkInbox& inbox() const override { return inbox_; }
  void Want(Rank /*peer*/, bool /*late*/) override {}
  void Close(std::vector<host::Arrival> /*given_back*/, const host::Marker& /*end*/) override {}

 private:
  mutable host::LinkInbox inbox_{net::OpenEvent().value()};
};

}  // namespace stayline::test

#endif  // STAYLINE_TESTS_SUPPORT_GIVEN_LINKS_H_
