// A real PageServer and PageFetcher, over UCX on loopback.
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <csignal>
#include <numeric>

#include "base/channel.h"
#include "base/error.h"
#include "comm/forked_ranks.h"
#include "worker/transfer/page_fetcher.h"
#include "worker/transfer/page_server.h"

namespace lockstep {
namespace {

constexpr int32_t kPageSize = 16;
constexpr int32_t kPages = 40;
constexpr int64_t kWidth = 1024;  // Of the whole model's keys, and of its values.
constexpr KvSourceId kSource{7};
constexpr const char* kKey = "the cell's key";
constexpr uint32_t kEpoch = 3;
constexpr uint32_t kGeneration = 2;  // Of every page.

// As the leader would sign it after `change`.
PageTicket ticket_for(const std::vector<int32_t>& pages,
                      const std::function<void(PageTicket&)>& change = {}) {
  PageTicket ticket{.last_page_tokens = kPageSize};
  for (const int32_t page : pages) ticket.pages.push_back({page, kGeneration});
  if (change) change(ticket);
  ticket.signature = ticket.signature_under(kKey, kEpoch);
  return ticket;
}

// One plane of keys and values, in float32, of which it holds some columns.
struct Holder {
  explicit Holder(Range held) : columns(held), values(kPages * kPageSize * 2 * held.size(), -1) {
    program.rank = {0};
    program.add({.name = "layers.0.cache",
                 .storage = Storage::kPlane,
                 .cols = 2 * columns.size(),
                 .parts = 2,
                 .first_col = columns.begin});
  }

  PlaneMap planes() {
    return {program, {.page_size = kPageSize}, kPages, [&](BufferId) { return values.data(); }};
  }
  // What a page holds if it has the contents of the model's page `number`.
  std::vector<float> contents(int32_t number) const {
    std::vector<float> page;
    for (int64_t row = 0; row < 2 * kPageSize; ++row) {
      for (int64_t col = columns.begin; col < columns.end; ++col) {
        page.push_back(static_cast<float>((number * 2 * kPageSize + row) * kWidth + col));
      }
    }
    return page;
  }
  std::vector<float> page(int32_t index) const {
    const int64_t size = std::ssize(values) / kPages;
    return {values.begin() + index * size, values.begin() + (index + 1) * size};
  }

  Range columns;
  std::vector<float> values;
  Program program;
  Progress progress;
};

// It has a process of its own, as in a cell. UCX 1.13 aborts if one worker of a process reuses a
// descriptor that another has closed with an event still queued.
class PrefillRank : Holder {
 public:
  explicit PrefillRank(Range held, double timeout = 200) : Holder(held) {
    std::array<int, 2> ends{};
    LOCKSTEP_CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    line_ = UniqueFd(ends[0]);
    child_ = test::fork_child([&] { serve(ends[1], timeout); });
    close(ends[1]);
    address_ = read_all(line_.get(), "the prefill rank");
  }
  ~PrefillRank() { stop(); }

  KvSourceRank rank() const { return {{0}, "127.0.0.1", address_}; }

  void stop() {
    if (child_ == 0) return;
    shutdown(line_.get(), SHUT_WR);
    EXPECT_EQ(test::wait_status(std::exchange(child_, 0)), 0);
  }

 private:
  void serve(int line, double timeout) {
    values.clear();
    for (int32_t number = 0; number < kPages; ++number) {
      std::ranges::copy(contents(number), std::back_inserter(values));
    }
    FaultInjector injector{{}, program, progress};
    RankSetup setup{{0}, {.epoch = kEpoch, .ticket_key = kKey}, {.address = "127.0.0.1"}};
    setup.cell.layout.stage_layers = {{0, 1}};
    setup.cell.layout.limits.page_size = kPageSize;
    setup.cell.policy.transfer = timeout;
    PageServer server(planes(), setup, "", injector);
    LaneDelta delta{.appends = {{}}};
    for (int32_t page = 0; page < kPages; ++page) {
      delta.appends[0].pages.push_back({page, kGeneration});
    }
    server.begin_step(delta);
    write_all(line, server.address(), "the test");
    shutdown(line, SHUT_WR);
    read_all(line, "the test");  // Until stop().
  }

  UniqueFd line_;
  pid_t child_ = 0;
  std::string address_;
};

struct DecodeRank : Holder {
  DecodeRank(Range held, std::vector<KvSourceRank> lane) : Holder(held) {
    fetcher.post(SetKvSource{kSource, {std::move(lane)}});
  }

  // The failure, if any.
  std::string pull(const std::vector<int32_t>& pages) { return pull_with(ticket_for(pages)); }

  std::string pull_with(const PageTicket& from) { return pull_together({from})[0]; }

  // Into consecutive pages. Returns the failure of each.
  std::vector<std::string> pull_together(const std::vector<PageTicket>& tickets) {
    const int64_t first = serial + 1;
    for (int32_t page = 0; const PageTicket& from : tickets) {
      Pull command{.serial = ++serial, .source = kSource, .from = from};
      while (command.to.size() < from.pages.size()) command.to.push_back({page++});
      fetcher.post(command);
    }
    std::vector<std::string> failures(tickets.size(), "unanswered");
    for (size_t answered = 0; answered < tickets.size();) {
      pollfd bell = fetcher.interest();
      wait_for({&bell, 1}, Milliseconds(1000));
      for (const PullDone& done : fetcher.take_answers()) {
        EXPECT_EQ(std::exchange(failures.at(done.serial - first), done.failure), "unanswered");
        ++answered;
      }
    }
    return failures;
  }

  int64_t serial = 0;
  FaultInjector injector{{}, program, progress};
  PageFetcher fetcher{planes(), {.rank = {0}, .cell = {.policy = {.transfer = 200}}}, "", injector};
};

bool mentions(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

TEST(Transfer, JoinsAndCutsTheHeadsOfOtherRanks) {
  const PrefillRank left({0, 512});
  const PrefillRank right({512, kWidth});
  DecodeRank middle({256, 896}, {left.rank(), right.rank()});
  std::vector<int32_t> from(kPages - 1);  // Several pieces from each.
  std::iota(from.rbegin(), from.rend(), 1);
  EXPECT_EQ(middle.pull(from), "");
  for (int32_t page = 0; page < kPages - 1; ++page) {
    EXPECT_TRUE(middle.page(page) == middle.contents(from[page])) << page;
  }
  EXPECT_EQ(middle.page(kPages - 1).front(), -1);
}

TEST(Transfer, NamesWhatThePrefillCellLacks) {
  const PrefillRank left({0, 512});
  DecodeRank whole({0, kWidth}, {left.rank()});
  EXPECT_PRED2(mentions, whole.pull({1}), "byte 2048 of layers.0.cache");
  EXPECT_PRED2(mentions, whole.pull_with({.lane = 3}), "no lane 3");
}

TEST(Transfer, AReadOfAPageThatDoesNotExistFailsAlone) {
  const PrefillRank prefill({0, kWidth});
  DecodeRank decode({0, kWidth}, {prefill.rank()});
  for (const int32_t page : {-1, kPages}) {
    EXPECT_PRED2(mentions, decode.pull({page}), "could not read from its rank 0 at 127.0.0.1");
  }
  EXPECT_EQ(decode.pull({5}), "");
  EXPECT_TRUE(decode.page(0) == decode.contents(5));
}

// A prefill cell that lacks memory drops an export, and hands its pages out again while they are
// read.
TEST(Transfer, ARefusedReadFailsNoOtherPullOfItsLink) {
  const PrefillRank prefill({0, kWidth});
  DecodeRank decode({0, kWidth}, {prefill.rank()});
  std::vector<int32_t> several_pieces(18);
  std::iota(several_pieces.begin(), several_pieces.end(), 20);
  const PageTicket dropped =
      ticket_for(several_pieces, [](PageTicket& any) { --any.pages[0].generation; });
  PageTicket forged = ticket_for(several_pieces);
  forged.signature.clear();
  // So often that it would run out of buffers or of messages, if refusals kept any.
  for (int32_t turn = 0; turn < KvChannel::kMostUnsent / 3; ++turn) {
    const int32_t round = turn % 32;
    const auto failures = decode.pull_together(
        {ticket_for({round}), dropped, ticket_for({round + 1}), forged, ticket_for({round + 2})});
    ASSERT_EQ(failures[0] + failures[2] + failures[4], "");
    EXPECT_PRED2(mentions, failures[1], "page 20 has gone to another request");
    EXPECT_PRED2(mentions, failures[3], "not from this cell's leader");
    for (const int32_t i : {0, 1, 2})
      EXPECT_TRUE(decode.page(19 * i) == decode.contents(round + i));
    // The forged ticket's later reads are not served from the ticket before it.
    for (int32_t page = 20; page < 38; ++page) EXPECT_EQ(decode.page(page).front(), -1);
  }
}

TEST(Transfer, NothingIsReadWithoutTheSecretOrFromAServerThatHasGone) {
  PrefillRank prefill({0, kWidth});
  KvSourceRank guessed = prefill.rank();
  auto address = wire::decode<PageServerAddress>(guessed.page_server);
  address.secret.back() ^= 1;
  guessed.page_server = wire::encode(address);
  DecodeRank intruder({0, kWidth}, {guessed});
  EXPECT_NE(intruder.pull({5}), "");
  EXPECT_EQ(intruder.page(0).front(), -1);

  DecodeRank late({0, kWidth}, {prefill.rank()});
  prefill.stop();
  EXPECT_NE(late.pull({5}), "");
}

TEST(Transfer, NothingIsReadWithoutAValidTicket) {
  const PrefillRank prefill({0, kWidth});
  DecodeRank decode({0, kWidth}, {prefill.rank()});
  const PageTicket good = ticket_for({5}, [](PageTicket& any) { any.last_page_tokens = 3; });
  std::vector<PageTicket> bad(6, good);
  bad[0].pages[0].index = 6;
  bad[1].pages.push_back({6, kGeneration});
  bad[2].last_page_tokens = kPageSize;
  bad[3].signature.clear();
  bad[4].signature = good.signature_under("another key", kEpoch);
  bad[5].signature = good.signature_under(kKey, kEpoch - 1);
  // The page has been handed out again since this one was signed.
  bad.push_back(ticket_for({5}, [](PageTicket& any) { --any.pages[0].generation; }));
  for (const PageTicket& ticket : bad) {
    EXPECT_NE(decode.pull_with(ticket), "");
    EXPECT_EQ(decode.page(0).front(), -1);
  }
  EXPECT_EQ(decode.pull_with(good), "");
}

TEST(Transfer, WhatFollowsThePromptInItsLastPageIsWithheld) {
  const PrefillRank prefill({0, kWidth});
  DecodeRank decode({256, 512}, {prefill.rank()});
  const auto three_tokens = [](PageTicket& ticket) { ticket.last_page_tokens = 3; };
  EXPECT_EQ(decode.pull_with(ticket_for({9, 5}, three_tokens)), "");
  EXPECT_TRUE(decode.page(0) == decode.contents(9));
  std::vector<float> wanted = decode.contents(5);
  std::fill(wanted.begin() + 3 * 2 * decode.columns.size(), wanted.end(), 0);
  EXPECT_TRUE(decode.page(1) == wanted);
}

TEST(PlaneMap, FindsAPageOnlyInThePlanesOfItsGroupAndCountsOnlyCompleteRows) {
  Program program{{0}};
  program.add({.storage = Storage::kPlane, .cols = 2, .tokens_per_row = 4});
  program.add({.storage = Storage::kPlane, .cols = 3, .cache_group = 1});
  std::vector<std::byte> memory(1024);
  // Pages 0 to 4 are of group 0, and 5 to 10 of the window group.
  const PlaneMap planes(program, {.page_size = 16, .windows = {{2, 4, 3}}}, {5, 2},
                        [&](BufferId) { return memory.data(); });
  EXPECT_EQ(planes.locate({0, 4, {0, 8}}).first - memory.data(), 4 * 4 * 8);
  EXPECT_EQ(planes.locate({1, 10, {4, 12}}).first - memory.data(), 5 * 2 * 12 + 4);
  for (const PageSlice slice : {PageSlice{0, 5, {0, 8}}, {1, 4, {0, 8}}, {1, 11, {0, 8}}}) {
    EXPECT_THROW(planes.locate(slice), Error);
  }
  EXPECT_EQ(planes.rows_filled(0, 11), 2);
  EXPECT_EQ(planes.rows_filled(1, 1), 1);
}

// Asks for as many pieces as a prefill rank has buffers, and stops before it collects any.
void stall_with_every_buffer(const PrefillRank& prefill) {
  const auto server = wire::decode<PageServerAddress>(prefill.rank().page_server);
  const std::unique_ptr<KvChannel> channel = make_ucx_kv_channel("127.0.0.1", "");
  std::vector<KvChannel::Link> links;
  while (std::ssize(links) < PieceBuffers::kCount / kReadsInFlight) {
    const KvChannel::Link link = links.emplace_back(channel->connect("127.0.0.1", server.port));
    DialerHandshake handshake(LinkKind::kPages, {.join_token = server.secret}, "");
    for (channel->send(link, "challenge me"); !handshake.proven();) {
      pollfd interest = channel->arm();
      wait_for({&interest, 1}, Milliseconds(100));
      for (const KvChannel::Event& event : channel->receive()) {
        if (auto response = handshake.on_message(event.bytes)) channel->send(link, *response);
      }
    }
  }
  for (int64_t serial = 0; serial < PieceBuffers::kCount; ++serial) {
    const PageRead read{serial, ticket_for({1}), {{.columns = {0, kWidth}}}};
    channel->send(links[serial % links.size()], wire::encode(read));
  }
  raise(SIGSTOP);
}

TEST(Transfer, AReaderThatStallsKeepsItsBuffersOnlyUntilItsLinkIsClosed) {
  constexpr double kTimeout = 2;
  const PrefillRank prefill({0, kWidth}, kTimeout);
  const Clock::time_point start = Clock::now();
  const pid_t stalled = test::fork_child([&] { stall_with_every_buffer(prefill); });
  ASSERT_EQ(waitpid(stalled, nullptr, WUNTRACED), stalled);
  DecodeRank decode({0, kWidth}, {prefill.rank()});
  EXPECT_EQ(decode.pull({5}), "");
  EXPECT_GE(seconds_since(start), kTimeout);
  EXPECT_TRUE(decode.page(0) == decode.contents(5));
  kill(stalled, SIGKILL);
  test::wait_status(stalled);
}

// Refusals take no buffer, so nothing else bounds them for a reader that only asks.
TEST(Transfer, ALinkFailsIfItsPeerTakesNoMessages) {
  const PrefillRank prefill({0, kWidth});
  const auto server = wire::decode<PageServerAddress>(prefill.rank().page_server);
  const std::unique_ptr<KvChannel> channel = make_ucx_kv_channel("127.0.0.1", "");
  // Until receive(), the connection is not even made.
  const KvChannel::Link link = channel->connect("127.0.0.1", server.port);
  for (int i = 0; i <= KvChannel::kMostUnsent; ++i) channel->send(link, "a message");
  EXPECT_EQ(channel->receive().at(0).failure, "it takes no messages");
}

TEST(Transfer, ABufferIsWipedAndItsKeyRevokedBeforeItServesAnotherLink) {
  constexpr int64_t kBytes = 4096;
  const std::unique_ptr<PlaneCopier> copier = make_plane_copier(Device::kCpu);
  const std::unique_ptr<KvChannel> channel = make_ucx_kv_channel("127.0.0.1", "");
  PieceBuffers buffers(Device::kCpu, kBytes, *copier, *channel);
  std::vector<std::shared_ptr<KvBuffer>> held;
  while (buffers.any_free()) held.push_back(buffers.take(*channel, {1}));
  const KvBuffer* last = held.back().get();
  const std::weak_ptr<void> key = last->registration;
  std::fill_n(last->memory.get(), kBytes, std::byte{7});
  held.pop_back();

  EXPECT_EQ(buffers.take(*channel, {1}).get(), last);
  EXPECT_FALSE(key.expired());
  EXPECT_EQ(buffers.take(*channel, {2}).get(), last);
  EXPECT_TRUE(key.expired());
  EXPECT_NE(last->registration, nullptr);
  EXPECT_EQ(std::count(last->memory.get(), last->memory.get() + kBytes, std::byte{0}), kBytes);
}

TEST(Transfer, RanksThatHoldTheSameShareTheWork) {
  const std::vector<PlaneShare> planes = {{"a", {0, 8}}, {"b", {0, 8}}};
  const std::vector<SliceSource> routes = find_routes(planes, std::vector{planes, planes}, 0);
  ASSERT_EQ(routes.size(), 2);
  EXPECT_NE(routes[0].holder, routes[1].holder);
}

}  // namespace
}  // namespace lockstep
