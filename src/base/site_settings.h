#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/wire.h"

// The variables of NCCL, UCX and Gloo, as those libraries will see them. The environment comes
// first, and then each library's own files:
//
//   NCCL   $NCCL_CONF_FILE or else ~/.nccl.conf, then /etc/nccl.conf
//   UCX    ucx.conf in the working folder, in $UCX_CONFIG_DIR, in ~, in the etc folder of UCX's
//          installation, then in /etc/ucx
namespace lockstep {

struct SiteSetting {
  std::string name;
  std::string value;
  std::string file;  // Empty if the environment sets it.

  std::string text() const;  // As in "NCCL_NET=IB (from /etc/nccl.conf)".

  LOCKSTEP_WIRE_FIELDS(name, value, file)
};

// The setting that wins for each name. The files are looked for under `system_root`.
std::vector<SiteSetting> read_site_settings(const std::string& system_root = "/");
std::optional<SiteSetting> site_setting(std::string_view name);

// Puts lockstep's own choice into the environment, and returns true, unless the site has set the
// variable. A plain setenv would override the site's files.
bool set_unless_site_has(const char* name, const std::string& value);

}  // namespace lockstep
