#include "cli/options/tables.h"

// The second spellings, and the flags without effect, are those of SGLang's router.
namespace lockstep::options {
namespace {

template <CellRole kRole>
void read_cells(Settings& s, Argument& a) {
  for (const std::string& word : a.words) {
    const bool is_port =
        word == "none" || word.find_first_not_of("0123456789") == std::string::npos;
    if (kRole == CellRole::kPrefill && is_port && &word != &a.words.front()) {
      a.report(FlagStatus::kTranslated, "a prefill cell tells the router its bootstrap port");
    } else {
      s.route.cells.emplace_back(kRole, word);
    }
  }
}

void read_policy(Settings& s, Argument& a) {
  s.route.policy.by_prefix =
      a.one_of({"cache_aware", "round_robin", "power_of_two", "random"}) == "cache_aware";
  if (!s.route.policy.by_prefix) {
    a.report(FlagStatus::kTranslated,
             "a request goes to the least loaded cell, in turn among equals");
  }
}

OptionGroup target_options() {
  return {
      "Cells",
      false,
      {{"--worker --worker-urls", "URL...", "Replicas, each a lockstep serve; may be repeated",
        read_cells<CellRole::kWhole>},
       {"--prefill", "URL...", "Cells with --disaggregation-mode prefill; may be repeated",
        read_cells<CellRole::kPrefill>},
       {"--decode", "URL...", "Cells with --disaggregation-mode decode; may be repeated",
        read_cells<CellRole::kDecode>},
       {"--worker-api-key", "KEY", "The cells' --api-key (default: the router's own)",
        [](Settings& s, Argument& a) { s.route.worker_api_key = a.text(); }},
       {"--policy", "NAME",
        "cache_aware (default); round_robin, random and power_of_two go by load", read_policy},
       {"--cache-threshold", "F",
        "The share of a prompt that a cell must hold to attract it (default 0.3)",
        [](Settings& s, Argument& a) { s.route.policy.cache_threshold = a.number(0, 1); }},
       {"--balance-abs-threshold", "N",
        "A cell with over this many more requests than another attracts none (default 8)",
        [](Settings& s, Argument& a) { s.route.policy.balance_difference = a.count(0); }},
       {"--balance-rel-threshold", "F", "If it also has over this many times as many (default 1.5)",
        [](Settings& s, Argument& a) { s.route.policy.balance_ratio = a.number(1, 1e6); }},
       {"--silence-timeout --health-check-timeout-secs", "SECONDS",
        "Give up a cell that sends nothing for this long (default 5)",
        [](Settings& s, Argument& a) { s.route.policy.silence = a.number(1, 1e7); }},
       {"--rejoin-timeout --worker-startup-timeout-secs", "SECONDS",
        "How long requests wait while no cell answers (default 300)",
        from_common("--rejoin-timeout").apply},
       {"--max-replays --retry-max-retries", "N",
        "How often one request may be submitted again (default 8)",
        from_common("--max-replays").apply}}};
}

OptionGroup front_options() {
  return {
      "The router",
      false,
      {from_common("--host"),
       {"--port", "N", "The port (default 30000); 0 takes a free one", from_common("--port").apply},
       from_common("--api-key"),
       from_common("--admin-api-key"),
       from_common("--allowed-origins"),
       {"--served-model-name", "NAME...", "The names that clients see (default: the cells')",
        from_common("--served-model-name").apply},
       {"--max-concurrent-requests", "N",
        "Open requests beyond which clients get a 429 (default: what the cells take together)",
        [](Settings& s, Argument& a) { s.route.max_open = a.count(); }},
       from_common("--random-seed"),
       from_common("--drain-timeout"),
       from_common("--log-level"),
       {"--config", "FILE", from_common("--config").help}}};
}

OptionGroup other_router_options() {
  constexpr std::string_view kWatched = "the router hears from every cell several times a second";
  return {"Other flags of SGLang's router",
          false,
          {no_effect("--pd-disaggregation --mini-lb", "", "--prefill and --decode say so"),
           no_effect("--model-path --tokenizer-path", "MODEL",
                     "the cells send the router their tokenizer"),
           no_effect("--prefill-policy --decode-policy", "NAME", "--policy holds for both"),
           no_effect("--dp-aware", "", "each cell chooses among its lanes"),
           no_effect("--eviction-interval-secs --max-tree-size", "N",
                     "the router remembers as much as a cell's cache holds"),
           no_effect("--health-check-interval-secs --worker-startup-check-interval", "SECONDS",
                     kWatched),
           no_effect("--disable-circuit-breaker", "", kWatched),
           no_effect("--request-timeout-secs", "SECONDS",
                     "a request may run as long as its cell works"),
           no_effect("--prometheus-port --prometheus-host", "VALUE",
                     "/metrics is on the router's port"),
           refused("--service-discovery", "",
                   "name each cell; its name is resolved anew whenever it is called")}};
}

}  // namespace

Groups route() {
  return {target_options(), front_options(), other_router_options()};
}

}  // namespace lockstep::options
