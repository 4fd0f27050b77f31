#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "api/routed_cell.h"
#include "base/file.h"
#include "base/units.h"
#include "base/wire.h"

namespace lockstep {

// How a router asks a cell for a link.
inline constexpr const char* kLinkPath = "/link";
inline constexpr const char* kLinkProtocol = "lockstep-link/2";

// Whose dashboards /metrics should feed.
enum class MetricNames : uint8_t { kSglang, kVllm };

// One launch setting, as /get_server_info shows it. No secret belongs here.
struct LaunchArgument {
  std::string name;  // SGLang's spelling, as in "tp_size".
  std::variant<bool, int64_t, double, std::string> value;

  LOCKSTEP_WIRE_FIELDS(name, value)
};

struct ServerOptions {
  std::string api_key;                      // If not empty, all routes but / and /health need it.
  std::vector<std::string> other_api_keys;  // Each opens the same routes.
  std::string admin_api_key;  // If not empty, the admin routes need it in place of those.
  std::vector<std::string> allowed_origins;  // Of web pages that may call; "*" stands for any.
  MetricNames metric_names = MetricNames::kSglang;
  int64_t max_open_sequences = 16384;  // Running and waiting together; one more gets a 429.
  int64_t max_open_prompt_tokens = int64_t{1} << 27;  // Of those sequences together.
  int64_t max_body_bytes = int64_t{32} << 20;
  Milliseconds client_timeout{75'000};  // For a client that neither sends nor reads when it should.
  bool takes_kv_source = false;         // Of a decode cell: a request may name a prefill cell.

  // For /get_server_info.
  std::string version;
  std::vector<LaunchArgument> arguments;

  // Either may be empty. Any thread calls them, and they must not block.
  std::function<void(UniqueFd)> accept_link;       // Of a cell: takes a router's connection.
  std::function<std::vector<RoutedCell>()> cells;  // Of a router.
};

}  // namespace lockstep
