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
  std::string admin_api_key;    // If not empty, the admin routes need it in place of those.
  bool trusts_network = false;  // With no key, other machines may use the trainers' routes too.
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

  // Of a cell. Returns the digest of the checkpoint in a folder, or throws an input error if it
  // cannot replace the weights. It reads files, and so may take long.
  std::function<std::string(const std::string& folder)> inspect_checkpoint;

  // Each may be empty. Any thread calls them, and only the last may block, and briefly.
  std::function<void(UniqueFd)> accept_link;       // Of a cell: takes a router's connection.
  std::function<std::vector<RoutedCell>()> cells;  // Of a router, as are the rest.
  // How many workers or decode cells it has now, or 1. "dp_size" in `arguments` is for each, and
  // so is max_open_sequences if `limit_is_per_cell`.
  std::function<int64_t()> serving_cells;
  // Throws an input error for a malformed URL.
  std::function<CellChangeOutcome(const CellChange&)> change_cells;
  bool limit_is_per_cell = false;

  int64_t open_sequence_limit() const {
    return max_open_sequences * (limit_is_per_cell ? serving_cells() : 1);
  }
};

}  // namespace lockstep
