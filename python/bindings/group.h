// stayline/process_group.h and its variants, as _core.Group.

#ifndef STAYLINE_PYTHON_BINDINGS_GROUP_H_
#define STAYLINE_PYTHON_BINDINGS_GROUP_H_

#include <memory>

#include "python/bindings/owner.h"
#include "stayline/process_group.h"

namespace stayline::python {

using Group = Owner<ProcessGroup>;

void BindGroup(nb::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_GROUP_H_
