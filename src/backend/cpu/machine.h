#pragma once

#include <string>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace lockstep::cpu {

// The processor's name, and the memory of the machine or of this process's tightest control group.
// `root` is the folder that holds proc and sys.
DeviceInfo describe_machine(const std::string& root = "");

// Bytes a second that the pool's threads read from a buffer of `bytes`.
double measure_read_bandwidth(ThreadPool& pool, const Kernels& kernels, int64_t bytes);

}  // namespace lockstep::cpu
