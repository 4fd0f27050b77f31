#include <fmt/core.h>

#include <algorithm>

#include "backend/expert_cases.h"

// The two ends of a counted exchange.
namespace lockstep::test {
namespace {

using enum Bench::Role;

struct Parcels {
  int32_t experts = 0;
  int64_t members = 0;
  int64_t top_k = 0;
  Range chosen;  // Rows choose among these experts.
  int32_t shares = 1;
  int32_t share = 0;
  int64_t hidden = 88;
};

// Extents::sent is 0 for a lone Pack, which runs before its rows are counted.
void check_parcels(const Platform& platform, const Parcels& p,
                   const std::vector<int32_t>& row_counts) {
  for (const bool unpacks : {false, true}) {
    Bench bench(platform,
                fmt::format("top {} of {} experts on {} members, share {} of {}", p.top_k,
                            p.experts, p.members, p.share, p.shares),
                steps_of(row_counts));
    const int64_t most =
        ceil_div(std::ranges::max(row_counts), p.shares) * std::min(p.top_k, p.members);
    const auto sent = [&](Bench::Role role, const char* name, int64_t cols, DType dtype) {
      return bench.activation(role, name, cols,
                              {.rows = Rows::kSent, .dtype = dtype, .capacity = most});
    };
    const Choices choices = random_choices(bench, p.top_k, p.chosen);
    const op::Pack pack{
        .in = bench.input(p.hidden),
        .experts = choices.experts,
        .weights = choices.weights,
        .places = bench.activation(kOutput, "places", p.top_k, {.dtype = DType::kI32}),
        .counts = bench.activation(kOutput, "counts", p.members,
                                   {.rows = Rows::kFixed, .dtype = DType::kI32, .capacity = 1}),
        .sent = sent(kOutput, "sent", p.hidden, platform.activations),
        .sent_experts = sent(kOutput, "sent experts", p.top_k, DType::kI32),
        .sent_weights = sent(kOutput, "sent weights", p.top_k, DType::kF32),
        .expert_count = p.experts,
        .shares = p.shares,
        .share = p.share};
    bench.add("pack", pack);
    if (unpacks) {
      bench.add("unpack", op::Unpack{sent(kInput, "returned", p.hidden, platform.activations),
                                     pack.places, bench.activation(kUpdated, "out", p.hidden, {})});
      for (Batch& batch : bench.batches()) batch.extents.sent = static_cast<int32_t>(most);
    }
    bench.check_all();
  }
}

TEST_P(Ops, PackAndUnpack) {
  check_parcels(GetParam(), {256, 32, 8, {0, 256}}, {1, 2, 17, 64, 300, 1030, 5});
  check_parcels(GetParam(), {8, 2, 6, {0, 8}}, {1, 33, 300});
  check_parcels(GetParam(), {256, 8, 8, {0, 256}, 1, 0, 7168}, {1, 9});
  if (on_cpu()) check_parcels(GetParam(), {7, 3, 2, {0, 7}, 1, 0, 13}, {1, 20});
}

TEST_P(Ops, PackForUnevenAndEmptyMembers) {
  check_parcels(GetParam(), {160, 64, 6, {0, 160}}, {1, 100});
  check_parcels(GetParam(), {256, 320, 8, {0, 256}}, {3, 100});
}

TEST_P(Ops, PackTakesOnlyItsShareOfTheLane) {
  check_parcels(GetParam(), {64, 16, 6, {0, 64}, 4, 0}, {1, 3, 101});
  check_parcels(GetParam(), {64, 16, 6, {0, 64}, 4, 3}, {101, 1, 3, 4});
}

TEST_P(Ops, PackWithEveryRowForOneMember) {
  check_parcels(GetParam(), {64, 8, 6, {40, 48}}, {1, 17, 1030});
}

}  // namespace
}  // namespace lockstep::test
