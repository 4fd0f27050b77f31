#pragma once

#include <cstddef>
#include <functional>

namespace lockstep {

inline constexpr int kLoaderThreads = 4;

// Calls job(item, thread) for each item below `count`, on up to `threads` threads, starting them in
// order. The first exception stops further items and is thrown here.
void run_in_parallel(size_t count, int threads, const std::function<void(size_t, int)>& job);

}  // namespace lockstep
