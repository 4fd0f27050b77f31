#include "loadgen/load.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <random>

#include "api/field.h"
#include "base/json.h"
#include "base/random.h"
#include "base/soft_limits.h"
#include "loadgen/load_client.h"
#include "loadgen/load_report.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr Milliseconds kLongestPoll{1000};

// After a space, each is one token in common vocabularies.
constexpr std::array kWords = {
    "time",   "year",  "people", "way",   "day",  "man",  "thing", "life",  "child", "world",
    "school", "state", "family", "group", "hand", "part", "place", "case",  "week",  "work",
    "night",  "point", "home",   "water", "room", "area", "money", "story", "fact",  "month",
    "book",   "eye",   "job",    "word",  "side", "kind", "head",  "house", "power", "hour",
    "game",   "line",  "end",    "law",   "car",  "city", "name",  "team",  "idea",  "body",
    "the",    "and",   "of",     "to",    "in",   "is",   "was",   "with",  "from",  "but"};

// Follows one reply's server-sent events.
class StreamReader {
 public:
  explicit StreamReader(StreamRecord& record) : record_(record) {}

  void take(std::string_view bytes) {
    constexpr size_t kMaxLineBytes = size_t{16} << 20;
    const double now = seconds_since(start_);
    if (!record_.error.empty()) return;
    line_ += bytes;
    try {
      std::string_view rest = line_;
      for (size_t end = 0; (end = rest.find('\n')) != std::string_view::npos;) {
        if (rest.starts_with("data:")) take_event(rest.substr(5, end - 5), now);
        rest.remove_prefix(end + 1);
      }
      line_.erase(0, line_.size() - rest.size());
      if (line_.size() > kMaxLineBytes) fail_input("the reply is not a stream of events");
    } catch (const Error& error) {
      record_.error = error.what();
    }
  }

  void end(std::string error) {
    record_.seconds = seconds_since(start_);
    if (record_.error.empty()) record_.error = std::move(error);
    if (record_.error.empty() && !finished_) record_.error = "the stream had no finish_reason";
    if (record_.output_tokens == 0) record_.output_tokens = std::ssize(record_.outputs);
  }

 private:
  void take_event(std::string_view data, double now) {
    if (contains(data.substr(0, 7), "[DONE]")) return;
    const JsonDocument document(data, "an event");
    const Field event = document.root();
    if (const Field error = event["error"]; error.given()) {
      fail_input("{:.300}", (error.is_object() ? error["message"] : error).dump());
    }
    if (const Field usage = event["usage"]; usage.given()) {
      record_.prompt_tokens = usage["prompt_tokens"].integer(0).value_or(0);
      record_.output_tokens = usage["completion_tokens"].integer(0).value_or(0);
    }
    const Field choice = event["choices"].item(0);
    const Field delta = choice["delta"];
    // An event that only names the role is no token.
    const std::array parts = {choice["text"],     choice["token_ids"],        delta["content"],
                              delta["reasoning"], delta["reasoning_content"], delta["tool_calls"]};
    if (std::ranges::any_of(parts, &Field::asks_for_something)) record_.outputs.push_back(now);
    finished_ = finished_ || choice["finish_reason"].given();
  }

  StreamRecord& record_;
  Clock::time_point start_ = Clock::now();
  std::string line_;
  bool finished_ = false;
};

class LoadRun {
 public:
  explicit LoadRun(const Settings& settings)
      : flags_(settings.bench),
        base_(base_of(flags_.load.url)),
        seed_(settings.serve.random_seed.value_or(std::random_device()())),
        client_(settings.serve.api_key, flags_.load.patience_seconds),
        model_(settings.serve.served_name.empty() ? settings.model.path
                                                  : settings.serve.served_name) {
    if (model_.empty()) model_ = ask_for_model();
  }

  std::vector<StreamRecord> run() {
    const LoadSettings& load = flags_.load;
    std::vector<StreamRecord> records(load.requests);
    const Clock::time_point start = Clock::now();
    double due = 0;  // Of the next request, in seconds.
    for (int sent = 0; sent < load.requests || client_.open() > 0;) {
      const auto has_room = [&] {
        return sent < load.requests && client_.open() < load.concurrency;
      };
      for (; has_room() && due <= seconds_since(start); ++sent) {
        send(sent, records[sent]);
        if (load.rate > 0) due -= std::log(random_unit(~seed_, sent)) / load.rate;
      }
      const double wait = std::clamp(due - seconds_since(start), 0.0, 1.0);
      client_.poll(has_room() ? Milliseconds(std::lround(std::ceil(1e3 * wait))) : kLongestPoll);
    }
    return records;
  }

 private:
  static std::string base_of(std::string url) {
    while (url.ends_with('/')) url.pop_back();
    return url.ends_with("/v1") ? url : url + "/v1";
  }

  std::string ask_for_model() {
    const std::string url = base_ + "/models";
    const JsonDocument models(client_.get(url, "--url"), url);
    const std::optional<std::string_view> name = models.root()["data"].item(0)["id"].text();
    if (!name) fail_input("{} lists no model: name one with --model", url);
    return std::string(*name);
  }

  // Each request has a prompt of its own, so that a prefix cache does not flatter the server.
  Json prompt_of(int number) const {
    const uint64_t key = random_bits(seed_, number);
    std::vector<Token> ids;
    std::string text;
    for (int i = 0; i < flags_.input_length; ++i) {
      if (flags_.load.token_ids > 0) {
        ids.push_back(static_cast<Token>(random_bits(key, i) % flags_.load.token_ids));
      } else {
        text.append(" ").append(kWords[random_bits(key, i) % kWords.size()]);
      }
    }
    return ids.empty() ? Json(text) : Json(ids);
  }

  void send(int number, StreamRecord& record) {
    Json body = {{"model", model_},  {"max_tokens", flags_.output_length},
                 {"temperature", 0}, {"ignore_eos", true},
                 {"stream", true},   {"stream_options", {{"include_usage", true}}}};
    if (flags_.load.chat) {
      body["messages"].push_back({{"role", "user"}, {"content", prompt_of(number)}});
    } else {
      body["prompt"] = prompt_of(number);
    }
    const auto reader = std::make_shared<StreamReader>(record);
    client_.start(base_ + (flags_.load.chat ? "/chat/completions" : "/completions"),
                  dump_json(body),
                  {[reader](std::string_view bytes) { reader->take(bytes); },
                   [reader](std::string error) { reader->end(std::move(error)); }});
  }

  const BenchSettings& flags_;
  std::string base_;
  uint64_t seed_;
  LoadClient client_;
  std::string model_;
};

void check_flags(const BenchSettings& flags) {
  if (!flags.batch_sizes.empty() || flags.profile || !flags.trace.empty()) {
    fail_input(
        "--batch-size, --profile and --trace need a cell of their own: with --url, set the load "
        "with --max-concurrency");
  }
  if (flags.load.chat && flags.load.token_ids > 0) {
    fail_input("--chat takes no token ids: leave out --chat or --token-ids");
  }
}

// Returns whether any request failed.
bool report_failures(const std::vector<StreamRecord>& records) {
  constexpr int kMostReasons = 5;
  std::map<std::string_view, int> counts;
  for (const StreamRecord& record : records) {
    if (!record.error.empty()) ++counts[record.error];
  }
  int shown = 0;
  for (const auto& [reason, count] : counts) {
    if (++shown <= kMostReasons) log::error("{} of the requests failed: {}", count, reason);
  }
  return !counts.empty();
}

}  // namespace

int bench_url(const Settings& settings) {
  check_flags(settings.bench);
  raise_soft_limits();
  LoadRun load(settings);
  const Clock::time_point start = Clock::now();
  const std::vector<StreamRecord> records = load.run();
  const double seconds = seconds_since(start);
  write_all(STDOUT_FILENO, (settings.json ? load_json : load_table)(records, seconds),
            "standard output");
  return report_failures(records) ? 1 : 0;
}

}  // namespace lockstep
