#pragma once

#include "base/units.h"
#include "preflight/machine.h"

// Questions to drivers. Each is put in a child process and has `limit` to be answered; a driver
// that is absent, hangs or crashes becomes ProbeResult::failure.
namespace lockstep::preflight {

// NVML's view of all of the machine's GPUs.
ProbeResult<FabricPort> probe_fabric(Milliseconds limit);

// The names and compute capabilities of the GPUs that CUDA shows.
ProbeResult<Gpu> probe_gpu_models(Milliseconds limit);

// Fills in all that read_machine leaves out. It leaves the GPUs alone unless `gpus` is set, and a
// simulated machine altogether.
void probe_drivers(Machine& machine, bool gpus, Milliseconds limit);

}  // namespace lockstep::preflight
