// The files of a checkpoint, for reading with no job and for resharding. One thread at a time may
// read each.

#ifndef STAYLINE_PYTHON_BINDINGS_CHECKPOINT_H_
#define STAYLINE_PYTHON_BINDINGS_CHECKPOINT_H_

#include "nanobind/nanobind.h"

namespace stayline::python {

void BindCheckpoint(nanobind::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_CHECKPOINT_H_
