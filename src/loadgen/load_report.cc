#include "loadgen/load_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "api/json_writer.h"

namespace lockstep {
namespace {

constexpr std::array kStatistics = {"mean", "p50", "p90", "p99", "max"};

struct Latency {
  const char* title;
  const char* key;
  std::vector<double> seconds;

  // In the order of kStatistics, by nearest rank. NaN without a sample.
  std::array<double, kStatistics.size()> milliseconds() const {
    if (seconds.empty()) return {NAN, NAN, NAN, NAN, NAN};
    std::vector<double> sorted = seconds;
    std::ranges::sort(sorted);
    const auto at = [&](size_t percent) {
      return 1e3 * sorted[(sorted.size() * percent - 1) / 100];
    };
    const double mean = 1e3 * std::accumulate(sorted.begin(), sorted.end(), 0.0) / sorted.size();
    return {mean, at(50), at(90), at(99), at(100)};
  }
};

struct Summary {
  int64_t succeeded = 0;
  int64_t failed = 0;
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  Latency first{"first token", "first_token_ms"};
  Latency gap{"between tokens", "inter_token_ms"};
  Latency mean_gap{"per output token", "per_output_token_ms"};
  Latency whole{"whole request", "request_ms"};

  explicit Summary(const std::vector<StreamRecord>& records) {
    for (const StreamRecord& record : records) {
      ++(record.error.empty() ? succeeded : failed);
      if (record.error.empty()) add(record);
    }
  }

  void add(const StreamRecord& record) {
    prompt_tokens += record.prompt_tokens;
    output_tokens += record.output_tokens;
    whole.seconds.push_back(record.seconds);
    const std::vector<double>& times = record.outputs;
    if (times.empty()) return;
    first.seconds.push_back(times.front());
    for (size_t i = 1; i < times.size(); ++i) gap.seconds.push_back(times[i] - times[i - 1]);
    if (record.output_tokens < 2) return;
    mean_gap.seconds.push_back((times.back() - times.front()) / (record.output_tokens - 1));
  }

  std::array<const Latency*, 4> latencies() const { return {&first, &gap, &mean_gap, &whole}; }
};

}  // namespace

std::string load_table(const std::vector<StreamRecord>& records, double seconds) {
  const Summary all(records);
  std::string text = fmt::format(
      "{} requests succeeded and {} failed in {:.2f} s\n"
      "{:.2f} requests/s, {:.1f} prompt tokens/s, {:.1f} output tokens/s\n\n{:<18}",
      all.succeeded, all.failed, seconds, all.succeeded / seconds, all.prompt_tokens / seconds,
      all.output_tokens / seconds, "ms");
  for (const char* name : kStatistics) text += fmt::format("{:>11}", name);
  for (const Latency* latency : all.latencies()) {
    if (latency->seconds.empty()) continue;
    text += fmt::format("\n{:<18}", latency->title);
    for (const double value : latency->milliseconds()) text += fmt::format("{:>11.2f}", value);
  }
  return text + "\n";
}

std::string load_json(const std::vector<StreamRecord>& records, double seconds) {
  const Summary all(records);
  const std::string text = json_object([&](JsonWriter& json) {
    json.member("succeeded", all.succeeded);
    json.member("failed", all.failed);
    json.member("seconds", seconds);
    json.member("prompt_tokens", all.prompt_tokens);
    json.member("output_tokens", all.output_tokens);
    json.member("requests_per_second", all.succeeded / seconds);
    json.member("prompt_tokens_per_second", all.prompt_tokens / seconds);
    json.member("output_tokens_per_second", all.output_tokens / seconds);
    for (const Latency* latency : all.latencies()) {
      const auto values = latency->milliseconds();
      json.object(latency->key, [&] {
        for (size_t i = 0; i < values.size(); ++i) json.member(kStatistics[i], values[i]);
      });
    }
  });
  return text + "\n";
}

}  // namespace lockstep
