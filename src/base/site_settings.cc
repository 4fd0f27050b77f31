#include "base/site_settings.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <utility>

#include "base/error.h"
#include "base/file.h"

namespace lockstep {
namespace {

// NCCL takes a line as it stands, with its spaces.
SiteSetting parse_assignment(std::string_view line) {
  const size_t equals = line.find('=');
  if (equals == std::string_view::npos) return {};
  return {std::string(line.substr(0, equals)), std::string(line.substr(equals + 1))};
}

// UCX reads INI files. A section may apply to one kind of CPU only, and counts here all the same.
SiteSetting parse_ini_line(std::string_view line) {
  const auto trimmed = [](std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    return std::string(text.substr(0, text.find_last_not_of(" \t") + 1));
  };
  line = line.substr(0, std::min(line.find(" ;"), line.find("\t;")));
  const size_t sign = line.find_first_of("=:");
  if (sign == std::string_view::npos) return {};
  return {trimmed(line.substr(0, sign)), trimmed(line.substr(sign + 1))};
}

// Both libraries pass over a file that they cannot read.
std::vector<SiteSetting> settings_in(const std::string& system_root, const std::string& file,
                                     SiteSetting (*parse)(std::string_view)) {
  std::error_code no_working_folder;
  std::ifstream stream(system_root + std::filesystem::absolute(file, no_working_folder).string());
  std::vector<SiteSetting> settings;
  for (std::string line; std::getline(stream, line);) {
    if (line.ends_with('\r')) line.pop_back();
    settings.emplace_back(parse(line)).file = file;
  }
  return settings;
}

std::vector<std::string> nccl_files() {
  const std::string named = environment("NCCL_CONF_FILE");
  return {named.empty() ? environment("HOME") + "/.nccl.conf" : named, "/etc/nccl.conf"};
}

std::vector<std::string> ucx_folders() {
  std::vector<std::string> folders = {"."};
  for (const char* variable : {"UCX_CONFIG_DIR", "HOME"}) {
    if (const char* folder = std::getenv(variable)) folders.emplace_back(folder);
  }
  Dl_info library{};
  if (dladdr(dlsym(RTLD_DEFAULT, "ucs_status_string"), &library) != 0) {
    const std::string etc = std::filesystem::path(library.dli_fname).parent_path() / "../etc";
    folders.insert(folders.end(), {etc + "/ucx", etc});  // UCX 1.13 looks in the second.
  }
  folders.emplace_back("/etc/ucx");
  return folders;
}

}  // namespace

std::string SiteSetting::text() const {
  return fmt::format("{}={}{}", name, value, file.empty() ? "" : " (from " + file + ")");
}

std::vector<SiteSetting> read_site_settings(const std::string& system_root) {
  std::vector<SiteSetting> winners;
  const auto add = [&](const std::vector<SiteSetting>& settings, std::string_view prefix) {
    for (const SiteSetting& setting : settings) {
      const bool known = std::ranges::count(winners, setting.name, &SiteSetting::name) > 0;
      if (!known && setting.name.starts_with(prefix)) winners.push_back(setting);
    }
  };
  std::vector<SiteSetting> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    variables.push_back(parse_assignment(*entry));
  }
  for (const char* prefix : {"NCCL_", "UCX_", "GLOO_"}) add(variables, prefix);
  for (const std::string& file : nccl_files()) {
    add(settings_in(system_root, file, parse_assignment), "NCCL_");
  }
  for (const std::string& folder : ucx_folders()) {
    std::vector<SiteSetting> lines = settings_in(system_root, folder + "/ucx.conf", parse_ini_line);
    std::reverse(lines.begin(), lines.end());  // For UCX a later line wins, for NCCL an earlier.
    add(lines, "UCX_");
  }
  return winners;
}

std::optional<SiteSetting> site_setting(std::string_view name) {
  for (SiteSetting& setting : read_site_settings()) {
    if (setting.name == name) return std::move(setting);
  }
  return std::nullopt;
}

bool set_unless_site_has(const char* name, const std::string& value) {
  if (site_setting(name)) return false;
  if (setenv(name, value.c_str(), 0) != 0) fail_errno(fmt::format("setting {}", name));
  return true;
}

}  // namespace lockstep
