// What concerns the whole process: the signals that drain it, and its exit status.

#ifndef STAYLINE_PYTHON_BINDINGS_PROCESS_H_
#define STAYLINE_PYTHON_BINDINGS_PROCESS_H_

#include "nanobind/nanobind.h"

namespace stayline::python {

void BindProcess(nanobind::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_PROCESS_H_
