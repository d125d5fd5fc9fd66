// stayline/manager.h and stayline/sampler.h, as _core.Manager and _core.Sampler.

#ifndef STAYLINE_PYTHON_BINDINGS_MANAGER_H_
#define STAYLINE_PYTHON_BINDINGS_MANAGER_H_

#include "python/bindings/owner.h"
#include "stayline/manager.h"

namespace stayline::python {

using Replica = Owner<Manager>;

void BindManager(nb::module_& module);
void BindSampler(nb::module_& module);

}  // namespace stayline::python

#endif  // STAYLINE_PYTHON_BINDINGS_MANAGER_H_
