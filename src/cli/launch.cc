#include "cli/launch.h"

#include <sys/resource.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <random>
#include <thread>

#include "backend/backend.h"
#include "cli/option_index.h"
#include "cli/resolve.h"
#include "cluster/follower.h"
#include "model/checkpoint.h"
#include "model/hub.h"
#include "text/text_model.h"

namespace lockstep {
namespace {

constexpr int kVllmLeaderPort = 29501;
constexpr int kMostLocalRanks = 256;

Milliseconds from_seconds(double seconds) {
  return Milliseconds(static_cast<int64_t>(seconds * 1000));
}

Endpoint leader_endpoint(const Settings& settings, const NodeSettings& node) {
  if (node.leader.empty()) {
    fail_input(
        "a cell of {} nodes needs node 0's address: give every node {}", node.count,
        settings.dialect == Dialect::kVllm ? "--master-addr HOST" : "--dist-init-addr HOST:PORT");
  }
  const bool host_alone = node.leader_port || (settings.dialect == Dialect::kVllm &&
                                               node.leader.find(':') == std::string::npos);
  if (!host_alone) return Endpoint::parse(node.leader);
  const auto port = static_cast<uint16_t>(node.leader_port.value_or(kVllmLeaderPort));
  return Endpoint::parse(Endpoint{node.leader, port}.text());
}

Membership membership_of(const Invocation& invocation) {
  const Settings& settings = invocation.settings;
  const NodeSettings node = resolve_node(settings);
  Membership membership{
      .node = node.rank,
      .join_timeout = from_seconds(node.join_seconds),
      .facts = {{"the version of lockstep", version()},
                {"the command", std::string(name_of(settings.command))},
                {"--dialect", std::string(name_of(settings.dialect))}},
      .spec = {.threads = node.threads, .first_gpu = node.first_gpu, .log_level = node.log_level}};
  if (node.count > 1) membership.leader = leader_endpoint(settings, node);
  for (auto& [name, value] : invocation.cell_wide_values()) {
    membership.facts.push_back({std::move(name), std::move(value)});
  }
  return membership;
}

// Finds the model and checks this node's copy of it, which the other nodes' must match.
ModelSource open_model(const ModelSettings& flags, bool with_tokenizer, Membership& membership) {
  const std::string folder = resolve_model(
      flags.path, flags.revision, {.weights = !flags.dummy_weights, .tokenizer = with_tokenizer});
  membership.spec.model_folder = folder;
  const auto digest = [](uint64_t hash) { return fmt::format("{:016x}", hash); };
  membership.facts.push_back(
      {"the digest of config.json", digest(hash_bytes(read_model_source(folder).config))});
  ModelSource source = read_model_source(folder, flags.override_args);
  const Model understood(source);  // An unknown architecture explains more than its tensors would.
  if (flags.dummy_weights) return source;
  const Checkpoint checkpoint(folder);
  source.stored_dtype = checkpoint.matrix_dtype();
  checkpoint.check(Model(source));
  membership.facts.push_back(
      {"the digest of the weight files' headers", digest(checkpoint.fingerprint())});
  return source;
}

// Each rank and each client costs descriptors, and the usual soft limit is 1024.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

std::string version() {
  return LOCKSTEP_VERSION;
}

Device default_device() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool hidden = visible != nullptr && (visible[0] == '\0' || visible[0] == '-');
  const bool present = access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
  return built_with_cuda() && present && !hidden ? Device::kCuda : Device::kCpu;
}

bool follow_if_not_leader(const Invocation& invocation) {
  raise_descriptor_limit();
  Membership membership = membership_of(invocation);
  if (membership.node == 0) return false;
  try {
    open_model(invocation.settings.model, false, membership);
  } catch (const Error& error) {
    report_absence(membership, error.what());
    throw;
  }
  run_follower(std::move(membership));
  return true;
}

PreparedCell prepare_cell(const Invocation& invocation) {
  const Settings& settings = invocation.settings;
  const ModelSettings& flags = settings.model;
  PreparedCell prepared{.membership = membership_of(invocation),
                        .budget = resolve_budget(settings)};
  CellSpec& cell = prepared.cell;
  cell.model =
      open_model(flags, !flags.skip_tokenizer && flags.tokenizer_path.empty(), prepared.membership);
  prepared.facts = Model(cell.model).facts();
  cell.layout = resolve_layout(settings, prepared.facts, default_device());
  cell.dummy_weights = flags.dummy_weights;
  cell.watchdog_ms = from_seconds(settings.node.watchdog_seconds).count();
  const Layout& layout = cell.layout;
  if (layout.ranks_of_node(0).size() > kMostLocalRanks) {
    fail_input("{} ranks are too many for one node, which holds at most {}: raise --nnodes",
               layout.ranks_of_node(0).size(), kMostLocalRanks);
  }
  if (settings.layout.page_size.value_or(layout.limits.page_size) != layout.limits.page_size) {
    log::info("a page size of {} has no effect: on CUDA a page holds {} tokens",
              *settings.layout.page_size, layout.limits.page_size);
  }
  log::info("{} ({}, {} layers{}) on {}", flags.path, prepared.facts.family, prepared.facts.layers,
            flags.dummy_weights ? ", random weights" : "", describe(layout));
  return prepared;
}

ServedModel load_served_model(const Settings& settings, const PreparedCell& prepared) {
  const ModelSettings& flags = settings.model;
  ServedModel model{
      .name = settings.serve.served_name.empty() ? flags.path : settings.serve.served_name,
      .path = flags.path,
      .tokenizer_path = flags.tokenizer_path.empty() ? flags.path : flags.tokenizer_path,
      .eos_tokens = prepared.facts.end_tokens,
      .sampling = prepared.facts.sampling,
      .random_seed = settings.serve.random_seed.value_or(std::random_device()())};
  if (flags.skip_tokenizer) return model;
  const std::string folder = flags.tokenizer_path.empty()
                                 ? prepared.membership.spec.model_folder
                                 : resolve_model(flags.tokenizer_path, "", {.weights = false});
  model.text = std::make_shared<const TextModel>(
      folder, TextOptions{flags.chat_template, flags.reasoning_parser, flags.tool_call_parser});
  for (const Token token : model.text->info().stop_tokens) {
    const bool known = std::count(model.eos_tokens.begin(), model.eos_tokens.end(), token) > 0;
    if (!known && token < prepared.facts.vocab_size) model.eos_tokens.push_back(token);
  }
  return model;
}

void run_with_client(Leader& leader, const std::function<void()>& client) {
  std::exception_ptr failure;
  {
    // When run() ends it has failed every request, so the client ends too.
    const std::jthread thread([&] {
      try {
        client();
      } catch (...) {
        failure = std::current_exception();
      }
      leader.mailbox().request_stop();
    });
    leader.run();
  }
  if (failure) std::rethrow_exception(failure);
}

bool wait_until_ready(const Engine& engine) {
  while (engine.state() == CellState::kStarting) std::this_thread::sleep_for(Milliseconds(10));
  return engine.state() == CellState::kReady;
}

}  // namespace lockstep
