#include "launch/launch.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <exception>
#include <random>
#include <thread>

#include "backend/backend.h"
#include "base/crypto.h"
#include "base/soft_limits.h"
#include "cluster/download_reporter.h"
#include "cluster/facts.h"
#include "cluster/follower.h"
#include "config/balancing.h"
#include "config/flag_outcomes.h"
#include "config/peer_choice.h"
#include "config/resolve.h"
#include "launch/membership.h"
#include "model/checkpoint.h"
#include "model/hub.h"
#include "model/weight_digest.h"
#include "text/text_model.h"

namespace lockstep {
namespace {

// Returns the folder. The other nodes hear of a download while it runs.
std::string find_or_download(const std::string& name, const std::string& revision, ModelFiles files,
                             const Membership& membership, int nodes) {
  DownloadReporter reporter(membership, nodes);
  std::string folder =
      resolve_model(name, revision, files,
                    {.on_progress = std::bind_front(&DownloadReporter::update, &reporter)});
  reporter.finish();
  return folder;
}

// Finds the model and checks this node's copy of it, which the other nodes' must match.
ModelSource open_model(const ModelSettings& flags, bool with_tokenizer, Membership& membership,
                       int nodes) {
  const ModelFiles files{.weights = !flags.dummy_weights, .tokenizer = with_tokenizer};
  const std::string folder = find_or_download(flags.path, flags.revision, files, membership, nodes);
  membership.spec.model_folder = folder;
  ModelSource source = read_model_source(folder, flags.override_args);
  source.quantization_flag = flags.quantization;
  const Model understood(source);  // An unknown architecture explains more than its tensors would.
  std::optional<Checkpoint> checkpoint;
  if (!flags.dummy_weights) {
    source.stored_dtype = checkpoint.emplace(folder).matrix_dtype();
    source.stored_elements = checkpoint->stored_elements();
    source.lacks_input_scales = checkpoint->lacks_input_scales();
    if (understood.facts().tied_head) source.tied_tensors = checkpoint->tied_tensors();
    if (source.tied_tensors == TiedTensors::kDifferent) {
      log::warning(
          "config.json sets tie_word_embeddings, but the checkpoint has a head that differs from "
          "its embedding: both are used, as in transformers");
    }
    checkpoint->check(Model(source));
  }
  if (!membership.leader) return source;

  std::vector<NamedSetting>& facts = membership.facts;
  for (const char* name :
       {"config.json", "tokenizer.json", "tiktoken.model", "tokenizer_config.json"}) {
    facts.push_back(file_fact(folder, name));
  }
  if (!checkpoint) return source;
  for (NamedSetting& fact : weight_facts(folder)) facts.push_back(std::move(fact));
  facts.push_back({"the digest of the weight files' headers",
                   fmt::format("{:016x}", checkpoint->fingerprint())});
  return source;
}

// If `prepare` fails, the other nodes would otherwise wait for this one, and never learn why.
void prepare_or_tell(const Membership& membership, int nodes,
                     const std::function<void()>& prepare) {
  try {
    prepare();
  } catch (const CellRefused& refusal) {
    throw Error(refusal.kind, refusal.what());
  } catch (const Error& error) {
    if (membership.leader) report_absence(membership, nodes, {error.kind(), error.what()});
    throw;
  }
}

const std::string& tokenizer_of(const ModelSettings& flags) {
  return flags.tokenizer_path.empty() ? flags.path : flags.tokenizer_path;
}

SamplingDefaults sampling_defaults(const ServeSettings& flags, const ModelFacts& facts) {
  SamplingDefaults defaults = flags.sampling;
  const auto inherit = [&](auto member) {
    if (flags.model_sampling && !(defaults.*member)) defaults.*member = facts.sampling.*member;
  };
  inherit(&SamplingDefaults::temperature);
  inherit(&SamplingDefaults::top_k);
  inherit(&SamplingDefaults::top_p);
  inherit(&SamplingDefaults::min_p);
  inherit(&SamplingDefaults::repetition_penalty);
  return defaults;
}

}  // namespace

// Opening the pipe anew changes nothing for the other processes that write to it.
void never_wait_for_log() {
  constexpr int kPipeBytes = 1 << 20;
  if (fcntl(STDERR_FILENO, F_GETPIPE_SZ) < 0) return;
  const UniqueFd own(open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_CLOEXEC));
  if (!own.valid()) return;
  fcntl(own.get(), F_SETPIPE_SZ, kPipeBytes);
  dup2(own.get(), STDERR_FILENO);
}

Device default_device() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const bool hidden = visible != nullptr && (visible[0] == '\0' || visible[0] == '-');
  const bool present = access("/dev/nvidiactl", F_OK) == 0 || access("/dev/dxg", F_OK) == 0;
  return built_with_cuda() && present && !hidden ? Device::kCuda : Device::kCpu;
}

bool follow_if_not_leader(const Invocation& invocation, std::function<void()> on_ready) {
  raise_soft_limits();
  never_wait_for_log();
  const NodeSettings node = resolve_node(invocation.settings);
  if (node.rank == 0) return false;
  Membership membership = membership_of(invocation);
  prepare_or_tell(membership, node.count,
                  [&] { open_model(invocation.settings.model, false, membership, node.count); });
  membership.on_ready = std::move(on_ready);
  run_follower(std::move(membership));
  return true;
}

PreparedCell prepare_cell(const Invocation& invocation) {
  const Settings& settings = invocation.settings;
  const ModelSettings& flags = settings.model;
  PreparedCell prepared{.membership = membership_of(invocation),
                        .budget = resolve_budget(settings)};
  CellSpec& cell = prepared.cell;
  for (const std::string& text : settings.failures.injections) {
    cell.injections.push_back(parse_injection(text));
  }
  const bool same_tokenizer = flags.tokenizer_path.empty() && flags.tokenizer_revision.empty();
  const int nodes = resolve_node(settings).count;
  Membership& membership = prepared.membership;
  prepare_or_tell(membership, nodes, [&] {
    cell.model = open_model(flags, !flags.skip_tokenizer && same_tokenizer, membership, nodes);
    if (!flags.dummy_weights) cell.weights.digest = weight_digest(membership.spec.model_folder);
    prepared.text_folder = flags.skip_tokenizer || same_tokenizer
                               ? membership.spec.model_folder
                               : find_or_download(tokenizer_of(flags), flags.tokenizer_revision,
                                                  {.weights = false}, membership, nodes);
  });
  prepared.facts = Model(cell.model).facts();
  cell.layout = resolve_layout(settings, Model(cell.model), default_device());
  if (cell.layout.speculation.has_draft_layer() && !flags.dummy_weights) {
    Checkpoint(membership.spec.model_folder).check_draft_layer(prepared.facts);
  }
  cell.placement = resolve_placement(settings.layout.balancing, prepared.facts, cell.layout);
  cell.ticket_key = random_bytes(32);
  cell.dummy_weights = flags.dummy_weights;
  cell.float32 = settings.layout.float32;
  cell.share_gpus = settings.layout.share_gpus;
  cell.policy = settings.failures.policy;
  // Timings that span a restart would mean nothing.
  if (settings.command == Command::kBench) cell.policy.max_restarts = 0;
  const Layout& layout = cell.layout;
  if (settings.command == Command::kServe) membership.identity = identity_of(cell);
  membership.weight_version = settings.serve.weight_version.value_or(kDefaultWeightVersion);
  membership.bootstrap = {settings.serve.host,
                          static_cast<uint16_t>(settings.serve.bootstrap_port)};
  if (layout.ranks_of_node(0).size() > kMostLocalRanks) {
    fail_input("{} ranks are too many for one node, which holds at most {}: raise --nnodes",
               layout.ranks_of_node(0).size(), kMostLocalRanks);
  }
  for (Argument argument : invocation.arguments) {
    if (correct_status(argument, settings, prepared.facts, layout)) {
      log::info("{}", describe_status(argument));
    }
  }
  log::info("{} ({}, {} layers{}) on {}", flags.path, prepared.facts.family, prepared.facts.layers,
            flags.dummy_weights ? ", random weights" : "", describe(layout));
  for (const std::string& note : describe_paths(settings.layout, prepared.facts, layout)) {
    log::info("{}", note);
  }
  return prepared;
}

TextOptions text_options(const ModelSettings& flags) {
  return {flags.chat_template, flags.reasoning_parser, flags.tool_call_parser};
}

ServedModel load_served_model(const Settings& settings, const PreparedCell& prepared) {
  const ModelSettings& flags = settings.model;
  ServedModel model{
      .name = settings.serve.served_name.empty() ? flags.path : settings.serve.served_name,
      .aliases = settings.serve.served_aliases,
      .path = flags.path,
      .tokenizer_path = tokenizer_of(flags),
      .eos_tokens = prepared.facts.end_tokens,
      .sampling = sampling_defaults(settings.serve, prepared.facts),
      .requests = settings.serve.requests,
      .random_seed = settings.serve.random_seed.value_or(std::random_device()())};
  if (flags.skip_tokenizer) return model;
  model.text = std::make_shared<const TextModel>(prepared.text_folder, text_options(flags));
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
  return engine.state() != CellState::kFailed && engine.state() != CellState::kDraining;
}

}  // namespace lockstep
