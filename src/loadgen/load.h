#pragma once

#include "config/settings.h"

namespace lockstep {

// `lockstep bench --url`: loads a running server over HTTP and reports its latencies.
int bench_url(const Settings& settings);

}  // namespace lockstep
