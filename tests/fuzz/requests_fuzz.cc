// The input picks a route, and then is a request's body. Every answer must be JSON, and either a
// 200 or a 400. Grammars are compiled too, unless they would need a slow worker.
#include <array>

#include "api/routes.h"
#include "base/file.h"
#include "base/json.h"
#include "fuzz/fuzz.h"
#include "text/text_model.h"

namespace lockstep::test {
namespace {

// Ends each request at once, having repeated its prompt.
class EchoingEngine : public Engine {
 public:
  explicit EchoingEngine(int32_t vocab_size) : vocab_size_(vocab_size) {}

  CellState state() const override { return CellState::kReady; }
  CellStatus status() const override { return {.state = state()}; }
  RequestLimits limits() const override { return {vocab_size_, 4096, 4096}; }
  void cancel(RequestId /*id*/) override {}

  RequestId submit(Request request, Sink sink) override {
    check_request(request, limits());
    RequestUpdate update{.id = {0}, .finish = Finish::kLength};
    for (int32_t i = 0; i < std::ssize(request.prompt); ++i) {
      ScoredToken scored{request.prompt[i], -1};
      scored.top.resize(std::max(0, request.sampling.top_logprobs), {request.prompt[0], -2});
      if (i >= request.score_prompt_from.value_or(INT32_MAX))
        update.prompt_scores.push_back(scored);
      if (i < request.max_tokens) update.tokens.emplace_back(scored);
    }
    sink(std::move(update));
    return {0};
  }

 private:
  int32_t vocab_size_;
};

struct Site {
  explicit Site(const char* tool_call_parser)
      : text(std::make_shared<const TextModel>(
            "tests/text/data/tokenizers/deepseek_v3",
            TextOptions{"tests/fuzz/chat_template.jinja", "qwen3", tool_call_parser})),
        engine(text->tokenizer().size()),
        routes(engine, {.text = text, .eos_tokens = {1}}, {.max_open_sequences = 8}) {}

  std::shared_ptr<const TextModel> text;
  EchoingEngine engine;
  Routes routes;
};

void check_events(std::string_view events) {
  const std::string_view last = events.starts_with("event: ") ? "" : "data: [DONE]\n\n";
  for (size_t end = 0; events != last; events.remove_prefix(end + 2)) {
    if (last.empty()) events.remove_prefix(events.find('\n') + 1);  // The event's name.
    end = events.find("\n\n");
    LOCKSTEP_CHECK(events.starts_with("data: ") && Json::accept(events.substr(6, end - 6)));
  }
}

}  // namespace

void fuzz_requests(std::string_view input) {
  constexpr std::array kPaths = {
      "/v1/chat/completions", "/v1/completions", "/generate",    "/tokenize",
      "/detokenize",          "/abort_request",  "/v1/messages", "/v1/messages/count_tokens",
      "/v1/responses"};
  LOCKSTEP_CHECK(file_exists("tests/fuzz/chat_template.jinja"));
  static std::array<Site, 2> sites = {Site("hermes"), Site("deepseekv32")};
  Routes& routes = sites[take_choice(input, sites.size())].routes;
  const char* path = kPaths[take_choice(input, kPaths.size())];
  HttpAnswer answer =
      routes.handle({.method = "POST", .path = path, .body = std::string(input)}, [] {});

  if (const auto* pending = std::get_if<std::unique_ptr<PendingResponse>>(&answer)) {
    std::string events;
    for (bool done = false; !done;) {
      std::string more;
      done = (*pending)->advance(more);
      events += more;
    }
    if ((*pending)->streams()) return check_events(events);
    answer = (*pending)->result();
  }
  if (const auto* response = std::get_if<HttpResponse>(&answer)) {
    LOCKSTEP_CHECK(response->status == 200 || response->status == 400);
    LOCKSTEP_CHECK(response->body.empty() || Json::accept(response->body));
  }
}

}  // namespace lockstep::test
