#include <random>
#include <set>

#include "base/random.h"
#include "router/rig.h"

namespace lockstep::router::simulation {
namespace {

// Cells die, stall, refuse, return and are replaced at random. A token is a function of its request
// and position, and a cell goes on with a request whether or not it has been cancelled.
class Storm {
 public:
  explicit Storm(uint64_t seed) : chance_(seed) {}

  void run() {
    for (int event = 0; event < 400; ++event) {
      disturb();
      add_successors();
    }
    for (int cell = 0; cell < kCells; ++cell) {
      if (rig_.router.pool()[cell].leaving) rig_.lose(cell);
      add_successors();
      up(cell) ? rig_.tell(cell, report_of(kReady))
               : rig_.greet(cell, description_of(kRoles[cell]));
    }
    while (!rig_.sent.empty()) work(0);
    check();
  }

 private:
  static constexpr int kCells = 4;
  static constexpr std::array kRoles = {kPrefill, kDecode, kDecode, kDecode};
  static constexpr int kLength = 20;
  static constexpr int kOutput = 6;

  static Token token_at(int64_t request, size_t position) {
    return static_cast<Token>(random_bits(request, position) % kVocabulary);
  }

  int below(size_t bound) { return static_cast<int>(chance_() % bound); }
  bool up(int cell) const { return rig_.router.pool()[cell].link_state == LinkState::kLinked; }

  void disturb() {
    const int cell = below(kCells);
    const int kind = below(20);
    if (kind == 19 && below(3) == 0) {
      rig_.remove(rig_.router.pool()[cell].address.endpoint.host);
      rig_.wait(below(2));
    } else if (kind < 2) {
      Request request = counting_from(below(3), kLength, kOutput);
      request.sampling.seed = requests_++;
      request.score_prompt_from = kLength - 3;
      rig_.submit(std::move(request));
    } else if (kind == 2 && !up(cell)) {
      rig_.greet(cell, description_of(kRoles[cell]));
    } else if (kind == 2) {
      std::erase_if(rig_.sent, [&](const Rig::Sent& sent) { return sent.cell == cell; });
      rig_.lose(cell);
    } else if (kind < 6 && up(cell)) {
      rig_.tell(cell, report_of(std::array{kReady, kReady, kStalled, kDraining}[below(4)]));
    } else if (kind == 6 && requests_ > 0 && below(3) == 0) {
      rig_.router.cancel({*cancelled_.insert(below(requests_)).first});
    } else if (!rig_.sent.empty()) {
      work(below(rig_.sent.size()), kind == 7);
    }
  }

  // Each takes the lowest vacant index.
  void add_successors() {
    for (int cell = 0; cell < kCells; ++cell) {
      if (rig_.router.pool()[cell].listed()) continue;
      std::erase_if(rig_.sent, [&](const Rig::Sent& sent) { return sent.cell == cell; });
      const CellAddress successor{{"c" + std::to_string(cell), 80}, kRoles[cell]};
      EXPECT_EQ(rig_.router.add_cell(successor), "");
    }
  }

  void work(int index, bool refuse = false) {
    Request& request = rig_.sent[index].request;
    Update update{.try_elsewhere = refuse};
    if (refuse) {
      update.finish = Finish::kFailed;
    } else if (int32_t& next = *request.score_prompt_from; next < kLength) {
      update.prompt_scores = {{next++}};
    } else {
      request.earlier_output.push_back(
          token_at(request.sampling.seed, request.earlier_output.size()));
      update.tokens = {{request.earlier_output.back()}};
      if (request.earlier_output.size() == kOutput) update.finish = Finish::kLength;
    }
    const Rig::Sent sent = rig_.sent[index];
    if (update.finish) rig_.sent.erase(rig_.sent.begin() + index);
    rig_.answer(sent, update);
  }

  void check() const {
    ASSERT_TRUE(rig_.router.idle());
    for (int cell = 0; cell < kCells; ++cell) EXPECT_EQ(rig_.cell(cell).open_requests, 0);
    LoadStatus load;
    rig_.router.count_requests(load);
    EXPECT_EQ(load.running, 0);
    for (int request = 0; request < requests_; ++request) check(request);
  }

  void check(int request) const {
    std::vector<Token> wanted = {kLength - 3, kLength - 2, kLength - 1};
    for (int i = 0; i < kOutput; ++i) wanted.push_back(token_at(request, i));
    std::vector<Token> got;
    std::optional<Finish> finish;
    for (const RequestUpdate& update : rig_.delivered) {
      if (update.id.value != request) continue;
      ASSERT_FALSE(finish);
      for (const ScoredToken& scored : update.prompt_scores) got.push_back(scored.token);
      for (const ScoredToken& scored : update.tokens) got.push_back(scored.token);
      finish = update.finish;
    }
    if (finish == Finish::kCancelled && cancelled_.contains(request)) {
      wanted.resize(got.size());
    } else {
      EXPECT_EQ(finish, Finish::kLength);
    }
    EXPECT_EQ(got, wanted);
  }

  std::mt19937_64 chance_;
  Rig rig_{{kRoles.begin(), kRoles.end()},
           {.silence = 1000, .outage = 1000, .drain = 1, .max_replays = 1000}};
  int requests_ = 0;
  std::set<int> cancelled_;
};

TEST(RequestRouter, NothingIsRepeatedOrLostWhateverTheCellsDo) {
  for (uint64_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Storm(seed).run();
  }
}

}  // namespace
}  // namespace lockstep::router::simulation
