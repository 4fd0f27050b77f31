#include "preflight/machine.h"

#include <dirent.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"
#include "base/file.h"
#include "net/socket.h"
#include "preflight/gpu_code.h"
#include "preflight/text.h"

namespace lockstep::preflight {
namespace {

// Paths begin with a slash. What cannot be read counts as absent.
class SystemRoot {
 public:
  explicit SystemRoot(std::string folder) : folder_(std::move(folder)) {
    if (folder_.empty() || !file_exists(folder_ + "/.")) {
      fail_input("--system-root '{}' is not a folder: name one that holds proc, sys and dev",
                 folder_);
    }
  }

  std::string at(const std::string& path) const { return folder_ + path; }
  bool has(const std::string& path) const { return file_exists(at(path)); }

  std::vector<std::string> lines(const std::string& path) const {
    if (!has(path)) return {};
    try {
      return parts_of(read_file(at(path)), "\r\n");
    } catch (const Error&) {
      return {};  // Some files of sysfs say "no value" by refusing the read.
    }
  }

  std::string line(const std::string& path) const {
    const std::vector<std::string> all = lines(path);
    return all.empty() ? "" : all.front();
  }

  // With mlx5_2 before mlx5_10.
  std::vector<std::string> entries(const std::string& path) const {
    std::vector<std::string> names;
    const std::unique_ptr<DIR, int (*)(DIR*)> folder(opendir(at(path).c_str()), closedir);
    while (const dirent* entry = folder ? readdir(folder.get()) : nullptr) {
      if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
    }
    std::ranges::sort(names, [](const std::string& a, const std::string& b) {
      return strverscmp(a.c_str(), b.c_str()) < 0;
    });
    return names;
  }

 private:
  std::string folder_;
};

std::vector<InterfaceAddress> read_interfaces() {
  // The second is IFF_LOWER_UP, which the first follows by up to a second.
  constexpr unsigned kLive = IFF_RUNNING | 1U << 16;
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  // Unlike /sys/class/net, a socket always shows this process's own network namespace.
  const UniqueFd asker(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  std::vector<InterfaceAddress> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> address{};
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & kLive) == 0 ||
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), address.data(), address.size(), nullptr,
                    0, NI_NUMERICHOST) != 0) {
      continue;
    }
    ifreq request{};
    std::string_view(entry->ifa_name).copy(request.ifr_name, IFNAMSIZ - 1);
    const bool has_mtu = ioctl(asker.get(), SIOCGIFMTU, &request) == 0;
    interfaces.push_back({entry->ifa_name, address.data(), has_mtu ? request.ifr_mtu : 0});
  }
  return interfaces;
}

void read_names(const SystemRoot& root, Machine& machine) {
  machine.host = host_name();
  machine.boot_id = root.line("/proc/sys/kernel/random/boot_id");
  for (const std::string& line : root.lines("/etc/hosts")) {
    const std::vector<std::string> words = parts_of(line.substr(0, line.find('#')), " \t");
    if (std::ranges::count(words, machine.host) == 0) continue;
    machine.listed_address = words.front();
    return;
  }
}

void read_limits(const SystemRoot& root, Machine& machine) {
  const std::vector<std::string> lines = root.lines("/proc/self/limits");
  const auto limit = [&](std::string_view name, bool hard) -> std::optional<int64_t> {
    for (const std::string& line : lines) {
      if (!line.starts_with(name)) continue;
      const std::vector<std::string> words = parts_of(line.substr(name.size()), " ");
      if (words.size() >= 2) return number_in(words[hard ? 1 : 0]).value_or(kUnlimited);
    }
    return {};
  };
  machine.lockable_bytes = limit("Max locked memory", false);
  machine.stack_bytes = limit("Max stack size", false);
  machine.open_files = limit("Max open files", true);
}

void read_shared_memory(const SystemRoot& root, Machine& machine) {
  const std::string folder = root.at("/dev/shm");
  struct statvfs space{};
  if (statvfs(folder.c_str(), &space) != 0) return;
  // A tmpfs without a limit reports no blocks at all.
  const int64_t free_bytes =
      space.f_blocks == 0 ? kUnlimited : static_cast<int64_t>(space.f_bavail * space.f_frsize);
  machine.shared_bytes = access(folder.c_str(), W_OK) == 0 ? free_bytes : 0;
  const std::vector<std::string> logind = root.lines("/etc/systemd/logind.conf");
  machine.loses_ipc = !environment("SLURM_JOB_ID").empty() && !logind.empty() &&
                      std::ranges::count(logind, "RemoveIPC=no") == 0;
}

void read_rdma(const SystemRoot& root, Machine& machine) {
  const std::optional<int64_t> gid = number_in(machine.value_of("NCCL_IB_GID_INDEX"));
  for (const std::string& device : root.entries("/sys/class/infiniband")) {
    const std::string ports = fmt::format("/sys/class/infiniband/{}/ports", device);
    for (const std::string& number : root.entries(ports)) {
      const std::string folder = fmt::format("{}/{}", ports, number);
      const std::string state = root.line(folder + "/state");  // As in "4: ACTIVE".
      machine.rdma_ports.push_back(
          {.device = device,
           .number = static_cast<int32_t>(number_in(number).value_or(0)),
           .state = state.substr(state.rfind(' ') + 1),
           .link_layer = root.line(folder + "/link_layer"),
           .gid_type = gid ? root.line(fmt::format("{}/gid_attrs/types/{}", folder, *gid)) : ""});
    }
  }
  machine.has_verbs_devices =
      std::ranges::any_of(root.entries("/dev/infiniband"),
                          [](const std::string& name) { return name.starts_with("uverbs"); });
  machine.has_peer_memory = root.has("/sys/module/nvidia_peermem/version") ||
                            root.has("/sys/kernel/mm/memory_peers/nv_mem/version") ||
                            root.has("/sys/kernel/mm/memory_peers/nv_mem_nc/version");
}

// Empty if the channel is usable. A simulated machine has plain files for devices.
std::string obstacle_to(const std::string& path, std::optional<int32_t> expected, bool simulated) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return std::strerror(errno);
  if (simulated) return "";
  if (!S_ISCHR(status.st_mode)) return "it is not a device";
  const auto found = static_cast<int32_t>(major(status.st_rdev));
  if (expected && found != *expected) {
    return fmt::format("its major number is {}, and the driver's is {}", found, *expected);
  }
  return UniqueFd(open(path.c_str(), O_RDONLY | O_CLOEXEC)).valid() ? "" : std::strerror(errno);
}

Imex read_imex(const SystemRoot& root, bool simulated) {
  constexpr std::string_view kPrefix = "channel";
  const std::string folder = "/dev/nvidia-caps-imex-channels";
  Imex imex{.obstacle = folder + " holds none"};
  for (const std::string& line : root.lines("/proc/devices")) {
    const std::vector<std::string> words = parts_of(line, " ");
    if (words.size() == 2 && folder == "/dev/" + words[1]) imex.major = number_in(words[0]);
  }
  for (const std::string& name : root.entries(folder)) {
    if (!name.starts_with(kPrefix)) continue;
    const std::string path = fmt::format("{}/{}", folder, name);
    const std::string obstacle = obstacle_to(root.at(path), imex.major, simulated);
    if (obstacle.empty()) return {imex.major, number_in(name.substr(kPrefix.size()))};
    imex.obstacle = fmt::format("{}: {}", path, obstacle);
  }
  return imex;
}

// Each line is a GPU, as in "name=GB200 capability=100 state=3 cluster=5f0c clique=1 health=0xaa".
// With "code=sm_80,sm_90a" a line also stands in for the build.
void read_simulated_gpus(const SystemRoot& root, Machine& machine) {
  for (const std::string& line : root.lines("/simulated-gpus")) {
    if (line.starts_with('#')) continue;
    const std::vector<std::string> words = parts_of(line, " ");
    const auto field = [&](const std::string& key) {
      for (const std::string& word : words) {
        if (word.starts_with(key + "=")) return word.substr(key.size() + 1);
      }
      return std::string();
    };
    const auto number = [&](const std::string& key) { return number_in(field(key)).value_or(0); };
    machine.simulated = true;
    machine.gpus.items.push_back({.name = "simulated " + field("name"),
                                  .capability = static_cast<int32_t>(number("capability"))});
    if (!field("code").empty()) machine.gpu_code = parts_of(field("code"), ",");
    machine.fabric.items.push_back({.state = static_cast<int32_t>(number("state")),
                                    .cluster = field("cluster"),
                                    .clique = static_cast<uint32_t>(number("clique")),
                                    .health = static_cast<uint32_t>(number("health"))});
  }
}

}  // namespace

std::string RdmaPort::name() const {
  return fmt::format("{}:{}", device, number);
}

const SiteSetting* Machine::variable(std::string_view name) const {
  const auto found = std::ranges::find(variables, name, &SiteSetting::name);
  return found == variables.end() ? nullptr : &*found;
}

std::string Machine::value_of(std::string_view name) const {
  const SiteSetting* found = variable(name);
  return found == nullptr ? "" : found->value;
}

const InterfaceAddress* Machine::interface_with(std::string_view address) const {
  const auto found = std::ranges::find_if(interfaces, [&](const InterfaceAddress& entry) {
    return entry.address == address || (is_loopback(address) && is_loopback(entry.address));
  });
  return found == interfaces.end() ? nullptr : &*found;
}

Machine read_machine(const std::string& system_root) {
  const SystemRoot root(system_root);
  Machine machine{.variables = read_site_settings(system_root), .interfaces = read_interfaces()};
  machine.gpu_code = parts_of(built_gpu_code(), " ");
  read_names(root, machine);
  read_limits(root, machine);
  read_shared_memory(root, machine);
  read_rdma(root, machine);
  read_simulated_gpus(root, machine);
  machine.imex = read_imex(root, machine.simulated);
  machine.shows_gpus = machine.simulated || root.has("/dev/nvidiactl") || root.has("/dev/dxg");
  return machine;
}

}  // namespace lockstep::preflight
