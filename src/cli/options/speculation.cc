// The three engines' flags for speculative decoding.
#include <algorithm>

#include "cli/options/reasons.h"
#include "cli/options/tables.h"

namespace lockstep::options {
namespace {

constexpr int kLongestNgram = 1024;
constexpr std::string_view kTwoDrafters =
    "drafts come from the checkpoint's own MTP layer or DSpark, or from n-grams; ask for one of "
    "those";
constexpr std::string_view kExactOnly =
    "a draft is accepted only if it equals the sampled token; remove it";
constexpr std::string_view kUnknownKey =
    "it is misspelt, or belongs to a kind of speculative decoding that is not built";

SpeculationSettings& flags_of(Settings& s) {
  return s.layout.speculation;
}

bool is_ngram(std::string_view name) {
  return name == "ngram" || name == "[ngram]" || name == "ngram_gpu";
}

// Every dialect's names, since none means something else in another.
void read_method(Settings& s, Argument& a) {
  const std::string name = lower_case(a.text());
  const bool eagle_is_mtp = s.dialect == Dialect::kSglang;
  flags_of(s).method_is_named = true;
  if (is_ngram(name)) {
    flags_of(s).method = DraftMethod::kNgram;
  } else if (name == "mtp" || name.ends_with("_mtp") || name == "nextn" ||
             (name == "eagle" && eagle_is_mtp)) {
    flags_of(s).method = DraftMethod::kMtp;
  } else if (name == "dspark") {
    flags_of(s).method = DraftMethod::kDspark;
  } else if (name.empty() || name == "none" || name == "null") {
    flags_of(s).method = DraftMethod::kNone;
  } else {
    a.report(FlagStatus::kRefused, std::string(kTwoDrafters));
  }
}

void read_drafts(Settings& s, Argument& a) {
  flags_of(s).drafts = a.count(0);
}

// As in SGLang, whose commands for DSpark may give it as 1.
void read_steps(Settings& s, Argument& a) {
  if (flags_of(s).method != DraftMethod::kDspark) return read_drafts(s, a);
  a.count(0);
  a.report(FlagStatus::kNoEffect, "DSpark drafts a whole block in one step");
}

void read_block_size(Settings& s, Argument& a) {
  if (flags_of(s).method == DraftMethod::kDspark) return read_drafts(s, a);
  a.count(0);
  a.report(FlagStatus::kNoEffect, "it is only for --speculative-algorithm DSPARK");
}

// Earlier releases of vLLM take the checkpoint's MTP layer where no method is named.
void read_vllm_drafts(Settings& s, Argument& a) {
  read_drafts(s, a);
  if (!flags_of(s).method_is_named) flags_of(s).method = DraftMethod::kMtp;
}

void read_branches(Settings& s, Argument& a) {
  if (a.count(0) <= 1) return;
  flags_of(s).wants_tree = true;
  a.report(FlagStatus::kTranslated, "the tree runs as a chain");
}

std::string_view without_final_slashes(std::string_view path) {
  return path.substr(0, path.find_last_not_of('/') + 1);
}

// In vLLM the draft model implies the method, and "ngram" is a name for one.
void read_draft_model(Settings& s, Argument& a) {
  SpeculationSettings& flags = flags_of(s);
  const std::string name = a.text();
  if (name.empty() || name == "null" || name == "None") {
    return a.report(FlagStatus::kNoEffect, "that value leaves the default");
  }
  const bool vllm = s.dialect == Dialect::kVllm;
  const bool ngram = vllm && is_ngram(name);
  if (!ngram && without_final_slashes(name) != without_final_slashes(s.model.path)) {
    return a.report(FlagStatus::kRefused, std::string(kTwoDrafters));
  }
  if (vllm && !flags.method_is_named) {
    flags.method = ngram ? DraftMethod::kNgram : DraftMethod::kMtp;
  } else if (ngram && flags.method != DraftMethod::kNgram) {
    a.report(FlagStatus::kRefused, "it asks for n-grams, and the method does not; remove one");
  } else if (!ngram && flags.method == DraftMethod::kNgram) {
    a.report(FlagStatus::kNoEffect, "n-grams need no draft model");
  }
}

void read_shortest(Settings& s, Argument& a) {
  flags_of(s).shortest_match = static_cast<int>(a.integer(1, kLongestNgram));
}

void read_longest(Settings& s, Argument& a) {
  flags_of(s).longest_match = static_cast<int>(a.integer(1, kLongestNgram));
}

void read_threshold(Settings& /*s*/, Argument& a) {
  if (a.number(0, 1) < 1) a.report(FlagStatus::kRefused, std::string(kExactOnly));
}

void read_rejection_method(Settings& /*s*/, Argument& a) {
  if (lower_case(a.text()) != "synthetic") {
    return a.report(FlagStatus::kNoEffect, "acceptance is exact whatever the method");
  }
  a.report(FlagStatus::kRefused, "only lockstep bench simulates, with --simulated-acceptance");
}

void read_relaxed(Settings& /*s*/, Argument& a) {
  if (a.on()) a.report(FlagStatus::kRefused, std::string(kExactOnly));
}

constexpr std::string_view kMostDrafts = "The most drafts a step (default 3, or 7 from n-grams)";
constexpr std::string_view kShortest = "The fewest tokens that an n-gram must match (default 2)";
constexpr std::string_view kLongest = "The most tokens that matches are compared by (default 16)";
constexpr std::string_view kBranches = "Branches of a tree of drafts. Any tree runs as a chain";
constexpr std::string_view kOwnModel = "Only the model itself; a separate draft model is refused";

std::vector<Option> sglang_speculation() {
  return {{"--speculative-algorithm", "NAME",
           "EAGLE or NEXTN for the checkpoint's MTP layer, DSPARK, NGRAM or NONE", read_method},
          deferred({"--speculative-num-steps", "N",
                    "The most drafts a step with the MTP layer (default 3)", read_steps}),
          deferred({"--speculative-dspark-block-size", "N",
                    "The most drafts a step with DSpark (default: the checkpoint's block)",
                    read_block_size}),
          {"--speculative-num-draft-tokens", "N",
           "The tokens that a step verifies: one more than its drafts (for NGRAM, default 8)",
           [](Settings& s, Argument& a) { flags_of(s).tree_tokens = std::max(a.count(0), 1); }},
          {"--speculative-eagle-topk", "N", kBranches, read_branches},
          {"--speculative-ngram-max-bfs-breadth", "N", kBranches, read_branches},
          {"--speculative-ngram-min-match-window-size", "N", kShortest, read_shortest},
          {"--speculative-ngram-max-trie-depth --speculative-ngram-max-match-window-size", "N",
           kLongest, read_longest},
          {"--speculative-accept-threshold-single --speculative-accept-threshold-acc", "F",
           "Only 1, since less would change replies", read_threshold},
          deferred({"--speculative-draft-model-path --speculative-draft-model", "MODEL", kOwnModel,
                    read_draft_model})};
}

std::vector<Option> vllm_speculation() {
  return {
      {"--speculative-config.method --spec-method", "NAME",
       "mtp, deepseek_mtp, dspark, ngram or none. Without it, a number of drafts means mtp",
       read_method},
      {"--speculative-config.num-speculative-tokens --spec-tokens --num-speculative-tokens", "N",
       kMostDrafts, read_vllm_drafts},
      {"--speculative-config.prompt-lookup-min", "N", kShortest, read_shortest},
      {"--speculative-config.prompt-lookup-max", "N", kLongest, read_longest},
      {"--speculative-config.speculative-token-tree", "TREE", "Any tree runs as a chain",
       [](Settings& s, Argument& /*a*/) { flags_of(s).wants_tree = true; }},
      {"--speculative-config.rejection-sample-method", "NAME", "Any but synthetic",
       read_rejection_method},
      deferred({"--speculative-config.model --spec-model --speculative-model", "MODEL", kOwnModel,
                read_draft_model}),
      no_effect("--speculative-config.draft-tensor-parallel-size --speculative-config.quantization "
                "--speculative-config.max-model-len --speculative-config.revision "
                "--speculative-config.enforce-eager --speculative-config.attention-backend "
                "--speculative-config.moe-backend --speculative-config.draft-sample-method "
                "--speculative-config.disable-padded-drafter-batch "
                "--speculative-config.use-local-argmax-reduction "
                "--speculative-config.disable-by-batch-size "
                "--speculative-config.enable-adaptive-verification "
                "--speculative-config.num-speculative-tokens-per-batch-size",
                "VALUE", kOwnDrafting),
      keyed(refused("--speculative-config -sc", "JSON", kUnknownKey))};
}

std::vector<Option> trtllm_speculation() {
  return {
      {"--speculative-config.decoding-type", "NAME", "MTP or NGram", read_method},
      {"--speculative-config.max-draft-len --speculative-config.num-nextn-predict-layers", "N",
       kMostDrafts, read_drafts},
      {"--speculative-config.max-matching-ngram-size", "N", kLongest, read_longest},
      {"--speculative-config.use-relaxed-acceptance-for-thinking", "",
       "Only off, since it would change replies", read_relaxed},
      deferred({"--speculative-config.speculative-model --speculative-config.speculative-model-dir",
                "MODEL", kOwnModel, read_draft_model}),
      no_effect("--speculative-config.use-mtp-vanilla --speculative-config.mtp-eagle-one-model "
                "--speculative-config.allow-advanced-sampling --speculative-config.relaxed-topk "
                "--speculative-config.relaxed-delta --speculative-config.max-concurrency "
                "--speculative-config.draft-len-schedule --speculative-config.is-keep-all "
                "--speculative-config.is-use-oldest --speculative-config.is-public-pool",
                "VALUE", kOwnDrafting),
      keyed(refused("--speculative-config", "JSON", kUnknownKey))};
}

}  // namespace

OptionGroup speculation_options(Dialect dialect) {
  OptionGroup group{"Speculative decoding", true,
                    dialect == Dialect::kSglang ? sglang_speculation()
                    : dialect == Dialect::kVllm ? vllm_speculation()
                                                : trtllm_speculation()};
  group.options.push_back({"--speculative-fixed-depth", "",
                           "Always drafts as many tokens as fit, even where fewer would be faster",
                           [](Settings& s, Argument& a) { flags_of(s).fixed_depth = a.on(); }});
  return group;
}

}  // namespace lockstep::options
