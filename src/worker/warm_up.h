#pragma once

#include <functional>

#include "worker/executor.h"

namespace lockstep {

// A step in which every lane decodes so many rows, each with as many drafts as it makes, without a
// graph.
StepShape decode_shape(const Layout& layout, int64_t step, int32_t rows, int32_t draft_rounds = 0);

// Runs a step of padding, and then captures and runs each of the layout's graphs. `collect` waits
// for the oldest step in flight. Every rank does it at the same time.
void warm_up(const Layout& layout, RankId rank, Executor& executor, Progress& progress,
             const std::function<void()>& collect);

}  // namespace lockstep
