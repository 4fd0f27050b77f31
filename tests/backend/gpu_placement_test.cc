#include "backend/gpu_placement.h"

#include <gtest/gtest.h>

#include <vector>

#include "support/errors.h"

namespace lockstep {
namespace {

using test::fails_with;

TEST(GpuPlacement, RefusesMoreRanksThanGpus) {
  EXPECT_EQ(place_on_gpu({.first_gpu = 4, .local_rank = 3, .local_ranks = 4}, 8).ordinal, 7);
  EXPECT_TRUE(fails_with([] { place_on_gpu({.local_ranks = 8}, 4); },
                         {"need 8 GPUs, and it shows 4", "--share-gpus"}));
  // The second cell of a machine would land on the first one's GPUs.
  EXPECT_TRUE(fails_with([] { place_on_gpu({.first_gpu = 8}, 8); }, {"from GPU 8 on, need 9"}));
}

TEST(GpuPlacement, CountsTheRanksOnEachGpu) {
  for (const int visible : {1, 2, 3, 8}) {
    for (const int first : {0, 1, 4, 9}) {
      for (const int ranks : {1, 2, 4, 7, 16}) {
        std::vector<int> on_gpu(visible);
        for (int rank = 0; rank < ranks; ++rank) ++on_gpu[(first + rank) % visible];
        for (int rank = 0; rank < ranks; ++rank) {
          const GpuPlacement place = place_on_gpu(
              {.first_gpu = first, .local_rank = rank, .local_ranks = ranks, .share_gpus = true},
              visible);
          ASSERT_EQ(place.ordinal, (first + rank) % visible);
          ASSERT_EQ(place.sharers, on_gpu[place.ordinal]);
        }
      }
    }
  }
}

}  // namespace
}  // namespace lockstep
