#include "backend/cpu/cores.h"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "backend/cpu/system_files.h"
#include "base/error.h"
#include "base/range.h"

namespace lockstep::cpu {
namespace {

// A file such as "0-3,8".
std::vector<int> read_list(const std::string& path) {
  const std::string text = text_after(path, "\n").value_or("");
  std::vector<int> items;
  char* end = nullptr;
  for (const char* at = text.c_str(); *at != '\0'; at = end + 1) {
    const int64_t first = std::strtol(at, &end, 10);
    if (end == at) break;
    const int64_t last = *end == '-' ? std::strtol(end + 1, &end, 10) : first;
    for (int64_t item = first; item <= last; ++item) items.push_back(static_cast<int>(item));
    if (*end != ',') break;
  }
  return items;
}

// The cores' worth of time that the tightest control group grants.
int64_t core_quota(const std::string& root) {
  int64_t cores = INT32_MAX;
  const auto apply = [&](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(*quota, *period));
  };
  for (const std::string& folder : group_folders(root, "\n0::", "/sys/fs/cgroup")) {
    apply(number_after(folder + "/cpu.max"), number_after(folder + "/cpu.max", " "));
  }
  for (const char* membership : {":cpu:", ":cpu,cpuacct:"}) {
    for (const std::string& folder : group_folders(root, membership, "/sys/fs/cgroup/cpu")) {
      apply(number_after(folder + "/cpu.cfs_quota_us"),
            number_after(folder + "/cpu.cfs_period_us"));
    }
  }
  return cores;
}

void interleave_memory(const std::vector<int>& nodes) {
  constexpr int kMostNodes = 1024;
  int policy = MPOL_DEFAULT;
  syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0);
  if (policy != MPOL_DEFAULT) return;
  std::array<uint64_t, kMostNodes / 64> mask{};
  for (const int node : nodes) mask.at(node / 64) |= uint64_t{1} << node % 64;
  syscall(SYS_set_mempolicy, MPOL_INTERLEAVE, mask.data(), kMostNodes);
}

}  // namespace

std::vector<int> allowed_processors() {
  cpu_set_t set;
  std::vector<int> allowed;
  if (sched_getaffinity(0, sizeof(set), &set) != 0) return allowed;
  for (int processor = 0; processor < CPU_SETSIZE; ++processor) {
    if (CPU_ISSET(processor, &set)) allowed.push_back(processor);
  }
  return allowed;
}

CoreShare share_cores(const std::vector<int>& allowed, int ranks, int index,
                      const std::string& root) {
  const std::string system = root + "/sys/devices/system";
  std::map<int, int> node_of;
  for (const int node : read_list(system + "/node/online")) {
    for (const int processor : read_list(fmt::format("{}/node/node{}/cpulist", system, node))) {
      node_of[processor] = node;
    }
  }
  // A core goes by its node and its first processor.
  std::set<std::pair<int, int64_t>> known;
  for (const int processor : allowed) {
    const std::string siblings =
        fmt::format("{}/cpu/cpu{}/topology/thread_siblings_list", system, processor);
    known.emplace(node_of[processor], number_after(siblings).value_or(processor));
  }
  const std::vector cores(known.begin(), known.end());
  const int64_t count = std::ssize(cores);
  CoreShare share{
      .threads = static_cast<int>(std::max<int64_t>(1, std::min(count, core_quota(root)) / ranks))};
  if (cores.empty() || cores.front().first == cores.back().first) return share;

  // Spare cores lie between the shares, so ranks that divide among the nodes never straddle two.
  const int64_t first = count * index / ranks;
  for (int64_t i = first; i < first + std::max<int64_t>(1, count / ranks); ++i) {
    if (share.nodes.empty() || share.nodes.back() != cores[i].first) {
      share.nodes.push_back(cores[i].first);
    }
  }
  for (const int processor : allowed) {
    if (std::ranges::binary_search(share.nodes, node_of[processor])) {
      share.processors.push_back(processor);
    }
  }
  return share;
}

// Both calls only make a rank faster, so a container that forbids them is no error.
void move_to(const CoreShare& share) {
  if (share.processors.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (const int processor : share.processors) CPU_SET(processor, &set);
  sched_setaffinity(0, sizeof(set), &set);
  if (share.nodes.size() > 1) interleave_memory(share.nodes);
}

}  // namespace lockstep::cpu
