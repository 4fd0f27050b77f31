#include "comm/nccl_settings.h"

#include <optional>
#include <string_view>

#include "base/error.h"
#include "base/site_settings.h"
#include "comm/interface.h"

namespace lockstep::comm {
namespace {

void refuse_setting(const char* name, std::string_view harmless, std::string_view reason) {
  const std::optional<SiteSetting> setting = site_setting(name);
  if (setting && !setting->value.empty() && setting->value != harmless) {
    fail_input("{} {}: remove it", setting->text(), reason);
  }
}

}  // namespace

void prepare_nccl_environment(const TransportOptions& options) {
  refuse_setting("NCCL_COMM_BLOCKING", "0", "would let NCCL wait for a lost rank forever");
  refuse_setting("NCCL_COMM_ID", "", "would give every group the same identity");
  set_unless_site_has("NCCL_RUNTIME_CONNECT", "0");
  // ncclGetLastError keeps only the last warning; an incident keeps the rank's output.
  set_unless_site_has("NCCL_DEBUG", "WARN");

  // On one node that is loopback. Left to itself, NCCL would listen on a public interface.
  const NetworkInterface interface = interface_with(options.local_address);
  // "=" asks for exactly this name. An interface of the site's choice may have no IPv6 address.
  if (set_unless_site_has("NCCL_SOCKET_IFNAME", "=" + interface.name) && interface.ipv6) {
    set_unless_site_has("NCCL_SOCKET_FAMILY", "AF_INET6");
  }
  if (options.shares_gpu) {
    // NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
    set_unless_site_has("NCCL_HOSTID", fmt::format("rank{}", options.rank.value));
    if (set_unless_site_has("NCCL_NET", "Socket")) set_unless_site_has("NCCL_IB_DISABLE", "1");
    set_unless_site_has("NCCL_RAS_ENABLE", "0");
  }
}

bool gin_is_turned_off() {
  const std::optional<SiteSetting> setting = site_setting("NCCL_GIN_ENABLE");
  return setting && setting->value == "0";
}

std::string setting_against_peer_access() {
  for (const SiteSetting& setting : read_site_settings()) {
    const std::string& value = setting.value;
    if ((setting.name == "NCCL_P2P_DISABLE" && value == "1") ||
        (setting.name == "NCCL_P2P_LEVEL" && (value == "0" || value == "LOC"))) {
      return setting.text();
    }
  }
  return "";
}

}  // namespace lockstep::comm
