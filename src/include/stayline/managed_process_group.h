// The bridge from ProcessGroup to Manager. Any thread may call it while a step is open.

#ifndef STAYLINE_MANAGED_PROCESS_GROUP_H_
#define STAYLINE_MANAGED_PROCESS_GROUP_H_

#include <memory>

#include "stayline/manager.h"
#include "stayline/process_group.h"

namespace stayline {

// A Manager's quorum as a group, for code that is written against ProcessGroup.
//
// Operations go to Manager::Submit, so each belongs to the open step and a failed one fails that
// step. rank() and size() are those of the latest step, status() is Manager::step_status(), and
// Abort vetoes the step. The Manager does the configuring: Configure is kUnsupported and handle()
// is empty.
class ManagedProcessGroup : public ProcessGroup {
 public:
  // `manager` must outlive the group.
  static std::shared_ptr<ManagedProcessGroup> Create(Manager& manager);
};

}  // namespace stayline

#endif  // STAYLINE_MANAGED_PROCESS_GROUP_H_
