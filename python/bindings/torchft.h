// What torchft's programs need beyond a Manager.

#ifndef STAYLINE_PYTHON_BINDINGS_TORCHFT_H_
#define STAYLINE_PYTHON_BINDINGS_TORCHFT_H_

#include "python/bindings/calls.h"

namespace stayline::python {

void BindTorchft(nanobind::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_TORCHFT_H_
