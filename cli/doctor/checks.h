// The checks of `stayline doctor`. Wherever a run makes a check of its own, they call that, so that
// the two cannot disagree. Each has a process to itself, whose limits and environment it may
// change.

#ifndef STAYLINE_CLI_DOCTOR_CHECKS_H_
#define STAYLINE_CLI_DOCTOR_CHECKS_H_

#include "cli/doctor/doctor.h"
#include "cli/doctor/finding.h"

namespace stayline::cli::doctor {

// machine.cc
void CheckKernel(const Flags& flags, const Findings& findings);
void CheckOpenFiles(const Flags& flags, const Findings& findings);
void CheckGpus(const Flags& flags, const Findings& findings);

// folders.cc
void CheckSharedMemory(const Flags& flags, const Findings& findings);
void CheckRunFolder(const Flags& flags, const Findings& findings);
void CheckCheckpointFolder(const Flags& flags, const Findings& findings);

// variables.cc
void CheckVariables(const Flags& flags, const Findings& findings);

// lighthouses.cc
void CheckLighthouses(const Flags& flags, const Findings& findings);

// python.cc
void CheckPython(const Flags& flags, const Findings& findings);

}  // namespace stayline::cli::doctor

#endif  // STAYLINE_CLI_DOCTOR_CHECKS_H_
