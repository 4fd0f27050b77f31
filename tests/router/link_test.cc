#include <gtest/gtest.h>

#include <limits>

#include "api/front.h"
#include "api/grammar/format.h"
#include "api/harness.h"
#include "api/server.h"
#include "base/error.h"
#include "router/address.h"
#include "router/cell_dialer.h"
#include "router/link_server.h"
#include "support/errors.h"

namespace lockstep::router {
namespace {

constexpr double kPatienceSeconds = 30;

// A cell's front and links over a scripted engine, with the test as the router.
class LinkTest : public ::testing::Test {
 protected:
  void start(ServerOptions options = {}, Credentials credentials = {},
             CellRole role = CellRole::kDecode) {
    options.accept_link = links_->socket_sink();
    server_.start(engine_, test::byte_model(), std::move(options));
    links_->start(server_.front(),
                  {"build A", {.role = role}, std::move(credentials), prefill_cells_},
                  {.name = "bytes"});
  }

  Channel call(const Credentials& credentials = {}, const std::string& build = "build A") {
    const Endpoint cell{"127.0.0.1", static_cast<uint16_t>(server_.port())};
    DialedConnection connection = Dialer(link_options(cell, credentials, {build, true})).wait();
    description_ = read_description(connection.reply, build);
    return std::move(connection.channel);
  }

  // The request that follows the list shows that the cell has read it.
  void name_prefill_cell(Channel& link, const std::string& address) {
    const size_t number = engine_.submitted();
    link.send(encode(ToCell(PrefillCells{{address}})));
    submit(link, static_cast<int64_t>(number));
    engine_.request(number);
  }

  static void submit(Channel& link, int64_t ticket, Request request = {{1, 2}, 1000},
                     std::optional<std::string> grammar = {}) {
    link.send(encode(ToCell(Submit{{ticket}, std::move(request), std::move(grammar)})));
  }

  // Nothing if the cell hangs up first.
  static std::vector<Update> next_updates(Channel& link) {
    for (const Clock::time_point start = Clock::now(); seconds_since(start) < kPatienceSeconds;) {
      while (const std::optional<std::string> bytes = link.receive()) {
        FromCell message = decode_from_cell(*bytes);
        if (auto* updates = std::get_if<std::vector<Update>>(&message)) return std::move(*updates);
      }
      if (link.closed()) return {};
      pollfd interest = link.interest();
      wait_for({&interest, 1}, Milliseconds(100));
    }
    throw std::runtime_error("the cell has neither answered nor hung up");
  }

  std::shared_ptr<PrefillAllowlist> prefill_cells_ = std::make_shared<PrefillAllowlist>();
  CellDescription description_;
  test::ScriptedEngine engine_;
  Server server_;
  std::optional<LinkServer> links_{std::in_place};
};

TEST_F(LinkTest, NeedsTheKeyAndTheSameBuild) {
  start({.api_key = "secret"}, {.api_key = "secret"});
  EXPECT_TRUE(test::fails_with([&] { call({.api_key = "wrong"}); }, {"--worker-api-key"}));
  EXPECT_TRUE(
      test::fails_with([&] { call({.api_key = "secret"}, "build B"); },
                       {"the build of lockstep is build A on it and build B on this router"}));
  call({.api_key = "secret"});
  EXPECT_EQ(description_.identity.role, CellRole::kDecode);
  EXPECT_EQ(wire::decode<FrontConfig>(description_.front_config).name, "bytes");
}

TEST_F(LinkTest, AWorkerNeedsItsAdminKeyButNotItsJoinToken) {
  start({}, {"client", "admin", "token"}, CellRole::kWhole);
  EXPECT_TRUE(test::fails_with([&] { call({.api_key = "client"}); },
                               {"--admin-api-key", "give both the same key"}));
  EXPECT_NO_THROW(call({.admin_key = "admin"}));
}

TEST_F(LinkTest, ADecodeCellTakesPrefillCellsFromEveryRouterThatHoldsItsToken) {
  start({}, {.api_key = "client", .join_token = "token"});
  EXPECT_TRUE(test::fails_with([&] { call({.api_key = "client"}); }, {"LOCKSTEP_JOIN_TOKEN"}));
  Channel first = call({.join_token = "token"});
  Channel second = call({.join_token = "token"});
  name_prefill_cell(second, "b:1");
  EXPECT_NO_THROW(prefill_cells_->check("b:1"));
}

TEST_F(LinkTest, WithOnlyTheClientsKeyTheOldestLinkAloneNamesPrefillCells) {
  start({}, {.api_key = "client"});
  std::optional<Channel> first = call({.api_key = "client"});
  Channel second = call({.api_key = "client"});
  name_prefill_cell(*first, "a:1");
  name_prefill_cell(second, "b:1");
  EXPECT_NO_THROW(prefill_cells_->check("a:1"));
  EXPECT_THROW(prefill_cells_->check("b:1"), Error);
  first.reset();
  engine_.wait_for_cancel(0);
  EXPECT_THROW(prefill_cells_->check("a:1"), Error);
  EXPECT_NO_THROW(prefill_cells_->check("b:1"));
}

TEST_F(LinkTest, TheOperatorsListShutsOutRoutersThatProveNothing) {
  prefill_cells_ = std::make_shared<PrefillAllowlist>(std::vector<std::string>{"a:1"});
  start();
  Channel link = call();
  name_prefill_cell(link, "b:1");
  EXPECT_NO_THROW(prefill_cells_->check("a:1"));
  EXPECT_THROW(prefill_cells_->check("b:1"), Error);
}

TEST_F(LinkTest, APlainClientIsToldWhatTheRouteIsFor) {
  start();
  test::Client client(server_.port());
  client.write("GET /link HTTP/1.1\r\n\r\n");
  EXPECT_EQ(client.read_status(), 426);
}

TEST_F(LinkTest, CarriesARequestWithItsGrammar) {
  start({.takes_kv_source = true});
  Channel link = call();
  submit(link, 7, {.prompt = {1}, .max_tokens = 9, .earlier_output = {'a'}, .kv_source = "p:1"},
         grammar::literal("ab").json);
  const Request request = engine_.request(0);
  EXPECT_EQ(request.kv_source, "p:1");
  EXPECT_FALSE(test::has(test::mask_after(*request.constraint, {}), 'b'));
  EXPECT_TRUE(test::allows(*request.constraint, "ab"));
  engine_.say(0, "b", Finish::kLength);
  const Update update = next_updates(link).at(0);
  EXPECT_EQ(update.id.value, 7);
  EXPECT_EQ(update.tokens[0].token, 'b');
  EXPECT_EQ(update.finish, Finish::kLength);
}

TEST_F(LinkTest, RefusesWhatNoFrontWouldSend) {
  start();
  Channel link = call();
  const std::vector<Request> requests = {
      {.prompt = {test::kEos + 1}},
      {.prompt = {1}, .sampling = {.temperature = std::numeric_limits<float>::quiet_NaN()}},
      {.prompt = {1}, .sampling = {.top_logprobs = kMaxTopLogprobs + 1}},
      {.prompt = {1, 2}, .score_prompt_from = 1},
      {.prompt = {1}, .max_tokens = 1, .earlier_output = {1}},
      {.prompt = {1}, .max_tokens = 2, .earlier_output = {-1}}};
  for (const Request& request : requests) {
    submit(link, 0, request);
    const Update update = next_updates(link).at(0);
    EXPECT_EQ(update.finish, Finish::kFailed);
    EXPECT_FALSE(update.try_elsewhere);
  }
  submit(link, 0, {.prompt = {1}}, "not a grammar");
  EXPECT_EQ(next_updates(link).at(0).finish, Finish::kFailed);
  EXPECT_EQ(engine_.submitted(), 0);
}

TEST_F(LinkTest, GarbageEndsItsLinkAndItsRequestsAndNoOthers) {
  start();
  Channel good = call();
  submit(good, 0);
  engine_.request(0);
  const std::string repeated = wire::encode(encode(ToCell(Submit{{0}, {{1}, 1}})));
  for (const std::string& bytes :
       {wire::encode(std::string("\x01garbage")), std::string("\xff\xff\xff\x7f"), repeated}) {
    Channel bad = call();
    const size_t number = engine_.submitted();
    submit(bad, 0);
    engine_.request(number);
    write_all(bad.fd(), bytes, "the link");
    EXPECT_TRUE(next_updates(bad).empty());
    engine_.wait_for_cancel(number);
  }
  engine_.say(0, "x");
  EXPECT_EQ(next_updates(good).at(0).tokens.size(), 1);
}

TEST_F(LinkTest, ARouterThatReadsNothingHoldsUpNoOtherAndLosesNothing) {
  constexpr size_t kTokens = 100'000;  // With their alternatives, more than the sockets hold.
  start();
  Channel slow = call();
  Channel quick = call();
  submit(slow, 0, {{1}, kTokens});
  engine_.request(0);
  submit(quick, 0);
  const ScoredToken token{'x', -1, std::vector<TokenValue>(kMaxTopLogprobs)};
  for (int piece = 0; piece < 10; ++piece) {
    engine_.send(0, {.tokens = SmallVector(std::vector(kTokens / 10, token))});
    engine_.say(1, "y");
    EXPECT_EQ(next_updates(quick).at(0).tokens.size(), 1);
  }
  size_t tokens = 0;
  while (tokens < kTokens) tokens += next_updates(slow).at(0).tokens.size();
  EXPECT_EQ(tokens, kTokens);
}

TEST_F(LinkTest, TellsTheCellsFaultsFromTheRequests) {
  start({.max_open_sequences = 2});
  Channel link = call();
  for (const int ticket : {0, 1, 2}) submit(link, ticket);
  EXPECT_TRUE(next_updates(link).at(0).try_elsewhere);
  engine_.send(0, {.finish = Finish::kFailed, .error = "its logits are not finite"});
  const Update own = next_updates(link).at(0);
  EXPECT_EQ(own.error, "its logits are not finite");
  EXPECT_FALSE(own.try_elsewhere);
  links_.reset();
  const Update last = next_updates(link).at(0);
  EXPECT_EQ(last.id.value, 1);
  EXPECT_TRUE(last.try_elsewhere);
}

TEST(Address, ReadsOnlyAHostAndAPort) {
  EXPECT_EQ(parse_url("http://gpu-a:30000/", "").text(), "gpu-a:30000");
  EXPECT_EQ(parse_url("[::1]:80", "").host, "::1");
  for (const char* url :
       {"", "gpu-a", "https://a:1", "http://a:1/v1", "a:65536", "::1:80", "a b:1"}) {
    EXPECT_THROW(parse_url(url, "--worker"), Error) << url;
  }
}

}  // namespace
}  // namespace lockstep::router
