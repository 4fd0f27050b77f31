#include "launch/membership.h"

#include <algorithm>
#include <array>

#include "base/site_settings.h"
#include "cluster/facts.h"
#include "config/resolve.h"
#include "launch/version.h"
#include "preflight/preflight.h"

namespace lockstep {
namespace {

constexpr int kVllmLeaderPort = 29501;

Endpoint leader_endpoint(const Settings& settings, const NodeSettings& node) {
  if (node.leader.empty()) {
    fail_input(
        "a cell of {} nodes needs node 0's address: give every node {}", node.count,
        settings.dialect == Dialect::kVllm ? "--master-addr HOST" : "--dist-init-addr HOST:PORT");
  }
  const bool host_alone = node.leader_port || (settings.dialect == Dialect::kVllm &&
                                               node.leader.find(':') == std::string::npos);
  if (!host_alone) return Endpoint::parse(node.leader);
  const auto port = static_cast<uint16_t>(node.leader_port.value_or(kVllmLeaderPort));
  return Endpoint::parse(Endpoint{node.leader, port}.text());
}

std::string default_incident_folder() {
  const std::string state = environment("XDG_STATE_HOME");
  const std::string home = environment("HOME");
  if (!state.empty()) return state + "/lockstep";
  return home.empty() ? "lockstep-incidents" : home + "/.local/state/lockstep";
}

bool may_be_secret(std::string_view name) {
  constexpr std::array kHints = {"KEY", "TOKEN", "SECRET", "PASSWORD", "CREDENTIAL"};
  return std::ranges::any_of(
      kHints, [&](const char* hint) { return name.find(hint) != std::string_view::npos; });
}

// An incident file is meant to be passed on. So it leaves out prompts, and the value of whatever is
// secret or, having no effect here, could be anything.
std::string recorded_value(const Argument& argument) {
  const bool hidden = argument.option->main_name() == "--prompt" ||
                      argument.status == FlagStatus::kNoEffect || may_be_secret(argument.name);
  return hidden && !argument.words.empty() ? "***" : shown_value(argument);
}

NodeInfo info_of(const Invocation& invocation) {
  NodeInfo info{.host = host_name()};
  for (const Argument& argument : invocation.arguments) {
    const std::string value = recorded_value(argument);
    if (argument.option->main_name().starts_with('-')) {
      info.settings.push_back(argument.name + (value.empty() ? "" : " ") + value);
    } else {
      info.environment.push_back(argument.name + "=" + value);
    }
  }
  for (SiteSetting& setting : read_site_settings()) {
    if (may_be_secret(setting.name)) setting.value = "***";
    if (!setting.file.empty()) info.environment.push_back(setting.text());
  }
  return info;
}

}  // namespace

Credentials credentials_of(const Settings& settings) {
  return {.api_key = settings.serve.api_key,
          .admin_key = settings.serve.admin_api_key,
          .join_token = settings.failures.join_token};
}

Membership membership_of(const Invocation& invocation) {
  const Settings& settings = invocation.settings;
  const FailureSettings& failures = settings.failures;
  const NodeSettings node = resolve_node(settings);
  Membership membership{
      .node = node.rank,
      .join_seconds = node.join_seconds,
      // A batch resumes where it stopped, so only a server has anything to wait for.
      .drain_seconds = settings.command == Command::kServe ? failures.drain_seconds : 0,
      .credentials = credentials_of(settings),
      .build = build_name(),
      .incident_folder =
          failures.incident_folder.empty() ? default_incident_folder() : failures.incident_folder,
      .facts = library_facts(),
      .info = info_of(invocation),
      .spec = {.threads = node.threads,
               .first_gpu = node.first_gpu,
               .log_level = node.log_level,
               .ib_devices = node.ib_devices},
      .prefill_cells = std::make_shared<PrefillAllowlist>(settings.serve.prefill_addresses),
      .check = [node](const Layout& layout, const std::string& address) {
        preflight::enforce(
            preflight::check_node(layout, {node.rank, address, node.system_root, node.first_gpu}));
      }};
  if (node.count > 1) membership.leader = leader_endpoint(settings, node);
  membership.facts.push_back({"the command", std::string(name_of(settings.command))});
  membership.facts.push_back({"--dialect", std::string(name_of(settings.dialect))});
  for (const auto& [name, value] : invocation.cell_wide_values) {
    membership.facts.push_back({name, value});
  }
  return membership;
}

}  // namespace lockstep
