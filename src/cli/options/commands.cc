#include "cli/options/tables.h"

namespace lockstep::options {
namespace {

OptionGroup generate_options() {
  return {
      "Generating",
      false,
      {{"--prompt", "TEXT", "Continue this text and print the result",
        [](Settings& s, Argument& a) { s.generate.prompt = a.text(); }},
       {"--chat", "", "Send the prompt as a user's message, through the chat template",
        [](Settings& s, Argument& a) { s.generate.chat = a.on(); }},
       {"--max-tokens --max-new-tokens", "N", "The most tokens to add to the prompt (default 128)",
        [](Settings& s, Argument& a) { s.generate.max_tokens = a.count(0); }},
       {"--temperature", "T", "For the prompt; 0 takes the most likely token",
        [](Settings& s, Argument& a) { s.generate.temperature = a.number(0, 1e4); }},
       {"--top-p", "P", "For the prompt",
        [](Settings& s, Argument& a) { s.generate.top_p = a.number(0, 1); }},
       {"--top-k", "K", "For the prompt",
        [](Settings& s, Argument& a) { s.generate.top_k = a.count(-1); }},
       {"--input", "FILE", "One /generate request a line (default: standard input)",
        [](Settings& s, Argument& a) { s.generate.input = a.text(); }},
       {"--output", "FILE",
        "One reply a line; an interrupted run resumes (default: standard output)",
        [](Settings& s, Argument& a) { s.generate.output = a.text(); }}}};
}

constexpr Option kJson = {"--json", "", "Print JSON",
                          [](Settings& s, Argument& a) { s.json = a.on(); }};

OptionGroup bench_options() {
  return {"Benchmarking",
          false,
          {{"--batch-size", "N...", "Decode batches (default 1 16 64 256, or 1 16 on the CPU)",
            [](Settings& s, Argument& a) { s.bench.batch_sizes = a.counts(); }},
           {"--input-len", "N", "The context at which decoding starts (default 512)",
            [](Settings& s, Argument& a) { s.bench.input_length = a.count(); }},
           {"--output-len", "N", "Decode steps to time, or tokens to ask for (default 128)",
            [](Settings& s, Argument& a) { s.bench.output_length = a.count(); }},
           {"--prefill-len", "N", "The prompt of the prefill run; 0 skips it (default 2048)",
            [](Settings& s, Argument& a) { s.bench.prefill_length = a.count(0); }},
           {"--simulated-acceptance", "LENGTH",
            "For random weights: accept drafts at random, for so many tokens a step at full depth",
            [](Settings& s, Argument& a) {
              s.layout.speculation.simulated_length = a.number(1, kMaxDraftRounds + 1);
            }},
           {"--profile", "", "Print the time of each op beside its floor",
            [](Settings& s, Argument& a) { s.bench.profile = a.on(); }},
           {"--trace", "FILE", "Write the profile as a trace that Perfetto opens",
            [](Settings& s, Argument& a) { s.bench.trace = a.text(); }},
           kJson}};
}

OptionGroup rehearsal_options() {
  return {
      "Rehearsing one rank",
      false,
      {{"--rehearse", "RANK", "Run this rank of the launch alone, with its peers looped back",
        [](Settings& s, Argument& a) { s.bench.rehearsed_rank = a.count(0); }},
       {"--routing-skew", "X", "Its experts are chosen X times as often as others (default 1)",
        [](Settings& s, Argument& a) { s.bench.routing_skew = a.number(0.1, 100); }},
       {"--node-bandwidth", "GB/S", "Between a node's GPUs, for the projection (default 350)",
        [](Settings& s, Argument& a) { s.bench.node_gigabytes_per_second = a.number(0.01, 1e5); }},
       {"--network-bandwidth", "GB/S", "From each GPU to other nodes (default 45)",
        [](Settings& s, Argument& a) {
          s.bench.network_gigabytes_per_second = a.number(0.01, 1e5);
        }}}};
}

OptionGroup load_options() {
  return {
      "Loading a running server",
      false,
      {{"--url", "URL", "Send streamed requests to this OpenAI-compatible server, and start none",
        [](Settings& s, Argument& a) { s.bench.load.url = a.text(); }},
       {"--num-prompts", "N", "Requests to send (default 200)",
        [](Settings& s, Argument& a) { s.bench.load.requests = a.count(); }},
       {"--max-concurrency", "N", "Requests open at once (default 32)",
        [](Settings& s, Argument& a) { s.bench.load.concurrency = a.count(); }},
       {"--request-rate", "R", "Mean requests a second, at random times (default 0: no limit)",
        [](Settings& s, Argument& a) { s.bench.load.rate = a.number(0, 1e9); }},
       {"--chat", "", "Use /v1/chat/completions rather than /v1/completions",
        [](Settings& s, Argument& a) { s.bench.load.chat = a.on(); }},
       {"--token-ids", "N", "Make prompts of token ids below N rather than of words",
        [](Settings& s, Argument& a) { s.bench.load.token_ids = a.count(); }},
       {"--silence-timeout", "SECONDS",
        "Give up on a request that is silent this long (default 600)",
        [](Settings& s, Argument& a) { s.bench.load.patience_seconds = a.count(); }}}};
}

OptionGroup plan_options() {
  return {"Planning",
          false,
          {{"--gpu", "CARD", "h100 (default), h200, h20, h800, b200 or gb200",
            [](Settings& s, Argument& a) {
              s.gpu = a.one_of({"h100", "h200", "h20", "h800", "b200", "gb200"});
            }},
           kJson}};
}

OptionGroup status_options() {
  return {"Showing",
          false,
          {{"--url", "URL", "The cell or router (default http://127.0.0.1:30000)",
            [](Settings& s, Argument& a) { s.status.url = a.text(); }},
           {"--watch", "", "Show it again every second, until interrupted",
            [](Settings& s, Argument& a) { s.status.watch = a.on(); }},
           from_common("--api-key"),
           kJson}};
}

}  // namespace

const Groups& of_command(Command command) {
  static const std::vector<Groups> groups = {{},
                                             {generate_options()},
                                             {bench_options(), rehearsal_options(), load_options()},
                                             {plan_options()},
                                             {{"Checking", false, {kJson}}},
                                             route(),
                                             {status_options()}};
  return groups.at(static_cast<size_t>(command));
}

}  // namespace lockstep::options
