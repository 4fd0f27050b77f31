#include "launch/serve.h"

#include <array>

#include "api/kv_event_publisher.h"
#include "api/server.h"
#include "config/resolve.h"
#include "config/smaller_layout.h"
#include "launch/launch.h"
#include "launch/replacement.h"
#include "launch/version.h"
#include "router/link_server.h"
#include "sched/batch_log.h"

namespace lockstep {
namespace {

std::vector<LaunchArgument> launch_arguments(const Settings& settings, const PreparedCell& prepared,
                                             const ServedModel& model, int port,
                                             const CellIdentity& identity) {
  constexpr std::array kModes = {"null", "prefill", "decode"};
  const Layout& layout = prepared.cell.layout;
  const auto integer = [](int64_t value) { return value; };
  return {{"model_path", model.path},
          {"tokenizer_path", model.tokenizer_path},
          {"served_model_name", model.name},
          {"skip_tokenizer_init", settings.model.skip_tokenizer},
          {"load_format", std::string(settings.model.dummy_weights ? "dummy" : "auto")},
          {"host", settings.serve.host},
          {"port", integer(port)},
          {"device", std::string(layout.device == Device::kCuda ? "cuda" : "cpu")},
          {"dtype", std::string(settings.layout.float32 ? "float32" : "bfloat16")},
          {"kv_cache_dtype", std::string(name_of(layout.cache_dtype))},
          {"nnodes", integer(layout.nodes)},
          {"tp_size", integer(layout.stage_width())},
          {"dp_size", integer(layout.lanes)},
          {"ep_size", integer(layout.expert_sets)},
          {"pp_size", integer(layout.stages())},
          {"enable_dp_attention", layout.lanes > 1},
          {"context_length", integer(layout.limits.context_length)},
          {"page_size", integer(layout.limits.page_size)},
          {"max_running_requests", integer(layout.limits.max_running) * layout.lanes},
          {"chunked_prefill_size", integer(layout.limits.max_prompt_tokens) * layout.lanes},
          {"mem_fraction_static", prepared.budget.memory_fraction},
          {"disable_cuda_graph", layout.graph_buckets.empty()},
          {"disaggregation_mode", std::string(kModes.at(static_cast<size_t>(identity.role)))},
          {"disaggregation_bootstrap_port", integer(identity.bootstrap_port)}};
}

StepObserver batch_logger(const Layout& layout, const ServeSettings& flags) {
  return {.on_plan = [batches = BatchLog(layout.lanes, flags.decode_log_interval)](
                         const StepPlan& plan, const Scheduler& scheduler) mutable {
    const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
    for (const std::string& line : batches.lines_for(plan, scheduler, now.count())) {
      log::write(log::Level::kInfo, line);
    }
  }};
}

bool publishes_kv_events(const Settings& settings) {
  const KvEventsConfig& config = settings.serve.kv_events;
  if (config.enable_kv_cache_events) return config.publisher != "null";
  return config.publisher == "zmq" && settings.dialect != Dialect::kVllm;
}

}  // namespace

int serve(const Invocation& invocation, const ServeHooks& hooks) {
  const Settings& settings = invocation.settings;
  std::optional<KvEventPublisher> kv_events;
  std::optional<Leader> leader;  // Declared early, since the server must stop before it goes.
  Server server(settings.serve.host, resolve_port(settings));
  if (hooks.on_port) hooks.on_port(server.port());
  const PreparedCell prepared = prepare_cell(invocation);
  ServedModel model = load_served_model(settings, prepared);

  const Layout& layout = prepared.cell.layout;
  const auto announce = [&](const Startup& /*startup*/) {
    if (hooks.on_ready) hooks.on_ready();
    // Whoever waits for "ready at" in a shared log wants the router's address.
    log::info("{} {}", invocation.name.empty() ? "ready at" : "this cell is ready, on",
              server.url());
  };
  LeaderHooks leader_hooks{announce, batch_logger(layout, settings.serve)};
  leader_hooks.smaller_shape = [settings, layout, whole = Model(prepared.cell.model)](
                                   int nodes, const DeviceReport& device) {
    return resolve_smaller_shape(settings, whole, layout, nodes, device);
  };
  if (publishes_kv_events(settings)) {
    leader_hooks.steps.on_kv_event = [&](KvEvent event) { kv_events->publish(std::move(event)); };
  }
  leader.emplace(prepared.cell, prepared.membership, prepared.budget, leader_hooks);
  if (leader_hooks.steps.on_kv_event) {  // Its threads must come after the leader.
    kv_events.emplace(settings.serve.kv_events, layout.lanes,
                      settings.dialect == Dialect::kVllm ? "CPU" : "CPU_PINNED");
  }
  ServerOptions options{
      .api_key = settings.serve.api_key,
      .other_api_keys = settings.serve.other_api_keys,
      .admin_api_key = settings.serve.admin_api_key,
      .trusts_network = settings.serve.trusts_network,
      .allowed_origins = settings.serve.allowed_origins,
      .metric_names =
          settings.dialect == Dialect::kVllm ? MetricNames::kVllm : MetricNames::kSglang,
      .takes_kv_source = layout.role == CellRole::kDecode,
      .version = version(),
      .arguments = launch_arguments(settings, prepared, model, server.port(), leader->identity())};
  if (settings.serve.max_queued) {
    options.max_open_sequences =
        *settings.serve.max_queued + int64_t{layout.limits.max_running} * layout.lanes;
  }
  options.inspect_checkpoint = [cell = prepared.cell, &settings](const std::string& folder) {
    return inspect_replacement(folder, cell.model, settings.model.override_args,
                               cell.layout.speculation.has_draft_layer());
  };
  router::LinkServer links;
  options.accept_link = links.socket_sink();
  const auto front_config =
      router::FrontConfig::of(model, prepared.text_folder, text_options(settings.model), options);
  server.start(leader->mailbox(), std::move(model), std::move(options));
  const Membership& membership = prepared.membership;
  links.start(
      server.front(),
      {membership.build, leader->identity(), membership.credentials, membership.prefill_cells},
      front_config);
  if (invocation.name.empty()) log::info("listening on {}", server.url());
  leader->run();
  log::info("stopped");
  return 0;
}

}  // namespace lockstep
