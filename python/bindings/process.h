// What concerns the whole process: the signals that drain it, its exit status, and the stacks of
// its threads. Python calls all of it with the GIL.

#ifndef STAYLINE_PYTHON_BINDINGS_PROCESS_H_
#define STAYLINE_PYTHON_BINDINGS_PROCESS_H_

#include "nanobind/nanobind.h"

namespace stayline::python {

void BindProcess(nanobind::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_PROCESS_H_
