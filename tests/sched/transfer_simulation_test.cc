// A prefill cell and a decode cell of random layouts, under delayed messages and bytes, failed
// pulls, cut links and restarts. A seed replays a run.
#include <list>
#include <optional>

#include "sched/fake_cell.h"

namespace lockstep::test {
namespace {

class Pair {
 public:
  Pair(uint64_t seed, DraftMethod method, bool has_windows, Coverage& coverage)
      : coverage_(coverage),
        method_(method),
        dice_(seed),
        windows_(has_windows ? random_windows(dice_, page_size_) : std::vector<WindowGroup>{}),
        decode_(layout_for(CellRole::kDecode), dice_, coverage),
        prefill_(std::in_place, layout_for(CellRole::kPrefill), dice_, coverage) {}

  void run() {
    constexpr int kRequests = 24;
    for (int event = 0; decode_.submitted() < kRequests || !settled(); ++event) {
      ASSERT_LT(event, 200'000) << "no progress";
      const int roll = dice_.between(1, 100);
      if (roll <= 5 && decode_.submitted() < kRequests) decode_.submit(dice_.one_in(8) ? "" : "p");
      if (roll == 6 && decode_.submitted() < kRequests) disturb();
      if (roll > 6 && roll <= 55) compute();
      if (roll > 55 && roll <= 80) converse();
      if (roll > 80) move_bytes();
      collect_messages();
      for (FakeCell* cell : {&decode_, &*prefill_}) {
        cell->scheduler().audit();
        cell->take_updates();
      }
      if (::testing::Test::HasFailure()) return;
    }
    coverage_["transferred tokens"] += decode_.scheduler().load().transferred_tokens;
    decode_.finish();
    prefill_->finish();
  }

 private:
  // One rank of the lane moves the bytes, and the others only answer.
  struct RankPull {
    int lane = 0;
    Pull pull;
    bool moves_bytes = false;
    std::optional<std::vector<uint64_t>> on_the_wire;
  };

  Layout layout_for(CellRole role) {
    Layout layout = random_layout(dice_);
    layout.role = role;
    layout.lane_width = dice_.between(1, 2);
    layout.limits.page_size = page_size_;
    add_speculation(method_, dice_, layout);
    add_windows(windows_, dice_, layout);
    return layout;
  }

  bool settled() {
    return decode_.scheduler().idle() && prefill_->scheduler().idle() && to_prefill_.empty();
  }

  void disturb() {
    const int roll = dice_.between(1, 12);
    if (roll <= 5) decode_.cancel();
    if (roll == 6) (dice_.one_in(2) ? decode_ : *prefill_).scheduler().flush_cache();
    if (roll == 7 || roll == 8) cut();
    if (roll == 9 && dice_.one_in(2)) {
      cut();
      exported_.clear();
      prefill_.emplace(Layout(prefill_->layout()), dice_, coverage_);
      ++restarts_;
    }
    if (roll > 9) prefill_->submit();
  }

  void compute() {
    const bool plans = dice_.one_in(2);
    if (dice_.one_in(2)) return plans ? static_cast<void>(prefill_->plan()) : prefill_->answer();
    if (!plans) return decode_.answer();
    const int ranks = decode_.layout().stages() * decode_.layout().lane_width;
    for (const auto& [lane, pull] : decode_.plan()) {
      for (int rank = 0; rank < ranks; ++rank) rank_pulls_.push_back({lane, pull, rank == 0});
      coverage_["pulls beside later chunks"] += prefill_->scheduler().load().running > 0 ? 1 : 0;
    }
  }

  void collect_messages() {
    for (auto& [source, kv_request] : decode_.scheduler().take_kv_requests()) {
      if (std::holds_alternative<OpenLease>(kv_request.body)) asked_.insert(kv_request.lease_id);
      if (!asked_.contains(kv_request.lease_id)) continue;
      if (std::holds_alternative<ReleaseLease>(kv_request.body)) asked_.erase(kv_request.lease_id);
      if (!is_cut_) to_prefill_.push_back(std::move(kv_request));
    }
    for (KvReply& reply : prefill_->scheduler().take_kv_replies()) {
      if (!is_cut_) to_decode_.push_back(std::move(reply));
    }
  }

  void cut() {
    is_cut_ = true;
    to_prefill_.clear();
    to_decode_.clear();
  }

  // The prefill cell notices a cut first, and reuses pages that the other is still reading.
  void notice_cut() {
    for (const LeaseId lease_id : std::exchange(exported_, {})) {
      prefill_->scheduler().on_kv_request({lease_id, ReleaseLease{"cut"}});
    }
    if (!dice_.one_in(20)) return;
    for (const LeaseId lease_id : std::exchange(asked_, {})) {
      decode_.scheduler().on_kv_reply({link_}, {lease_id, LeaseRevoked{"cut"}});
      ++coverage_["leases cut"];
    }
    is_cut_ = false;
    ++link_;
  }

  void converse() {
    if (is_cut_) return notice_cut();
    if (!to_decode_.empty() && dice_.one_in(2)) {
      const KvReply reply = wire::decode<KvReply>(wire::encode(to_decode_.front()));
      to_decode_.pop_front();
      coverage_["leases revoked"] += std::holds_alternative<LeaseRevoked>(reply.body) ? 1 : 0;
      if (!std::holds_alternative<PageOffer>(reply.body)) asked_.erase(reply.lease_id);
      decode_.scheduler().on_kv_reply({link_}, reply);
    } else if (!to_prefill_.empty()) {
      const KvRequest kv_request = wire::decode<KvRequest>(wire::encode(to_prefill_.front()));
      to_prefill_.pop_front();
      const auto* ask = std::get_if<OpenLease>(&kv_request.body);
      if (ask != nullptr && std::ssize(ask->tokens) >= prefill_->max_length()) {
        return to_decode_.push_back({kv_request.lease_id, LeaseRevoked{"too long"}});
      }
      exported_.insert(kv_request.lease_id);
      coverage_["leases released"] += std::holds_alternative<ReleaseLease>(kv_request.body) ? 1 : 0;
      prefill_->scheduler().on_kv_request(kv_request);
    }
  }

  // Bytes are read at one time and written at any later one, whatever has happened in between.
  void move_bytes() {
    if (rank_pulls_.empty()) return;
    const auto rank_pull =
        std::next(rank_pulls_.begin(), dice_.between(0, static_cast<int>(rank_pulls_.size()) - 1));
    const Pull& pull = rank_pull->pull;
    // A restarted cell has another secret, and answers no read.
    const bool fails = dice_.one_in(60) || restarts_at(pull.source) != restarts_;
    if (rank_pull->moves_bytes && !rank_pull->on_the_wire && !fails) {
      std::vector<uint64_t>& bytes = rank_pull->on_the_wire.emplace();
      for (const PageTicket::Page page : pull.from.pages) {
        std::ranges::copy(prefill_->device(pull.from.lane).page(page.index),
                          std::back_inserter(bytes));
      }
      // A prefill rank withholds what follows the prompt.
      const int64_t page_size = std::ssize(bytes) / std::ssize(pull.from.pages);
      std::fill(bytes.end() - (page_size - pull.from.last_page_tokens), bytes.end(), 0);
      return;
    }
    if (rank_pull->on_the_wire) {
      if (!dice_.one_in(4)) return;
      auto bytes = rank_pull->on_the_wire->begin();
      for (const PageId page : pull.to) {
        for (uint64_t& row : decode_.device(rank_pull->lane).page(page.index)) row = *bytes++;
      }
      EXPECT_EQ(bytes, rank_pull->on_the_wire->end());
    }
    coverage_["pulls failed"] += fails ? 1 : 0;
    decode_.scheduler().on_pull_done(rank_pull->lane, {pull.serial, fails ? "lost" : ""});
    rank_pulls_.erase(rank_pull);
  }

  // How often the prefill cell had restarted when that link was last up.
  int restarts_at(KvSourceId link) {
    if (link.value == link_ && !is_cut_) restarts_by_link_[link] = restarts_;
    return restarts_by_link_.try_emplace(link, -1).first->second;
  }

  Coverage& coverage_;
  DraftMethod method_;
  Dice dice_;
  int32_t page_size_ = dice_.between(1, 5);
  std::vector<WindowGroup> windows_;
  FakeCell decode_;
  std::optional<FakeCell> prefill_;
  int restarts_ = 0;

  int64_t link_ = 0;
  bool is_cut_ = false;
  std::map<KvSourceId, int> restarts_by_link_;
  std::set<LeaseId> asked_;  // As each end of the link knows them.
  std::set<LeaseId> exported_;
  std::deque<KvRequest> to_prefill_;
  std::deque<KvReply> to_decode_;
  std::list<RankPull> rank_pulls_;
};

void simulate_pairs(DraftMethod method, uint64_t seeds, size_t mechanisms,
                    bool has_windows = false) {
  Coverage coverage;
  const uint64_t first = first_seed(seeds);
  for (uint64_t seed = first; seed < first + seeds && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Pair(seed, method, has_windows, coverage).run();
  }
  if (first > 1) return;  // The counts below are for the first range.
  EXPECT_EQ(coverage.size(), mechanisms);
  for (const auto& [mechanism, count] : coverage) EXPECT_GT(count, 20) << mechanism;
}

TEST(Transfer, ACancelledRequestKeepsItsLeaseUntilEveryRankHasRead) {
  Dice dice(1);
  Coverage coverage;
  Layout layout{.lanes = 1, .stage_layers = std::vector<Range>(1)};
  layout.limits = {.page_size = 4,
                   .max_running = 2,
                   .max_step_tokens = 8,
                   .max_samples = 2,
                   .steps_in_flight = 2};
  layout.role = CellRole::kDecode;
  layout.lane_width = 2;
  FakeCell cell(layout, dice, coverage, /*tokens=*/32);
  Scheduler& scheduler = cell.scheduler();
  Request request{.prompt = {1, 2, 3}, .max_tokens = 1};
  request.kv_source = "p";
  const RequestId id = cell.submit(request);
  cell.plan();
  cell.answer();
  const LeaseId lease = scheduler.take_kv_requests().at(0).kv_request.lease_id;
  scheduler.on_kv_reply({0}, {lease, PageOffer{{.pages = {{0, 1}}}}});
  const auto [lane, pull] = cell.plan().at(0);

  cell.cancel(id);
  for (int rank = 0; rank < layout.stages() * layout.lane_width; ++rank) {
    EXPECT_TRUE(scheduler.take_kv_requests().empty()) << "before rank " << rank;
    scheduler.on_pull_done(lane, {pull.serial, ""});
  }
  const auto sent = scheduler.take_kv_requests();
  ASSERT_EQ(sent.size(), 1);
  EXPECT_TRUE(std::holds_alternative<ReleaseLease>(sent[0].kv_request.body));
}

TEST(TransferSimulation, EveryRequestGetsWhatItWouldAlone) {
  simulate_pairs(DraftMethod::kNone, 200, 19);
}

TEST(TransferSimulation, ADraftLayersCacheArrivesToo) {
  simulate_pairs(DraftMethod::kMtp, 200, 22);
}

TEST(TransferSimulation, WindowsArriveToo) {
  simulate_pairs(DraftMethod::kNone, 220, 21, /*has_windows=*/true);
  simulate_pairs(DraftMethod::kMtp, 220, 24, /*has_windows=*/true);
}

}  // namespace
}  // namespace lockstep::test
