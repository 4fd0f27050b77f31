#include "cluster/incident_file.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <unistd.h>

#include <filesystem>
#include <map>

#include "base/file.h"
#include "base/json.h"
#include "base/list.h"
#include "base/strings.h"

namespace lockstep {
namespace {

constexpr const char* kFormat = "lockstep-incident";
constexpr size_t kKeptFiles = 100;

std::vector<int> numbers_of(const std::vector<RankId>& ranks) {
  std::vector<int> numbers;
  for (const RankId rank : ranks) numbers.push_back(rank.value);
  return numbers;
}

Json verdict_json(const Incident& incident) {
  return {{"kind", incident.kind},
          {"message", incident.message},
          {"ranks", numbers_of(incident.ranks)},
          {"hosts", incident.hosts},
          {"step", incident.step},
          {"layer", incident.layer},
          {"op", incident.op},
          {"waits", incident.waits},
          {"advice", incident.advice}};
}

Json layout_json(const Layout& layout) {
  return {{"device", layout.device == Device::kCuda ? "cuda" : "cpu"},
          {"stages", layout.stages()},
          {"lanes", layout.lanes},
          {"lane_width", layout.lane_width},
          {"expert_sets", layout.expert_sets},
          {"exchange", layout.exchange == ExchangeForm::kGathered ? "gather" : "all-to-all"},
          {"graphs", layout.graphs().size()}};
}

Json rank_json(const RankRecord& rank) {
  return {{"rank", rank.status.rank.value},
          {"node", rank.status.node},
          {"pid", rank.status.pid},
          {"state", rank.state},
          {"phase", name_of(rank.status.phase)},
          {"step", rank.status.step},
          {"steps_done", rank.steps_done},
          {"op", rank.status.op},
          {"waits_for", numbers_of(rank.waits_for)},
          {"recent_ops", rank.recent_ops},
          {"output", rank.output}};
}

Json step_json(const StepShape& shape) {
  std::vector<int32_t> tokens;
  for (const LaneRows& rows : shape.lanes) tokens.push_back(rows.tokens);
  return {{"step", shape.step},
          {"class", shape.shape_class == ShapeClass::kDecode ? "decode" : "mixed"},
          {"graph", shape.graph_bucket},
          {"tokens", tokens}};
}

Json record_json(const IncidentRecord& record, const std::string& build) {
  const Incident& incident = record.incident;
  const LoadStatus& load = record.load;
  Json file = {{"format", kFormat},
               {"version", kIncidentVersion},
               {"lockstep", build},
               {"time", fmt::format("{:%FT%TZ}", fmt::gmtime(incident.time))},
               {"epoch", incident.epoch},
               {"outcome", incident.outcome},
               {"verdict", verdict_json(incident)},
               {"layout", layout_json(record.layout)},
               {"load",
                {{"running", load.running},
                 {"waiting", load.waiting},
                 {"used_tokens", load.used_tokens},
                 {"cache_tokens", load.cache_tokens}}},
               {"steps", Json::array()}};
  for (const StepShape& shape : record.recent_steps) file["steps"].push_back(step_json(shape));
  for (const NodeInfo& node : record.nodes) {
    file["nodes"].push_back({{"host", node.host},
                             {"address", node.address},
                             {"settings", node.settings},
                             {"environment", node.environment}});
  }
  for (const RankRecord& rank : record.ranks) file["ranks"].push_back(rank_json(rank));
  return file;
}

// A reader never sees half a file.
void replace_file(const std::string& path, std::string_view content) {
  const std::string draft = path + ".new";
  const UniqueFd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file.valid()) fail_errno("cannot write " + draft);
  write_all(file.get(), content, draft);
  if (rename(draft.c_str(), path.c_str()) != 0) fail_errno("cannot write " + path);
}

// Builds the text line by line. A file may come from anywhere, so nothing in it reaches a terminal
// as a control character.
class IncidentText {
 public:
  explicit IncidentText(const Json& file) : file_(file) {}

  std::string text() && {
    verdict();
    positions();
    culprits();
    cell();
    return std::move(text_);
  }

 private:
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_ += escape_controls(fmt::format(format, std::forward<Args>(args)...)) + "\n";
  }

  void heading(std::string_view title) {
    line("");
    line("{}", title);
  }

  static std::string text_of(const Json& object, const char* key) {
    const Json& value = object.at(key);
    return value.is_string() ? value.get<std::string>() : dump_json(value);
  }

  static std::string joined(const Json& object, const char* key, std::string_view separator) {
    return join(object.at(key).get<std::vector<std::string>>(), separator);
  }

  void verdict() {
    const Json& verdict = file_.at("verdict");
    line("{}: {}", text_of(verdict, "kind"), text_of(verdict, "message"));
    line("At {}, in epoch {}. Outcome: {}.", text_of(file_, "time"), text_of(file_, "epoch"),
         text_of(file_, "outcome"));
    const std::string advice = text_of(verdict, "advice");
    if (!advice.empty()) line("What to try: {}.", advice);
    if (!verdict.at("waits").empty()) heading("Who waits for whom");
    for (const Json& wait : verdict.at("waits")) line("  {}", wait.get<std::string>());
  }

  void positions() {
    std::vector<std::string> places;
    std::map<std::string, std::vector<int>> ranks_at;
    for (const Json& rank : file_.at("ranks")) {
      const std::string op = text_of(rank, "op");
      const std::string place =
          fmt::format("{}, phase {}, step {}{}{}", text_of(rank, "state"), text_of(rank, "phase"),
                      text_of(rank, "step"), op.empty() ? "" : ", ", op);
      if (!ranks_at.contains(place)) places.push_back(place);
      ranks_at[place].push_back(rank.at("rank").get<uint16_t>());
    }
    heading("Where the ranks were last seen");
    for (const std::string& place : places) {
      line("  {}: {}", counted_list("rank", ranks_at[place]), place);
    }
  }

  void culprits() {
    constexpr size_t kMostShown = 4;
    const auto numbers = file_.at("verdict").at("ranks").get<std::vector<size_t>>();
    for (const size_t number : std::span(numbers).first(std::min(kMostShown, numbers.size()))) {
      const Json& rank = file_.at("ranks").at(number);
      const Json& node = file_.at("nodes").at(rank.at("node").get<size_t>());
      heading(fmt::format("Rank {} (pid {} on {})", number, text_of(rank, "pid"),
                          text_of(node, "host")));
      if (!rank.at("recent_ops").empty()) line("  last ops: {}", joined(rank, "recent_ops", ", "));
      const std::string output = text_of(rank, "output");
      for (size_t begin = 0, end = 0; begin < output.size(); begin = end + 1) {
        end = std::min(output.find('\n', begin), output.size());
        line("  | {}", std::string_view(output).substr(begin, end - begin));
      }
    }
  }

  void cell() {
    const Json& layout = file_.at("layout");
    const Json& load = file_.at("load");
    heading("The cell");
    line("  lockstep {} on {}: {} stage(s) of {} lane(s) of {} rank(s), {} expert set(s) by {}",
         text_of(file_, "lockstep"), text_of(layout, "device"), text_of(layout, "stages"),
         text_of(layout, "lanes"), text_of(layout, "lane_width"), text_of(layout, "expert_sets"),
         text_of(layout, "exchange"));
    line("  {} request(s) running and {} waiting, in {} of {} cache tokens",
         text_of(load, "running"), text_of(load, "waiting"), text_of(load, "used_tokens"),
         text_of(load, "cache_tokens"));
    for (const Json& step : file_.at("steps")) {
      line("  step {}: {}{}, tokens by lane {}", text_of(step, "step"), text_of(step, "class"),
           step.at("graph") == 0 ? "" : " from a graph", text_of(step, "tokens"));
    }
    int index = 0;
    for (const Json& node : file_.at("nodes")) {
      const std::string address = text_of(node, "address");
      heading(fmt::format("Node {} ({}{}{})", index++, text_of(node, "host"),
                          address.empty() ? "" : ", ", address));
      line("  settings: {}", joined(node, "settings", " "));
      if (!node.at("environment").empty()) {
        line("  environment: {}", joined(node, "environment", " "));
      }
    }
  }

  const Json& file_;
  std::string text_;
};

}  // namespace

void IncidentFolder::write(IncidentRecord& record) {
  Incident& incident = record.incident;
  const bool is_new = incident.file.empty();
  try {
    std::filesystem::create_directories(folder_);
    std::string path = incident.file;
    if (is_new) {
      path = std::filesystem::absolute(folder_) / fmt::format("{:%Y%m%d-%H%M%S}-{}-{}.json",
                                                              fmt::gmtime(incident.time), getpid(),
                                                              ++count_);
    }
    replace_file(
        path,
        record_json(record, build_).dump(1, ' ', false, Json::error_handler_t::replace) + "\n");
    incident.file = path;
  } catch (const std::runtime_error& error) {
    log::warning("the incident is not saved ({}): choose another --incident-dir", error.what());
    return;
  }
  if (is_new) paths_.push_back(incident.file);
  if (paths_.size() <= kKeptFiles) return;
  unlink(paths_.front().c_str());
  paths_.pop_front();
}

std::string explain_incident(std::string_view content, std::string_view source) {
  const Json file = parse_json(content, source);
  if (!file.is_object() || !file.contains("format") || file["format"] != kFormat) {
    fail_input("{} is no incident file: give the one that the verdict names", source);
  }
  try {
    if (file.at("version") != kIncidentVersion) {
      fail_input("{} is an incident of version {}, and this lockstep reads version {}: upgrade it",
                 source, dump_json(file["version"]), kIncidentVersion);
    }
    return IncidentText(file).text();
  } catch (const Json::exception& error) {
    fail_input("{} is a damaged incident file: {}", source, error.what());
  }
}

}  // namespace lockstep
