#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/list.h"
#include "base/strings.h"
#include "cli/options/readers.h"
#include "cli/options/tables.h"
#include "net/socket.h"
#include "text/reply_format.h"

namespace lockstep::options {
namespace {

void read_device(Settings& s, Argument& a) {
  const std::string& device = a.one_of({"auto", "cpu", "cuda"});
  s.layout.device.reset();
  if (device != "auto") s.layout.device = device == "cpu" ? Device::kCpu : Device::kCuda;
}

void read_dtype(Settings& s, Argument& a) {
  const std::string& dtype =
      a.one_of({"auto", "bfloat16", "bf16", "float32", "float", "float16", "half"});
  s.layout.float32 = dtype == "float32" || dtype == "float";
  if (dtype == "float16" || dtype == "half") {
    a.report(FlagStatus::kTranslated, "lockstep's 16-bit type is bfloat16");
  }
}

void read_quantization(Settings& s, Argument& a) {
  const std::string& method =
      a.one_of({"fp8", "int8", "int4", "awq", "awq_marlin", "moe_wna16", "compressed-tensors",
                "modelopt", "modelopt_fp4", "modelopt_mixed"});
  s.layout.quantization = method == "int8"   ? Quantization::kInt8
                          : method == "int4" ? Quantization::kInt4
                                             : Quantization::kNone;
  s.model.quantization = s.layout.quantization == Quantization::kNone ? method : "";
}

void read_load_format(Settings& s, Argument& a) {
  const std::string format = a.one_of({"auto", "safetensors", "dummy", "hf", "fastsafetensors",
                                       "instanttensor", "runai_streamer", "layered"});
  s.model.dummy_weights = format == "dummy";
  if (format != "auto" && format != "safetensors" && format != "dummy") {
    a.report(FlagStatus::kTranslated, "lockstep's own loader reads the same safetensors files");
  }
}

// The name is looked up here too, so that `plan` knows a bad one.
template <auto kLookUp>
std::string parser_name(const Argument& a) {
  std::string name = lower_case(a.text());
  if (name.empty() || name == "auto") return "";
  try {
    kLookUp(name);
  } catch (const Error& error) {
    fail_input("{}: {}", a.name, error.what());
  }
  return name;
}

void read_role(Settings& s, Argument& a) {
  const std::string& mode = a.one_of({"null", "prefill", "decode"});
  s.layout.role = mode == "prefill"  ? CellRole::kPrefill
                  : mode == "decode" ? CellRole::kDecode
                                     : CellRole::kWhole;
}

OptionGroup model_options() {
  return {
      "Model",
      true,
      {{"--revision --hf-revision", "NAME", "The branch, tag or commit of a Hugging Face model",
        [](Settings& s, Argument& a) { s.model.revision = a.text(); }},
       {"--load-format", "FORMAT", "auto, safetensors, or dummy for random weights",
        read_load_format},
       {"--json-model-override-args --hf-overrides", "JSON", "Replaces keys of config.json",
        read_overrides},
       {"--device", "DEVICE", "auto, cpu or cuda", read_device},
       {"--dtype", "TYPE", "auto, bfloat16, or float32: the exact path, on the CPU", read_dtype},
       {"--kv-cache-dtype", "TYPE", "auto, bf16, or fp8 (E4M3)", read_cache_dtype},
       {"--quantization -q", "METHOD",
        "Round the weights while they load: fp8, or on the CPU int8 or int4. "
        "Any other value must be the checkpoint's own method",
        read_quantization},
       no_effect("--trust-remote-code", "", "lockstep never runs code from a checkpoint")}};
}

OptionGroup text_options() {
  return {"Text",
          false,
          {{"--skip-tokenizer-init", "", "Take and give token ids only",
            [](Settings& s, Argument& a) { s.model.skip_tokenizer = a.on(); }},
           {"--tokenizer-path --tokenizer", "MODEL", "Take the tokenizer from another model",
            [](Settings& s, Argument& a) { s.model.tokenizer_path = a.text(); }},
           {"--tokenizer-revision", "NAME", "Take it from another branch, tag or commit",
            [](Settings& s, Argument& a) { s.model.tokenizer_revision = a.text(); }},
           {"--tokenizer-mode", "MODE",
            "auto, hf, slow, or deepseek_v32 or deepseek_v4 for that prompt format",
            read_tokenizer_mode},
           {"--chat-template", "FILE", "A Jinja template to use instead of the model's",
            [](Settings& s, Argument& a) { s.model.chat_template = a.text(); }},
           {"--reasoning-parser", "NAME", "Separates reasoning; by default chosen from the model",
            [](Settings& s, Argument& a) {
              s.model.reasoning_parser = parser_name<reasoning_parser_named>(a);
            }},
           {"--tool-call-parser --tool-parser", "NAME",
            "Finds tool calls; by default chosen from the model", [](Settings& s, Argument& a) {
              s.model.tool_call_parser = parser_name<tool_call_parser_named>(a);
            }}}};
}

OptionGroup node_options() {
  return {
      "This node",
      false,
      {{"--model-path --model", "MODEL", "A checkpoint folder or a Hugging Face id",
        [](Settings& s, Argument& a) { s.model.path = a.text(); }},
       {"--download-dir", "FOLDER", "Where Hugging Face models are kept; the same as HF_HUB_CACHE",
        [](Settings& s, Argument& a) {
          s.model.hub_variables.emplace_back("HF_HUB_CACHE", a.text());
        }},
       // The parser reads these two before all others.
       {"--dialect", "NAME", "Whose flags these are: sglang (default), vllm or trtllm"},
       {"--config --extra-llm-api-options --config-file -c", "FILE",
        "A YAML file of flags; the command line wins"},
       {"--node-rank -r", "N", "This node's index; node 0 leads and serves (default 0)",
        [](Settings& s, Argument& a) { s.node.rank = a.count(0); }},
       {"--dist-init-addr --nccl-init-addr", "HOST:PORT", "Where node 0 waits for the others",
        [](Settings& s, Argument& a) { s.node.leader = a.text(); }},
       {"--dist-timeout", "SECONDS", "How long nodes wait for each other to join (default 600)",
        [](Settings& s, Argument& a) { s.node.join_seconds = a.number(0.1, 1e7); }},
       {"--threads", "N", "Threads of each CPU rank (default: the cores, shared out)",
        [](Settings& s, Argument& a) { s.node.threads = static_cast<int>(a.integer(1, 1024)); }},
       {"--system-root", "FOLDER", "Where the checks of this machine find /proc, /sys and /dev",
        [](Settings& s, Argument& a) { s.node.system_root = a.text(); }},
       {"--incident-dir", "FOLDER",
        "Where node 0 saves incidents (default ~/.local/state/lockstep)",
        [](Settings& s, Argument& a) { s.failures.incident_folder = a.text(); }},
       {"--log-level", "LEVEL", "debug, info (default), warning or error", read_log_level}}};
}

OptionGroup cell_options() {
  return {"Cell",
          true,
          {{"--nnodes --node-size -n", "N", "The number of nodes (default 1)",
            [](Settings& s, Argument& a) { s.node.count = a.count(); }},
           {"--share-gpus", "", "Allow more ranks than GPUs, which is slow and only for trials",
            [](Settings& s, Argument& a) { s.layout.share_gpus = a.on(); }},
           {"--disaggregation-mode", "MODE",
            "prefill or decode, behind lockstep route; or null (default)", read_role},
           {"--max-total-tokens", "N", "The most tokens in the KV cache of one lane",
            [](Settings& s, Argument& a) {
              s.layout.max_total_tokens = a.size(s.dialect, 1, INT64_MAX / 2);
            }}}};
}

void read_injection(Settings& s, Argument& a) {
  // A config file outlives the rehearsal that it was edited for.
  if (!a.name.starts_with("--")) fail_input("give --inject-fault on the command line");
  s.failures.injections.push_back(a.text());
}

OptionGroup failure_options() {
  return {
      "Failures",
      true,
      {{"--stall-timeout", "SECONDS",
        "Give a verdict if nothing moves or works for this long (default 3)",
        [](Settings& s, Argument& a) { s.failures.policy.stall = a.number(1, 1e7); }},
       {"--stall-grace", "SECONDS", "How long a stall may then take to end by itself (default 35)",
        [](Settings& s, Argument& a) { s.failures.policy.grace = a.number(0, 1e7); }},
       {"--watchdog-timeout", "SECONDS",
        "Restart if nothing moves for this long, however busy (default 300)",
        [](Settings& s, Argument& a) { s.failures.policy.watchdog = a.number(1, 1e7); }},
       {"--rejoin-timeout", "SECONDS",
        "How long a lost node is waited for, before the cell serves on without it (default 300)",
        [](Settings& s, Argument& a) { s.failures.policy.rejoin = a.number(0, 1e7); }},
       {"--min-nodes", "N", "Exit rather than serve on with fewer nodes (default 1)",
        [](Settings& s, Argument& a) { s.failures.policy.min_nodes = a.count(); }},
       {"--transfer-timeout", "SECONDS",
        "Give up a KV transfer after this long without a sign of life (default 10)",
        [](Settings& s, Argument& a) { s.failures.policy.transfer = a.number(1, 1e7); }},
       {"--max-restarts", "N", "Exit after this many restarts in a row (default 8)",
        [](Settings& s, Argument& a) { s.failures.policy.max_restarts = a.count(0); }},
       {"--max-replays", "N", "How many restarts one request may continue through (default 8)",
        [](Settings& s, Argument& a) { s.failures.policy.max_replays = a.count(0); }},
       {"--drain-timeout", "SECONDS", "How long open requests may take after SIGTERM (default 30)",
        [](Settings& s, Argument& a) { s.failures.drain_seconds = a.number(0, 1e7); }},
       {"--poison-freed-pages", "", "Fill freed KV pages with NaN, so that a stale use fails; slow",
        [](Settings& s, Argument& a) { s.layout.cache.poison = a.on(); }},
       {"--inject-fault", "FAULT",
        "Rehearse a failure, as in crash,rank=1,step=20; may be repeated", read_injection}}};
}

// vLLM takes one JSON list, and SGLang's router plain words.
void read_origins(Settings& s, Argument& a) {
  s.serve.allowed_origins = a.words;
  if (!a.text().starts_with('[')) return;
  s.serve.allowed_origins.clear();
  for (const Json& origin : parse_json(a.text(), a.name)) {
    if (!origin.is_string()) fail_input("{} is '{}': it must list strings", a.name, a.text());
    s.serve.allowed_origins.push_back(origin.get<std::string>());
  }
}

void read_prefill_addresses(Settings& s, Argument& a) {
  for (const std::string& word : a.words) {
    s.serve.prefill_addresses.push_back(Endpoint::parse(word).text());
  }
}

std::string adapter_list(std::string_view text, const Argument& a) {
  const std::vector<std::string_view> names = split_words(text, ", ");
  if (names.empty()) fail_input("{} names no adapter: write a list as in mlx5_0,mlx5_1", a.name);
  return join({names.begin(), names.end()}, ",");
}

void read_ib_devices(Settings& s, Argument& a) {
  constexpr int kMostGpusOfANode = 1024;
  const std::string text = a.text();
  IbDevices& devices = s.node.ib_devices = {};
  const bool is_file = text.ends_with(".json");
  if (!is_file && !text.starts_with('{')) {
    if (!text.empty()) devices.for_all = adapter_list(text, a);
    return;
  }
  const Json lists = is_file ? read_json_file(text) : parse_json(text, a.name);
  constexpr const char* kExample = R"({"0": "mlx5_0", "1": "mlx5_1,mlx5_2"})";
  if (!lists.is_object() || lists.empty()) fail_input("{} must be as in {}", a.name, kExample);
  for (const auto& [key, list] : lists.items()) {
    if (!list.is_string()) fail_input("each list of {} must be text, as in {}", a.name, kExample);
    const Argument number{.option = a.option, .name = "a key of " + a.name, .words = {key}};
    const auto gpu = static_cast<size_t>(number.integer(0, kMostGpusOfANode - 1));
    devices.by_gpu.resize(std::max(devices.by_gpu.size(), gpu + 1));
    devices.by_gpu[gpu] = adapter_list(list.get<std::string>(), a);
  }
}

OptionGroup server_options() {
  return {"Server",
          false,
          {{"--host", "ADDRESS", "The address to serve on (default 127.0.0.1)",
            [](Settings& s, Argument& a) { s.serve.host = a.text(); }},
           {"--port", "N", "The port: 30000, or 8000 in the other dialects; 0 takes a free one",
            [](Settings& s, Argument& a) { s.serve.port = static_cast<int>(a.integer(0, 65535)); }},
           {"--disaggregation-bootstrap-port", "N",
            "Where a prefill cell waits for decode cells (default 8998); 0 takes a free port",
            [](Settings& s, Argument& a) {
              s.serve.bootstrap_port = static_cast<int>(a.integer(0, 65535));
            }},
           {"--disaggregation-prefill-addrs", "HOST:PORT...",
            "The bootstrap ports that a request to a decode cell may name without lockstep route",
            read_prefill_addresses},
           {"--disaggregation-ib-device", "LIST",
            "The RDMA adapters for KV between cells, of which each GPU takes the nearest; or JSON, "
            "or a .json file, with a list for each GPU's number",
            read_ib_devices},
           {"--served-model-name", "NAME...",
            "The names that clients see; replies give the first (default: the model's path)",
            [](Settings& s, Argument& a) {
              s.serve.served_name = a.words.front();
              s.serve.served_aliases.assign(a.words.begin() + 1, a.words.end());
            }},
           {"--api-key", "KEY...",
            "The bearer token that every route but / and /health needs, or several of which any "
            "will do",
            read_api_keys},
           {"--admin-api-key", "KEY",
            "The bearer token that /flush_cache and /abort_request need, in place of --api-key",
            [](Settings& s, Argument& a) { s.serve.admin_api_key = a.text(); }},
           {"--allowed-origins --cors-allowed-origins", "ORIGIN...",
            "Web origins whose pages may call the server; * for any (default: none)", read_origins},
           {"--random-seed --seed", "N", "Seeds the requests that bring no seed", read_seed}}};
}

// vLLM's caps every request, where SGLang's is only a default for /generate.
void read_output_cap(Settings& s, Argument& a) {
  if (s.dialect == Dialect::kSglang) {
    return a.report(FlagStatus::kRefused, "only a cap is built: set SGLANG_MAX_NEW_TOKENS_LIMIT");
  }
  s.serve.requests.max_new_tokens = a.count();
}

OptionGroup request_options() {
  return {
      "Every request",
      false,
      {{"--default-chat-template-kwargs", "JSON",
        "Arguments for the chat template, unless the request gives them",
        [](Settings& s, Argument& a) { s.serve.requests.template_kwargs = a.json_object(); }},
       {"--allow-auto-truncate", "",
        "Cut the end of a prompt, and the output, to fit the context, instead of a 400",
        [](Settings& s, Argument& a) { s.serve.requests.auto_truncate = a.on(); }},
       {"--enable-force-include-usage --stream-response-default-include-usage", "",
        "End every stream with its usage",
        [](Settings& s, Argument& a) { s.serve.requests.include_usage = a.on(); }},
       {"--return-tokens-as-token-ids", "",
        "Logprobs name tokens by id, unless the request says otherwise",
        [](Settings& s, Argument& a) { s.serve.requests.tokens_as_ids = a.on(); }},
       {"--enable-return-routed-experts", "", "Let replies have the experts that each token chose",
        [](Settings& s, Argument& a) {
          const bool vllm = s.dialect == Dialect::kVllm;
          s.serve.requests.routed_experts = !a.on() ? ExpertReplies::kNone
                                            : vllm  ? ExpertReplies::kAsVllm
                                                    : ExpertReplies::kAsSglang;
        }},
       keyed(refused("--override-generation-config --preferred-sampling-params", "JSON",
                     "no such default is built; send it in each request")),
       {"--override-generation-config.temperature", "F", "The default, in place of the model's",
        [](Settings& s, Argument& a) { s.serve.sampling.temperature = a.number(0, 100); }},
       {"--override-generation-config.top-p", "F", "Likewise",
        [](Settings& s, Argument& a) { s.serve.sampling.top_p = a.number(1e-30, 1); }},
       {"--override-generation-config.top-k", "N", "Likewise",
        [](Settings& s, Argument& a) { s.serve.sampling.top_k = std::max(0, a.count(-1)); }},
       {"--override-generation-config.min-p", "F", "Likewise",
        [](Settings& s, Argument& a) { s.serve.sampling.min_p = a.number(0, 1); }},
       {"--override-generation-config.repetition-penalty", "F", "Likewise",
        [](Settings& s, Argument& a) {
          s.serve.sampling.repetition_penalty = a.number(0.01, 100);
        }},
       {"--override-generation-config.presence-penalty", "F", "Likewise",
        [](Settings& s, Argument& a) { s.serve.requests.presence_penalty = a.number(-2, 2); }},
       {"--override-generation-config.frequency-penalty", "F", "Likewise",
        [](Settings& s, Argument& a) { s.serve.requests.frequency_penalty = a.number(-2, 2); }},
       {"--override-generation-config.max-new-tokens", "N", "Caps every reply, as in vLLM",
        read_output_cap}}};
}

OptionGroup kv_event_options() {
  return {
      "KV events",
      false,
      {keyed(refused("--kv-events-config", "JSON", "no such key is built; remove it")),
       {"--kv-events-config.publisher", "zmq|null", "zmq publishes them, in SGLang's dialect",
        [](Settings& s, Argument& a) { s.serve.kv_events.publisher = a.one_of({"zmq", "null"}); }},
       {"--kv-events-config.enable-kv-cache-events", "", "Publishes them, in any dialect",
        [](Settings& s, Argument& a) { s.serve.kv_events.enable_kv_cache_events = a.on(); }},
       {"--kv-events-config.endpoint", "URL",
        "Of lane 0 (default tcp://*:5557); each further lane or replica takes the next port",
        [](Settings& s, Argument& a) { s.serve.kv_events.endpoint = a.text(); }},
       {"--kv-events-config.bind", "",
        "Listen there, or connect; by default it listens on a wildcard or an ipc:// path",
        [](Settings& s, Argument& a) { s.serve.kv_events.bind = a.on(); }},
       {"--kv-events-config.topic", "TEXT", "The first frame of each message (default: empty)",
        [](Settings& s, Argument& a) { s.serve.kv_events.topic = a.text(); }},
       {"--kv-events-config.replay-endpoint", "URL",
        "Where subscribers ask for batches that they have missed (default: nowhere)",
        [](Settings& s, Argument& a) { s.serve.kv_events.replay_endpoint = a.text(); }},
       {"--kv-events-config.buffer-steps", "N", "Batches kept for that (default 10000)",
        [](Settings& s, Argument& a) {
          s.serve.kv_events.buffer_steps = static_cast<int>(a.integer(0, 1 << 24));
        }},
       {"--kv-events-config.hwm", "N", "Batches that may wait for a subscriber (default 100000)",
        [](Settings& s, Argument& a) { s.serve.kv_events.hwm = a.count(); }},
       {"--kv-events-config.max-queue-size", "N",
        "Events that may wait to be published (default 100000)",
        [](Settings& s, Argument& a) { s.serve.kv_events.max_queue_size = a.count(); }}}};
}

}  // namespace

const Groups& common() {
  static const Groups groups = {node_options(),    model_options(),   cell_options(),
                                failure_options(), text_options(),    server_options(),
                                request_options(), kv_event_options()};
  return groups;
}

Option from_common(std::string_view main_name) {
  for (const OptionGroup& group : common()) {
    const auto found = std::ranges::find(group.options, main_name, &Option::main_name);
    if (found != group.options.end()) return *found;
  }
  abort_on_broken_invariant("the option is a common one", __FILE__, __LINE__);
}

OptionGroup group_of(std::string_view title, std::initializer_list<UnusedOptions> lists) {
  OptionGroup group{title};
  for (const UnusedOptions& list : lists) {
    for (const std::string_view entry : split_words(list.names, " \n")) {
      const size_t equals = entry.find('=');
      Option option{entry.substr(0, equals), "", list.why, nullptr, list.status};
      if (equals != std::string_view::npos) {
        option.harmless = entry.substr(equals + 1);
        option.value = option.harmless == "..." ? "[VALUE...]" : "VALUE";
      }
      group.options.push_back(option);
    }
  }
  return group;
}

}  // namespace lockstep::options
