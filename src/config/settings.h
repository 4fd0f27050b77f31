#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/dtype.h"
#include "base/log.h"
#include "config/load_settings.h"
#include "control/failure_policy.h"
#include "control/ib_devices.h"
#include "plan/kv_event.h"
#include "plan/layout.h"
#include "plan/request.h"
#include "plan/request_defaults.h"
#include "router/policy.h"

namespace lockstep {

enum class Command : uint8_t { kServe, kGenerate, kBench, kPlan, kDoctor, kRoute, kStatus };

inline constexpr std::array kCommands = {Command::kServe, Command::kGenerate, Command::kBench,
                                         Command::kPlan,  Command::kDoctor,   Command::kRoute,
                                         Command::kStatus};

// The others have no model, and none of the flags that go with one.
constexpr bool describes_a_cell(Command command) {
  return command != Command::kRoute && command != Command::kStatus;
}

// Whose flags these are. The same words mean different layouts in each.
enum class Dialect : uint8_t { kSglang, kVllm, kTrtllm };

struct ModelSettings {
  std::string path;  // A folder or a Hugging Face id.
  std::string revision;
  std::string override_args;
  bool dummy_weights = false;
  std::string quantization;  // As in ModelSource::quantization_flag.
  bool skip_tokenizer = false;
  std::string tokenizer_path;
  std::string tokenizer_revision;
  std::string chat_template;
  std::string reasoning_parser;
  std::string tool_call_parser;
  // Variables of the Hugging Face client that flags stand for, with their values.
  std::vector<std::pair<std::string, std::string>> hub_variables;
};

enum class RequestedExchange : uint8_t {
  kGather,
  kAllToAll,
  kLowLatency,  // Device-initiated where it can be; never at the cost of the graphs.
};

struct BalancingSettings {
  bool moves = false;
  bool counts = false;  // Whether loads are wanted, even if nothing moves.
  std::optional<int> redundant_experts;
  std::optional<int> physical_experts;
  std::optional<int> interval;
  int layers_per_step = 4;

  // Where experts begin, as the flag `origin` gives it: by layer, a placement, or else the tokens
  // of each logical expert.
  std::string origin;
  std::map<int64_t, std::vector<int64_t>> placement;
  std::map<int64_t, std::vector<int64_t>> tokens;
};

struct SpeculationSettings {
  DraftMethod method = DraftMethod::kNone;
  bool method_is_named = false;  // Otherwise vLLM's other keys may imply one.
  std::optional<int> drafts;
  std::optional<int> tree_tokens;  // SGLang's count of the tokens that a step verifies.
  bool wants_tree = false;
  std::optional<int> shortest_match;
  std::optional<int> longest_match;
  bool fixed_depth = false;
  std::optional<double> simulated_length;
};

// In the dialect's own terms; resolve_layout gives them their meaning.
struct LayoutSettings {
  std::optional<Device> device;
  bool float32 = false;
  std::optional<DType> cache_dtype;
  Quantization quantization = Quantization::kNone;
  CellRole role = CellRole::kWhole;

  int tp = 1;
  int dp = 1;
  int pp = 1;
  int ep = 1;
  bool dp_attention = false;
  bool expert_parallel = false;  // Over all ranks of a stage, whatever `ep` says.
  RequestedExchange exchange = RequestedExchange::kGather;
  bool deepep_normal = false;  // Makes any all-to-all the counted one.
  BalancingSettings balancing;
  SpeculationSettings speculation;
  bool deterministic = false;
  bool micro_batches = false;
  int least_overlap_tokens = 0;
  bool custom_all_reduce = true;
  bool share_gpus = false;
  std::vector<int> layer_partition;
  int pp_async_depth = 0;

  std::optional<int> context_length;
  bool allow_long_context = false;  // Whether that may exceed the model's.
  std::optional<int> max_running;
  std::optional<int> max_micro_batch;
  std::optional<int> chunk;       // -1 for no chunking.
  bool batched_exchange = false;  // The exchange asked for is one under which vLLM has small steps.
  std::optional<int> max_prefill_tokens;
  std::optional<int> page_size;
  bool overlap = true;

  bool graphs = true;
  std::vector<int> graph_sizes;
  std::optional<int> largest_graph;

  std::optional<double> memory_fraction;
  std::optional<int64_t> max_total_tokens;
  int64_t max_cache_bytes = INT64_MAX;  // For each rank.

  CachePolicy cache{.reuse_prefixes = true, .host_ratio = 2};
  bool host_tier = false;
  double host_gigabytes = 0;  // For each rank.
};

struct NodeSettings {
  int count = 1;
  int rank = 0;
  std::string leader;  // HOST:PORT, or HOST alone with leader_port.
  std::optional<int> leader_port;
  // vLLM's way to say `count` and `rank`.
  std::optional<int> local_lanes;
  int first_lane = 0;

  double join_seconds = 600;
  int threads = 0;
  int first_gpu = 0;
  IbDevices ib_devices;
  std::string system_root = "/";  // Where checks look for /proc, /sys and /dev.
  log::Level log_level = log::Level::kInfo;
};

struct FailureSettings {
  FailurePolicy policy;
  double drain_seconds = 30;
  std::string incident_folder;  // Empty for the default.
  std::string join_token;
  std::vector<std::string> injections;
};

struct ServeSettings {
  std::string host = "127.0.0.1";
  std::optional<int> port;
  int bootstrap_port = 8998;
  std::vector<std::string> prefill_addresses;  // Each is the HOST:PORT of a bootstrap port.
  std::string served_name;
  std::vector<std::string> served_aliases;
  std::optional<std::string> weight_version;
  std::string api_key;
  std::vector<std::string> other_api_keys;  // For clients only.
  std::string admin_api_key;
  bool trusts_network = false;
  std::vector<std::string> allowed_origins;
  std::optional<int> max_queued;
  std::optional<uint64_t> random_seed;
  int decode_log_interval = 40;

  bool model_sampling = true;  // Whether generation_config.json supplies sampling defaults.
  SamplingDefaults sampling;   // Each that is set replaces the model's.
  RequestDefaults requests;
  KvEventsConfig kv_events;
};

// Of context_servers or generation_servers in a config file.
struct InstanceSettings {
  bool in_section = false;
  int count = 1;
  std::vector<std::string> urls;
};

struct RouteSettings {
  std::vector<std::pair<CellRole, std::string>> cells;  // With their URLs.
  router::Policy policy;
  std::optional<std::string> worker_api_key;
  std::optional<int> max_open;
};

struct StatusSettings {
  std::string url = "http://127.0.0.1:30000";
  bool watch = false;
};

struct GenerateSettings {
  std::optional<std::string> prompt;
  bool chat = false;
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::string input;
  std::string output;
};

struct BenchSettings {
  std::vector<int> batch_sizes;
  int input_length = 512;
  int output_length = 128;
  int prefill_length = 2048;
  bool profile = false;
  std::string trace;
  LoadSettings load;
  // For a rehearsal of one rank.
  std::optional<int> rehearsed_rank;
  double routing_skew = 1;
  double node_gigabytes_per_second = 350;
  double network_gigabytes_per_second = 45;
};

// All that a command line, its config file and the environment say.
struct Settings {
  Command command = Command::kServe;
  Dialect dialect = Dialect::kSglang;
  ModelSettings model;
  LayoutSettings layout;
  NodeSettings node;
  FailureSettings failures;
  ServeSettings serve;
  InstanceSettings instances;
  RouteSettings route;
  StatusSettings status;
  GenerateSettings generate;
  BenchSettings bench;
  std::string gpu = "h100";  // The card that `plan` plans for.
  bool json = false;
};

}  // namespace lockstep
