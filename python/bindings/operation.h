// Tensors, operations and Works as Python sees them. Call all of this with the GIL.

#ifndef STAYLINE_PYTHON_BINDINGS_OPERATION_H_
#define STAYLINE_PYTHON_BINDINGS_OPERATION_H_

#include <functional>

#include "python/bindings/calls.h"
#include "stayline/buffer.h"
#include "stayline/operation.h"
#include "stayline/work.h"

namespace stayline::python {

// A tensor's memory, and what keeps it there.
struct OwnedBuffer {
  Buffer view;
  Held owner;
};

// A Work, and how to end the wait for it.
struct PendingWork {
  Work work;
  GiveUp give_up;
};

// Moves `operation` into `submit`.
PendingWork Submit(Operation& operation, const GiveUp& give_up,
                   const std::function<Work(Operation)>& submit);

void BindOperation(nb::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_OPERATION_H_
