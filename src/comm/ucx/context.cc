#include "comm/ucx/context.h"

#include <sched.h>
#include <sys/mount.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <filesystem>
#include <map>
#include <mutex>
#include <thread>

#include "base/list.h"
#include "base/site_settings.h"
#include "comm/interface.h"
#include "net/socket.h"

namespace lockstep::ucx {
namespace {

// Neither has a destructor, since UCX still logs while the process exits.
std::mutex last_error_mutex;
std::array<char, 512> last_error{};

// UCX logs to standard output, and reports at length what we report once.
ucs_log_func_rc_t keep_last_error(const char*, unsigned, const char*, ucs_log_level_t level,
                                  const ucs_log_component_config_t*, const char* format,
                                  va_list arguments) {
  if (level == UCS_LOG_LEVEL_FATAL) return UCS_LOG_FUNC_RC_CONTINUE;
  if (level == UCS_LOG_LEVEL_ERROR) {
    const std::scoped_lock lock(last_error_mutex);
    std::vsnprintf(last_error.data(), last_error.size(), format, arguments);
  }
  return UCS_LOG_FUNC_RC_STOP;
}

// UCX takes these signals as soon as it is loaded, in every process of the program, whether or not
// it opens a transport. Left alone, it would swallow SIGHUP.
[[gnu::constructor]] void take_back_logs_and_signals() {
  if (!site_setting("UCX_LOG_LEVEL")) ucs_log_push_handler(keep_last_error);
  if (!site_setting("UCX_DEBUG_SIGNO")) ucs_debug_disable_signal(SIGHUP);
  if (site_setting("UCX_HANDLE_ERRORS")) return;
  for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) ucs_debug_disable_signal(signal);
}

// Each as in "mlx5_0:1".
std::vector<std::string> rdma_ports() {
  std::vector<std::string> ports;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      ports.push_back(device.path().filename().string() + ":" + port.path().filename().string());
    }
  }
  return ports;
}

// This one list names both the interfaces for TCP and the RDMA devices.
std::string devices_of(const std::vector<comm::NetworkInterface>& interfaces,
                       const std::vector<std::string>& ports) {
  std::vector<std::string> names;
  for (const comm::NetworkInterface& interface : interfaces) names.push_back(interface.name);
  if (!std::ranges::all_of(interfaces, &comm::NetworkInterface::loopback)) {
    names.insert(names.end(), ports.begin(), ports.end());
  }
  return join(names, ",");
}

// UCX's settings, by their names without "UCX_". They take precedence over the site's.
using Overrides = std::map<std::string, std::string>;

void set_defaults(bool ipv6) {
  // "cma" and "posix" need the right to trace the peer, and "posix" needs room in /dev/shm too.
  // That leaves System V segments, which are marked for removal as soon as they are made.
  set_unless_site_has("UCX_TLS", "^cma,posix");
  // It holds for the process, which may go on to reach another cell by an interface without IPv4.
  set_unless_site_has("UCX_TCP_AF_PRIO", ipv6 ? "inet6" : "inet,inet6");
  // Otherwise large messages go by TCP's emulated remote writes, even beside shared memory.
  set_unless_site_has("UCX_TCP_PUT_ENABLE", "n");
  // A blocking connect() to a silent address would outlast any deadline.
  set_unless_site_has("UCX_TCP_CONN_NB", "y");
  // Keepalives from a rank that is stuck would look like progress.
  set_unless_site_has("UCX_KEEPALIVE_INTERVAL", "inf");
  // Among TCP interfaces, UCX may pick one that the other cell cannot reach, such as Docker's.
  set_unless_site_has("UCX_CM_USE_ALL_DEVICES", rdma_ports().empty() ? "n" : "y");
}

// UCX lists interfaces in /sys, which shows those of the network namespace that mounted it. After
// `unshare --net` that is another one, so the calling thread, and it alone, gets a fresh /sys.
bool mount_own_sysfs() {
  return unshare(CLONE_NEWNS) == 0 &&
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("sysfs", "/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr) ==
             0;
}

ucs_status_t init(uint64_t features, const Overrides& overrides, ucp_context_h& context) {
  ucp_config_t* read = nullptr;
  ucs_status_t status = ucp_config_read(nullptr, nullptr, &read);
  if (status != UCS_OK) return status;
  const Handle<ucp_config_t> config(read, ucp_config_release);
  for (const auto& [name, value] : overrides) {
    if (status == UCS_OK) status = ucp_config_modify(config.get(), name.c_str(), value.c_str());
  }
  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = features | UCP_FEATURE_WAKEUP};
  return status == UCS_OK ? ucp_init(&params, config.get(), &context) : status;
}

Handle<ucp_context> open_on(const std::vector<comm::NetworkInterface>& interfaces,
                            const std::vector<std::string>& ports, uint64_t features,
                            Overrides overrides) {
  set_defaults(interfaces.front().ipv6);
  if (!site_setting("UCX_NET_DEVICES")) overrides["NET_DEVICES"] = devices_of(interfaces, ports);
  const auto unlisted =
      std::ranges::find_if(interfaces, [](const comm::NetworkInterface& interface) {
        std::error_code unreadable;
        return !interface.loopback &&
               !std::filesystem::exists("/sys/class/net/" + interface.name, unreadable);
      });
  ucp_context_h context = nullptr;
  ucs_status_t status = UCS_OK;
  bool listed = unlisted == interfaces.end();
  std::thread([&] {
    listed = listed || mount_own_sysfs();
    if (listed) status = init(features, overrides, context);
  }).join();
  if (!listed) {
    fail(ErrorKind::kSystem,
         "UCX cannot use the interface {}, which /sys/class/net does not list: mount sysfs inside "
         "this network namespace, as `ip netns exec` does",
         unlisted->name);
  }
  check(status, "starting UCX");
  return {context, ucp_cleanup};
}

}  // namespace

Handle<ucp_context> open_context(const std::string& local_address) {
  return open_on({comm::interface_with(local_address)}, rdma_ports(), UCP_FEATURE_TAG, {});
}

Handle<ucp_context> open_kv_context(const std::string& local_address,
                                    const std::string& rdma_port) {
  Overrides overrides = {
      // The receiver reads, so no write can arrive after UCX has finished a receive.
      {"RNDV_SCHEME", "get_zcopy"},
      // A cached registration would keep its key valid after ucp_mem_unmap. Up to UCX 1.15 the
      // InfiniBand layer has a cache of its own; later versions ignore that second setting.
      {"RCACHE_ENABLE", "n"},
      {"REG_METHODS", "direct"}};
  std::vector<std::string> ports;
  if (!rdma_port.empty()) {
    ports.push_back(rdma_port);
    if (const auto site = site_setting("UCX_NET_DEVICES")) {
      overrides["NET_DEVICES"] = comm::with_one_rdma_port(site->value, rdma_port, rdma_ports());
    }
  }
  // Never UCP_FEATURE_RMA: over TCP, UCX emulates it by messages that name any address at all.
  return open_on(is_wildcard(local_address) ? comm::all_interfaces()
                                            : std::vector{comm::interface_with(local_address)},
                 ports, UCP_FEATURE_AM, std::move(overrides));
}

void check(ucs_status_t status, std::string_view action, ErrorKind kind) {
  if (status == UCS_OK) return;
  const std::scoped_lock lock(last_error_mutex);
  fail(kind, "{}: {}{}", action, ucs_status_string(status),
       last_error[0] == '\0' ? "" : fmt::format(" (UCX's last error: {})", last_error.data()));
}

}  // namespace lockstep::ucx
