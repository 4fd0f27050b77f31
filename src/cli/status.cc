#include "cli/status.h"

#include <unistd.h>

#include <map>
#include <thread>

#include "api/field.h"
#include "base/list.h"
#include "base/strings.h"
#include "loadgen/load_client.h"

namespace lockstep {
namespace {

constexpr int kPatienceSeconds = 10;
constexpr Milliseconds kBetweenLooks{1000};
constexpr size_t kMostItems = 1 << 20;
constexpr size_t kIncidentsShown = 3;

// What a server says must not steer the terminal.
std::string plain(const Field& field) {
  return escape_controls(field.text().value_or(""));
}

int64_t whole(const Field& field) {
  return static_cast<int64_t>(field.number(0, 1e18).value_or(0));
}

// Ranks that are in the same place share a line, so that a large cell fits a screen.
std::string positions_text(const Field& cell, std::string_view indent) {
  std::map<std::pair<int64_t, std::string>, std::vector<int>> places;
  for (const Field& rank : cell["ranks"].items(kMostItems)) {
    const std::string host = plain(rank["host"]);
    const std::string phase = plain(rank["phase"]);
    const std::string op = plain(rank["op"]);
    const std::string place = host.empty() ? "(has not joined)"
                              : phase != "ready"
                                  ? fmt::format("({}), phase {}", host, phase)
                                  : fmt::format("({}), step {}{}{}", host, whole(rank["step"]),
                                                op.empty() ? "" : ", ", op);
    places[{whole(rank["node"]), place}].push_back(rank["rank"].integer(0).value_or(0));
  }
  std::string text;
  for (const auto& [place, ranks] : places) {
    text += fmt::format("{}node {} {}: {}\n", indent, place.first, place.second,
                        counted_list("rank", ranks));
  }
  return text;
}

std::string incidents_text(const Field& cell, std::string_view indent) {
  const std::vector<Field> incidents = cell["incidents"].items(kMostItems);
  std::string text;
  for (const Field& incident :
       std::span(incidents).last(std::min(kIncidentsShown, incidents.size()))) {
    const std::string outcome = plain(incident["outcome"]);
    text += fmt::format("{}{} ({}): {}\n", indent, plain(incident["kind"]), outcome,
                        plain(incident["message"]));
    if (outcome != "open") continue;
    for (const Field& wait : incident["waits"].items(kMostItems)) {
      text += fmt::format("{}  {}\n", indent, plain(wait));
    }
    text += fmt::format("{}  {}\n", indent, plain(incident["advice"]));
  }
  return text;
}

std::string cell_text(const Field& cell, const std::string& name, std::string_view indent) {
  std::string text = fmt::format("{} is {}", name, plain(cell["state"]));
  if (cell["problem"].given()) return fmt::format("{}: {}\n", text, plain(cell["problem"]));
  if (whole(cell["epoch"]) > 0) text += fmt::format(", in epoch {}", whole(cell["epoch"]));
  const Field load = cell["load"];
  text += fmt::format("\n{}{} running, {} waiting; the KV cache holds {} of {} tokens\n", indent,
                      whole(load["running"]), whole(load["waiting"]), whole(load["used_tokens"]),
                      whole(load["cache_tokens"]));
  return text + positions_text(cell, indent) + incidents_text(cell, indent);
}

std::string status_text(const Field& cluster, const std::string& url) {
  std::string text = cell_text(cluster, url, "  ");
  for (const Field& cell : cluster["cells"].items(kMostItems)) {
    text +=
        cell_text(cell, fmt::format("  {} {}", plain(cell["role"]), plain(cell["url"])), "    ");
  }
  return text;
}

// Prints what it sees, and returns whether that is ready.
bool look(const Settings& settings, LoadClient& client, std::string_view prefix) {
  std::string url = settings.status.url;
  while (url.ends_with('/')) url.pop_back();
  const JsonDocument document(client.get(url + "/cluster", "the URL"), url + "/cluster");
  const Field cluster = document.root();
  if (!cluster["state"].is_string()) fail_input("{} is not a lockstep server: check the URL", url);
  write_all(STDOUT_FILENO,
            settings.json ? cluster.dump() + "\n" : std::string(prefix) + status_text(cluster, url),
            "standard output");
  return cluster["state"].text() == "ready";
}

}  // namespace

int status(const Settings& settings) {
  LoadClient client(settings.serve.api_key, kPatienceSeconds);
  if (!settings.status.watch) return look(settings, client, "") ? 0 : 1;
  const std::string_view prefix = isatty(STDOUT_FILENO) != 0 ? "\x1b[H\x1b[2J" : "\n";
  for (;; std::this_thread::sleep_for(kBetweenLooks)) {
    try {
      look(settings, client, prefix);
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kPeer) throw;
      log::write(log::Level::kWarning, error.what());  // It may be starting again.
    }
  }
}

}  // namespace lockstep
