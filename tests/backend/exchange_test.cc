#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backend/expert_cases.h"
#include "program/packet.h"

// The two ends of a counted exchange, and of the hop between nodes.
namespace lockstep::test {
namespace {

using enum Bench::Role;

struct PackCase {
  int32_t experts = 0;
  int64_t members = 0;
  int64_t top_k = 0;
  Range chosen;  // Rows choose among these experts.
  int32_t shares = 1;
  int32_t share = 0;
  int64_t hidden = 88;
  int32_t first_expert = 0;
};

// Extents::sent is 0 for a lone Pack, which runs before its rows are counted.
void check_pack(const Platform& platform, const PackCase& p,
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
        .share = p.share,
        .first_expert = p.first_expert};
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
  check_pack(GetParam(), {256, 32, 8, {0, 256}}, {1, 2, 17, 64, 300, 1030, 5});
  check_pack(GetParam(), {8, 2, 6, {0, 8}}, {1, 33, 300});
  check_pack(GetParam(), {256, 8, 8, {0, 256}, 1, 0, 7168}, {1, 9});
  if (on_cpu()) check_pack(GetParam(), {7, 3, 2, {0, 7}, 1, 0, 13}, {1, 20});
}

TEST_P(Ops, PackForUnevenAndEmptyMembers) {
  check_pack(GetParam(), {160, 64, 6, {0, 160}}, {1, 100});
  check_pack(GetParam(), {256, 320, 8, {0, 256}}, {3, 100});
}

TEST_P(Ops, PackTakesOnlyItsShareOfTheLane) {
  check_pack(GetParam(), {64, 16, 6, {0, 64}, 4, 0}, {1, 3, 101});
  check_pack(GetParam(), {64, 16, 6, {0, 64}, 4, 3}, {101, 1, 3, 4});
}

TEST_P(Ops, PackWithEveryRowForOneMember) {
  check_pack(GetParam(), {64, 8, 6, {40, 48}}, {1, 17, 1030});
}

TEST_P(Ops, PackPassesOverTheExpertsOfOtherNodes) {
  check_pack(GetParam(), {32, 8, 8, {-1, 256}, 1, 0, 88, 64}, {1, 17, 700});
}

struct PacketCase {
  int32_t experts = 0;
  int32_t nodes = 0;
  int32_t node_ranks = 0;
  int64_t top_k = 0;
  int64_t hidden = 88;
  std::optional<ScaleFormat> fp8;
  int32_t shares = 1;
  int32_t share = 0;
};

// Each 128 values are E4M3 numbers, the largest among them, times a power of two.
void make_exact_in_fp8(Matrix& matrix) {
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
    const uint64_t group = random_bits(1, i / 128);
    const auto code = static_cast<uint8_t>(random_bits(2, i));
    const bool largest = i % 128 == static_cast<int64_t>(group % 128) || (code & 0x7f) == 0x7f;
    matrix.values[i] =
        std::ldexp(largest ? 448 : f8e4m3_to_float(code), static_cast<int>(group >> 32 & 15) - 14);
  }
}

// A rank reads its own packets, as if every node had sent it the piece that it has for that node.
void check_packets(const Platform& platform, const PacketCase& p,
                   const std::vector<int32_t>& row_counts) {
  Bench bench(platform,
              fmt::format("top {} of {} experts on {} nodes", p.top_k, p.experts, p.nodes),
              steps_of(row_counts));
  const int64_t most = p.nodes * ceil_div(std::ranges::max(row_counts), p.shares);
  const auto on_rail = [&](Bench::Role role, const char* name, int64_t cols, DType dtype) {
    return bench.activation(role, name, cols,
                            {.rows = Rows::kRailReceived, .dtype = dtype, .capacity = most});
  };
  const Choices choices = random_choices(bench, p.top_k, {0, p.experts});
  const op::RoutedRows in{bench.input(p.hidden), choices.experts, choices.weights};
  if (p.fp8) make_exact_in_fp8(bench[in.values]);
  const Packet packet{static_cast<int>(p.hidden), static_cast<int>(p.top_k),
                      p.fp8 ? 1 : static_cast<int>(size_of(platform.activations))};
  const op::WritePackets write{
      in,
      bench.activation(kOutput, "places", p.nodes, {.dtype = DType::kI32}),
      bench.activation(kOutput, "counts", p.nodes,
                       {.rows = Rows::kFixed, .dtype = DType::kI32, .capacity = 1}),
      on_rail(kScratch, "packets", packet.words(), DType::kI32),
      p.experts,
      p.node_ranks,
      p.shares,
      p.share,
      p.fp8};
  bench.add("write", write);
  bench.add("read", op::ReadPackets{write.packets,
                                    write.counts,
                                    {on_rail(kOutput, "values", p.hidden, platform.activations),
                                     on_rail(kOutput, "chosen", p.top_k, DType::kI32),
                                     on_rail(kOutput, "chosen weights", p.top_k, DType::kF32)},
                                    p.fp8.has_value()});
  for (Batch& batch : bench.batches()) {
    const auto share = static_cast<int32_t>(split(batch.extents.tokens, p.shares, p.share).size());
    for (int32_t node = 1; node <= p.nodes; ++node) batch.extents.rail_ends.push_back(node * share);
  }
  bench.check_all();
}

TEST_P(Ops, PacketsGoOnceToEachNodeThatNeedsThem) {
  check_packets(GetParam(), {256, 9, 8, 8}, {1, 17, 600, 2});
  check_packets(GetParam(), {7, 3, 4, 2}, {1, 20});  // The last node has no expert.
  check_packets(GetParam(), {64, 2, 4, 6, 88, {}, 4, 3}, {101, 4, 7});
}

TEST_P(Ops, PacketsInFp8) {
  check_packets(GetParam(), {256, 4, 8, 8, 7168, ScaleFormat::kFloat32}, {1, 9});
  check_packets(GetParam(), {16, 2, 2, 3, 384, ScaleFormat::kPowerOfTwo}, {70});
}

}  // namespace
}  // namespace lockstep::test
