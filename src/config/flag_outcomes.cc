#include "config/flag_outcomes.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "config/invocation.h"

namespace lockstep {
namespace {

struct Outcome {
  FlagStatus status;
  std::string note;
};

// `main_names` are separated by spaces.
bool is_one_of(const Argument& argument, std::string_view main_names) {
  return std::ranges::count(split_words(main_names, " "), argument.option->main_name()) > 0;
}

std::optional<Outcome> page_size_outcome(const Settings& settings, const ModelFacts& model,
                                         const Layout& layout) {
  const int32_t size = layout.limits.page_size;
  if (settings.layout.page_size.value_or(size) == size) return {};
  if (layout.device == Device::kCuda) {
    return Outcome{FlagStatus::kNoEffect,
                   fmt::format("on CUDA a page of this model holds {} tokens", size)};
  }
  return Outcome{FlagStatus::kTranslated,
                 fmt::format("a page holds {} tokens, since this model needs a multiple of {}",
                             size, model.page_multiple)};
}

std::optional<Outcome> speculation_outcome(const Argument& argument,
                                           const SpeculationSettings& flags,
                                           const Speculation& speculation) {
  if (flags.method == DraftMethod::kNone) {
    if (is_one_of(argument,
                  "--speculative-algorithm --speculative-config.method "
                  "--speculative-config.decoding-type")) {
      return {};
    }
    return Outcome{FlagStatus::kNoEffect, flags.method_is_named
                                              ? "the method of speculation is none"
                                              : "no method of speculation is named"};
  }
  if (!speculation.on()) return Outcome{FlagStatus::kNoEffect, "no drafts are asked for"};
  const std::string_view name = argument.option->main_name();
  const bool about_ngrams = name.find("ngram") != name.npos || name.find("lookup") != name.npos;
  if (about_ngrams && speculation.method != DraftMethod::kNgram) {
    return Outcome{FlagStatus::kNoEffect, "it is only for drafts from n-grams"};
  }
  const bool counts_drafts =
      is_one_of(argument,
                "--speculative-num-steps --speculative-dspark-block-size "
                "--speculative-config.num-speculative-tokens --speculative-config.max-draft-len");
  const bool differs = counts_drafts ? flags.drafts != speculation.depth
                                     : name == "--speculative-num-draft-tokens" &&
                                           flags.tree_tokens != speculation.depth + 1;
  if (!differs) return {};
  return Outcome{FlagStatus::kTranslated,
                 fmt::format("a step has at most {} draft(s)", speculation.depth)};
}

std::optional<Outcome> outcome_of(const Argument& argument, const Settings& settings,
                                  const ModelFacts& model, const Layout& layout) {
  if (is_one_of(argument, "--page-size --block-size --kv-cache-config.tokens-per-block")) {
    return page_size_outcome(settings, model, layout);
  }
  if (argument.option->main_name().starts_with("--speculative-") && !argument.option->keyed &&
      argument.option->apply != nullptr) {
    return speculation_outcome(argument, settings.layout.speculation, layout.speculation);
  }
  if (model.experts == 0 && is_one_of(argument,
                                      "--ep-size --enable-ep-moe --enable-expert-parallel "
                                      "--moe-expert-parallel-size")) {
    return Outcome{FlagStatus::kNoEffect, "the model has no experts"};
  }
  if (layout.graph_buckets.empty() &&
      is_one_of(argument,
                "--cuda-graph-bs --cuda-graph-max-bs --cudagraph-capture-sizes "
                "--max-cudagraph-capture-size --cuda-graph-config.batch-sizes "
                "--cuda-graph-config.max-batch-size")) {
    return Outcome{FlagStatus::kNoEffect, "this cell captures no graphs"};
  }
  return {};
}

}  // namespace

bool correct_status(Argument& argument, const Settings& settings, const ModelFacts& model,
                    const Layout& layout) {
  if (argument.status != FlagStatus::kHonoured) return false;
  std::optional<Outcome> outcome = outcome_of(argument, settings, model, layout);
  if (outcome) argument.report(outcome->status, std::move(outcome->note));
  return outcome.has_value();
}

std::string describe_status(const Argument& argument) {
  if (argument.status == FlagStatus::kNoEffect) {
    return fmt::format("{} has no effect: {}", argument.name, argument.note);
  }
  return fmt::format("{} {} is translated: {}", argument.name, shown_value(argument),
                     argument.note);
}

}  // namespace lockstep
