// A wrapper around any ProcessGroup, under torchft's name. Thread-safe, as they all are.

#ifndef STAYLINE_ERROR_SWALLOWING_PROCESS_GROUP_H_
#define STAYLINE_ERROR_SWALLOWING_PROCESS_GROUP_H_

#include <memory>

#include "stayline/process_group.h"

namespace stayline {

// For code that cannot take an error in the middle of its work. An operation that fails reports
// success, status() keeps the first error, and later operations do nothing until the next
// Configure. Check status() before trusting any output.
//
// Mistakes of the caller (kBadArgument, kUnsupported) are reported, not swallowed.
class ErrorSwallowingProcessGroup : public ProcessGroup {
 public:
  // `inner` must not be null.
  static std::shared_ptr<ErrorSwallowingProcessGroup> Create(std::shared_ptr<ProcessGroup> inner);
};

}  // namespace stayline

#endif  // STAYLINE_ERROR_SWALLOWING_PROCESS_GROUP_H_
