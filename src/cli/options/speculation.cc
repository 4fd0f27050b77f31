// The three engines' flags for speculative decoding.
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

// Every dialect's names, since none means something else in another.
void read_method(Settings& s, Argument& a) {
  const std::string name = lower_case(a.text());
  const bool eagle_is_mtp = s.dialect == Dialect::kSglang;
  if (name == "ngram" || name == "ngram_gpu") {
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

// vLLM takes the checkpoint's MTP layer where no method is named.
void read_vllm_drafts(Settings& s, Argument& a) {
  read_drafts(s, a);
  if (flags_of(s).method == DraftMethod::kNone) flags_of(s).method = DraftMethod::kMtp;
}

void read_branches(Settings& s, Argument& a) {
  if (a.count(0) <= 1) return;
  flags_of(s).wants_tree = true;
  a.report(FlagStatus::kTranslated, "the tree runs as a chain");
}

std::string_view without_final_slashes(std::string_view path) {
  return path.substr(0, path.find_last_not_of('/') + 1);
}

void read_draft_model(Settings& s, Argument& a) {
  const std::string name = a.text();
  const bool is_own = without_final_slashes(name) == without_final_slashes(s.model.path);
  if (name == "ngram" || name == "[ngram]") {
    flags_of(s).method = DraftMethod::kNgram;
  } else if (!is_own && name != "null" && name != "None") {
    a.report(FlagStatus::kRefused, std::string(kTwoDrafters));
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
constexpr std::string_view kOwnModel = "Only the model itself; a separate draft model is refused";

std::vector<Option> sglang_speculation() {
  return {{"--speculative-algorithm", "NAME",
           "EAGLE or NEXTN for the checkpoint's MTP layer, DSPARK, or NGRAM", read_method},
          deferred({"--speculative-num-steps", "N",
                    "The most drafts a step with the MTP layer (default 3)", read_steps}),
          deferred({"--speculative-dspark-block-size", "N",
                    "The most drafts a step with DSpark (default: the checkpoint's block)",
                    read_block_size}),
          {"--speculative-num-draft-tokens", "N",
           "The tokens that a step verifies: one more than its drafts (for NGRAM, default 8)",
           [](Settings& s, Argument& a) {
             if (a.count(0) > 0) flags_of(s).tree_tokens = a.count();
           }},
          {"--speculative-eagle-topk --speculative-ngram-max-bfs-breadth", "N",
           "Branches of a tree of drafts. Any tree runs as a chain", read_branches},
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
      {"--speculative-config.method --spec-method", "NAME", "mtp, deepseek_mtp, dspark or ngram",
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
