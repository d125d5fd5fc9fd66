// The ProcessGroup for a single process, and for tests. Thread-safe.

#ifndef STAYLINE_PROCESS_GROUP_DUMMY_H_
#define STAYLINE_PROCESS_GROUP_DUMMY_H_

#include <memory>

#include "stayline/process_group.h"

namespace stayline {

// A group with no peers, sockets or threads. It is rank 0 of 1 whatever Configure says, and each
// operation gives at once what it would give a lone rank.
class ProcessGroupDummy : public ProcessGroup {
 public:
  static std::shared_ptr<ProcessGroupDummy> Create();
};

}  // namespace stayline

#endif  // STAYLINE_PROCESS_GROUP_DUMMY_H_
