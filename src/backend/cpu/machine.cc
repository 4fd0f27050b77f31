#include "backend/cpu/machine.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "backend/cpu/pages.h"
#include "backend/cpu/system_files.h"
#include "base/error.h"

namespace lockstep::cpu {
namespace {

// Where one version of control groups keeps things.
struct GroupFiles {
  const char* membership;  // What precedes the group's path in /proc/self/cgroup.
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;  // Keys of memory.stat.
  const char* inactive_cache;
};

constexpr GroupFiles kGroupVersions[] = {
    {"\n0::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "\nactive_file ",
     "\ninactive_file "},
    {":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
     "\ntotal_active_file ", "\ntotal_inactive_file "}};

void apply_group_limits(const std::string& root, const GroupFiles& files, DeviceInfo& info) {
  for (const std::string& folder : group_folders(root, files.membership, files.mount)) {
    if (const std::optional<int64_t> limit = number_after(folder + files.limit)) {
      // The kernel gives cached files up on demand, and a checkpoint just read is among them.
      const int64_t used = number_after(folder + files.usage).value_or(0) -
                           number_after(folder + "/memory.stat", files.active_cache).value_or(0) -
                           number_after(folder + "/memory.stat", files.inactive_cache).value_or(0);
      info.total_bytes = std::min(info.total_bytes, *limit);
      info.free_bytes = std::min(info.free_bytes, *limit - std::clamp<int64_t>(used, 0, *limit));
    }
  }
}

}  // namespace

DeviceInfo describe_machine(const std::string& root) {
  const std::string meminfo = root + "/proc/meminfo";
  const std::optional<int64_t> total = number_after(meminfo, "MemTotal:");
  if (!total)
    fail(ErrorKind::kSystem, "cannot read the size of memory from {}: mount /proc", meminfo);
  DeviceInfo info{.name = text_after(root + "/proc/cpuinfo", "model name\t: ").value_or("CPU"),
                  .total_bytes = 1024 * *total,
                  .free_bytes = 1024 * number_after(meminfo, "MemAvailable:").value_or(*total)};
  for (const GroupFiles& files : kGroupVersions) apply_group_limits(root, files, info);
  return info;
}

double measure_read_bandwidth(ThreadPool& pool, const Kernels& kernels, int64_t bytes) {
  constexpr int64_t kTaskFloats = 1 << 19;
  constexpr int kPasses = 8;
  const int64_t tasks = bytes / (kTaskFloats * sizeof(float));
  const Pages memory(bytes, Pages::Use::kDense);
  const auto part = [&](int64_t task) {
    return reinterpret_cast<float*>(memory.data()) + task * kTaskFloats;
  };
  // Untouched pages are all the same page, which would be read from the cache.
  pool.run(tasks,
           [&](int64_t task, int /*thread*/) { std::fill_n(part(task), kTaskFloats, 1.0F); });
  double shortest = HUGE_VAL;
  for (int pass = 0; pass < kPasses; ++pass) {
    const Clock::time_point start = Clock::now();
    pool.run(tasks, [&](int64_t task, int /*thread*/) {
      // Some processors are quickest on two plain streams, and others on four that are prefetched.
      if (pass % 2 == 0) {
        kernels.dot(part(task), part(task) + kTaskFloats / 2, kTaskFloats / 2);
        return;
      }
      const int64_t depth = kTaskFloats / (4 * kernels.panel);
      float sums[kMostTaskOutputs];
      kernels.multiply({part(0), 0, 1},
                       {.data = reinterpret_cast<const std::byte*>(part(task)),
                        .outputs = 4 * kernels.panel,
                        .depth = depth,
                        .depth_stride = kernels.panel,
                        .panel_stride = depth * kernels.panel},
                       {sums, 0}, /*add=*/false);
    });
    shortest = std::min(shortest, seconds_since(start));
  }
  return static_cast<double>(tasks * kTaskFloats * sizeof(float)) / shortest;
}

}  // namespace lockstep::cpu
