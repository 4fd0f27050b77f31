#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/units.h"

namespace lockstep {

// Whose dashboards /metrics should feed.
enum class MetricNames : uint8_t { kSglang, kVllm };

// One launch setting, as /get_server_info shows it. No secret belongs here.
struct LaunchArgument {
  std::string name;  // SGLang's spelling, as in "tp_size".
  std::variant<std::monostate, bool, int64_t, double, std::string> value;
};

struct ServerOptions {
  std::string api_key;  // If not empty, every route but /health needs it.
  MetricNames metric_names = MetricNames::kSglang;
  int64_t max_open_sequences = 16384;  // Running and waiting together; one more gets a 429.
  int64_t max_open_prompt_tokens = int64_t{1} << 27;  // Of those sequences together.
  int64_t max_body_bytes = int64_t{32} << 20;
  Milliseconds client_timeout{75'000};  // For a client that neither sends nor reads when it should.
  bool takes_kv_source = false;         // Of a decode cell: a request may name a prefill cell.

  // For /get_server_info.
  std::string version;
  std::vector<LaunchArgument> arguments;
};

}  // namespace lockstep
