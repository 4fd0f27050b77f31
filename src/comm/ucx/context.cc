#include "comm/ucx/context.h"

#include <sched.h>
#include <sys/mount.h>
#include <ucs/debug/debug.h>
#include <ucs/debug/log_def.h>

#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <thread>

#include "comm/common.h"
#include "comm/interface.h"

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
  if (std::getenv("UCX_LOG_LEVEL") == nullptr) ucs_log_push_handler(keep_last_error);
  if (std::getenv("UCX_DEBUG_SIGNO") == nullptr) ucs_debug_disable_signal(SIGHUP);
  if (std::getenv("UCX_HANDLE_ERRORS") != nullptr) return;
  for (const int signal : {SIGILL, SIGSEGV, SIGBUS, SIGFPE}) ucs_debug_disable_signal(signal);
}

// As in ",mlx5_0:1,mlx5_1:1".
std::string rdma_ports() {
  std::string ports;
  std::error_code absent;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : std::filesystem::directory_iterator(device.path() / "ports", absent)) {
      ports += "," + device.path().filename().string() + ":" + port.path().filename().string();
    }
  }
  return ports;
}

void set_defaults(const comm::Interface& interface) {
  // "cma" and "posix" need the right to trace the peer, and "posix" needs room in /dev/shm too.
  // That leaves System V segments, which are marked for removal as soon as they are made.
  comm::set_default("UCX_TLS", "^cma,posix");
  // This one list names both the interfaces for TCP and the RDMA devices.
  comm::set_default("UCX_NET_DEVICES", interface.name + (interface.loopback ? "" : rdma_ports()));
  comm::set_default("UCX_TCP_AF_PRIO", interface.ipv6 ? "inet6" : "inet");
  // Otherwise large messages go by TCP's emulated remote writes, even beside shared memory.
  comm::set_default("UCX_TCP_PUT_ENABLE", "n");
  // A blocking connect() to a silent address would outlast any deadline.
  comm::set_default("UCX_TCP_CONN_NB", "y");
  // Keepalives from a rank that is stuck would look like progress.
  comm::set_default("UCX_KEEPALIVE_INTERVAL", "inf");
}

// UCX lists interfaces in /sys, which shows those of the network namespace that mounted it. After
// `unshare --net` that is another one, so the calling thread, and it alone, gets a fresh /sys.
bool mount_own_sysfs() {
  return unshare(CLONE_NEWNS) == 0 &&
         mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0 &&
         mount("sysfs", "/sys", "sysfs", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, nullptr) ==
             0;
}

}  // namespace

Handle<ucp_context> open_context(const std::string& local_address) {
  const comm::Interface interface = comm::interface_with(local_address);
  set_defaults(interface);

  const ucp_params_t params{.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  ucs_status_t status = UCS_OK;
  std::error_code unreadable;
  bool listed =
      interface.loopback || std::filesystem::exists("/sys/class/net/" + interface.name, unreadable);
  std::thread([&] {
    listed = listed || mount_own_sysfs();
    if (listed) status = ucp_init(&params, nullptr, &context);
  }).join();
  if (!listed) {
    fail(ErrorKind::kSystem,
         "UCX cannot use the interface {}, which /sys/class/net does not list: mount sysfs inside "
         "this network namespace, as `ip netns exec` does",
         interface.name);
  }
  check(status, "starting UCX");
  return {context, ucp_cleanup};
}

void check(ucs_status_t status, std::string_view action, ErrorKind kind) {
  if (status == UCS_OK) return;
  const std::scoped_lock lock(last_error_mutex);
  fail(kind, "{}: {}{}", action, ucs_status_string(status),
       last_error[0] == '\0' ? "" : fmt::format(" (UCX's last error: {})", last_error.data()));
}

}  // namespace lockstep::ucx
