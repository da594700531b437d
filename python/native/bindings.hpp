// The parts of the module that no other part uses.
#pragma once

#include "process.hpp"

namespace cofab::python {

void bind_callers(nb::module_& module);
void bind_servers(nb::module_& module);
void bind_mesh(nb::module_& module);

}  // namespace cofab::python
