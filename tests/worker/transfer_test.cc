// A real PageServer and PageFetcher, over UCX on loopback.
#include <gtest/gtest.h>
#include <sys/socket.h>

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
constexpr SourceId kSource{7};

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
    return {program, kPageSize, kPages, [&](BufferId) { return values.data(); }};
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
class Lender : Holder {
 public:
  explicit Lender(Range held) : Holder(held) {
    std::array<int, 2> ends{};
    LOCKSTEP_CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
    line_ = UniqueFd(ends[0]);
    child_ = test::fork_child([&] { lend(ends[1]); });
    close(ends[1]);
    card_ = read_all(line_.get(), "the lender");
  }
  ~Lender() { stop(); }

  SourceRank rank() const { return {{0}, "127.0.0.1", card_}; }

  void stop() {
    if (child_ == 0) return;
    shutdown(line_.get(), SHUT_WR);
    EXPECT_EQ(test::wait_status(std::exchange(child_, 0)), 0);
  }

 private:
  void lend(int line) {
    values.clear();
    for (int32_t number = 0; number < kPages; ++number) {
      std::ranges::copy(contents(number), std::back_inserter(values));
    }
    FaultInjector injector{{}, program, progress};
    const PageServer server(planes(), Device::kCpu, "127.0.0.1", injector);
    write_all(line, server.card(), "the test");
    shutdown(line, SHUT_WR);
    read_all(line, "the test");  // Until stop().
  }

  UniqueFd line_;
  pid_t child_ = 0;
  std::string card_;
};

struct Borrower : Holder {
  Borrower(Range held, std::vector<SourceRank> lane) : Holder(held) {
    fetcher.post(MeetSource{kSource, {std::move(lane)}});
  }

  // The failure, if any.
  std::string pull(const std::vector<int32_t>& from, int32_t lane = 0) {
    Pull order{.serial = ++serial, .source = kSource, .source_lane = lane, .from = from};
    for (int32_t page = 0; page < std::ssize(from); ++page) order.to.push_back({page});
    fetcher.post(order);
    std::vector<PullDone> answers;
    for (pollfd bell = fetcher.interest(); answers.empty(); answers = fetcher.take_answers()) {
      wait_for({&bell, 1}, Milliseconds(1000));
    }
    EXPECT_EQ(answers.size(), 1);
    EXPECT_EQ(answers[0].serial, serial);
    return answers[0].failure;
  }

  int64_t serial = 0;
  FaultInjector injector{{}, program, progress};
  PageFetcher fetcher{planes(), {.rank = {0}, .cell = {.policy = {.transfer = 200}}}, injector};
};

bool mentions(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

TEST(Transfer, JoinsAndCutsTheHeadsOfOtherRanks) {
  const Lender left({0, 512});
  const Lender right({512, kWidth});
  Borrower middle({256, 896}, {left.rank(), right.rank()});
  std::vector<int32_t> from(kPages - 1);  // Several pieces from each.
  std::iota(from.rbegin(), from.rend(), 1);
  EXPECT_EQ(middle.pull(from), "");
  for (int32_t page = 0; page < kPages - 1; ++page) {
    EXPECT_TRUE(middle.page(page) == middle.contents(from[page])) << page;
  }
  EXPECT_EQ(middle.page(kPages - 1).front(), -1);
}

TEST(Transfer, NamesWhatThePrefillCellLacks) {
  const Lender left({0, 512});
  Borrower whole({0, kWidth}, {left.rank()});
  EXPECT_PRED2(mentions, whole.pull({1}), "byte 2048 of layers.0.cache");
  EXPECT_PRED2(mentions, whole.pull({1}, 3), "no lane 3");
}

TEST(Transfer, ABadReadFailsAloneAndTheNextOneReconnects) {
  const Lender lender({0, kWidth});
  Borrower borrower({0, kWidth}, {lender.rank()});
  for (const int32_t page : {-1, kPages}) {
    EXPECT_PRED2(mentions, borrower.pull({page}), "could not read from its rank 0 at 127.0.0.1");
  }
  EXPECT_EQ(borrower.pull({5}), "");
  EXPECT_TRUE(borrower.page(0) == borrower.contents(5));
}

TEST(Transfer, NothingIsReadWithoutTheSecretOrFromAServerThatHasGone) {
  Lender lender({0, kWidth});
  SourceRank guessed = lender.rank();
  auto card = wire::decode<PageServerAddress>(guessed.card);
  card.secret.back() ^= 1;
  guessed.card = wire::encode(card);
  Borrower pending({0, kWidth}, {guessed});
  EXPECT_NE(pending.pull({5}), "");
  EXPECT_EQ(pending.page(0).front(), -1);

  Borrower late({0, kWidth}, {lender.rank()});
  lender.stop();
  EXPECT_NE(late.pull({5}), "");
}

TEST(Transfer, RanksThatHoldTheSameShareTheWork) {
  const std::vector<PlaneShare> planes = {{"a", {0, 8}}, {"b", {0, 8}}};
  const std::vector<Route> routes = find_routes(planes, std::vector{planes, planes}, 0);
  ASSERT_EQ(routes.size(), 2);
  EXPECT_NE(routes[0].holder, routes[1].holder);
}

}  // namespace
}  // namespace lockstep
