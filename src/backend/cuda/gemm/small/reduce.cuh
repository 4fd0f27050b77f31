#pragma once

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/gemm/small/fetch.cuh"
#include "backend/cuda/send.cuh"

// How the blocks of a cluster add up their parts of k. A fragment is a warp's sums for 8 rows of
// input, and the blocks own the fragments in turn. Each warp sends its terms straight into the
// owner's shared memory, and the owner adds them in a fixed order.
namespace lockstep::cuda::small {

inline constexpr int kFragmentBytes = kWarpSize * sizeof(float4);

constexpr int fragments_of_panel(int tile_rows) {
  return kPanelRows / kWarpRows * tile_rows / 8;
}

// What a block is sent is float4 [owned fragments, panels, parts, lanes]. For a low tile it follows
// the stages, and else it lies over them.
constexpr bool has_own_inbox(int tile_rows) {
  return tile_rows <= 16;
}

constexpr int inbox_bytes(const Shape& shape, int panels) {
  return (fragments_of_panel(shape.tile_rows) + shape.parts - 1) * panels * kFragmentBytes;
}

// For the warps that multiply.
template <int kRows>
class Reduction {
 public:
  static constexpr int kPerWarp = kRows / 8;  // Fragments.

  __device__ explicit Reduction(const Block<kRows>& block)
      : block_(block),
        panels_(settled(panels_of(block.job.list.gemm))),
        upper_(settled_in_lane(upper_row(lane() / 4))) {
    const unsigned first = threadIdx.x % kWarpgroupSize / kWarpSize * kPerWarp;
    const int panel = threadIdx.x / kWarpgroupSize;
    owned_ = settled((fragments_of_panel(kRows) - blockIdx.x + parts() - 1) / parts());
    first_owner_ = settled(first % parts());
    first_slot_ = settled((first / parts() * panels_ + panel) * parts() + blockIdx.x);
    if (parts() == 1) return;
    if (threadIdx.x == 0) {
      block.barriers.arrived.init(1);
      block.barriers.arrived.arrive_expecting(owned_ * panels_ * parts() * kFragmentBytes);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    if (has_own_inbox(kRows)) arrive_in_cluster();
  }

  // Whether the cluster's barrier comes before the work, so that the other warps must take part.
  static __device__ bool meets_early() { return has_own_inbox(kRows) && parts() > 1; }

  __device__ void finish(const float (&sums)[kPerWarp][4]) const {
    if (parts() == 1 && panels_ == 1) return store_own(sums);
    exchange(sums);
    store();
  }

 private:
  static __device__ unsigned parts() { return gridDim.x; }

  __device__ void store_own(const float (&sums)[kPerWarp][4]) const {
    const int col = block_.first_col + first_row_of_warp() + (upper_ & ~1);
#pragma unroll
    for (int i = 0; i < 2 * kPerWarp; ++i) {
      store_pair(i / 2 * 8 + lane() % 4 * 2 + i % 2, col, sums[i / 2][i % 2],
                 sums[i / 2][2 + i % 2]);
    }
  }

  // Returns once the block has all terms of its own fragments. First, all inboxes must be free.
  __device__ void exchange(const float (&sums)[kPerWarp][4]) const {
    int slot = first_slot_;
    if (parts() == 1) {
      sync_threads(1, panels_ * kWarpgroupSize);
#pragma unroll
      for (const auto& terms : sums) {
        at_shared<float4>(address_of(slot)) = {terms[0], terms[1], terms[2], terms[3]};
        slot += panels_;
      }
      return sync_threads(1, panels_ * kWarpgroupSize);
    }
    if (!has_own_inbox(kRows)) arrive_in_cluster();
    wait_for_cluster();
    int owner = first_owner_;
#pragma unroll
    for (const auto& terms : sums) {
      send_to_block(owner, address_of(slot), terms, block_.barriers.arrived.address());
      if (++owner < parts()) continue;
      owner = 0;
      slot += panels_ * parts();
    }
    block_.barriers.arrived.wait(0);
  }

  __device__ void store() const {
#pragma unroll 1
    for (int own = threadIdx.x / kWarpSize; own < owned_;
         own += panels_ * kWarpgroupSize / kWarpSize) {
      const unsigned fragment = own * parts() + blockIdx.x;
      const int row = fragment % kPerWarp * 8 + lane() % 4 * 2;
      const int col = block_.first_col + fragment / kPerWarp * kWarpRows + (upper_ & ~1);
      float4 sums = total(own * panels_);
      if (panels_ > 1) {
        const float4 up = total(own * panels_ + 1);
        const auto gate = [&](float a, float b) { return block_.job.list.gate({}, a, b); };
        sums = {gate(sums.x, up.x), gate(sums.y, up.y), gate(sums.z, up.z), gate(sums.w, up.w)};
      }
      store_pair(row, col, sums.x, sums.z);
      store_pair(row + 1, col, sums.y, sums.w);
    }
  }

  __device__ uint32_t address_of(int slot) const {
    return block_.inbox + slot * kFragmentBytes + lane() * sizeof(float4);
  }

  __device__ float4 total(int index) const {
    const float4* terms = &at_shared<float4>(address_of(index * parts()));
    float4 sum = terms[0];
#pragma unroll
    for (int part = 1; part < kMostParts; ++part) {
      if (part % 2 == 0 && part >= parts()) break;
      const float4 term = part < parts() ? terms[part * kWarpSize] : float4{};
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    return sum;
  }

  __device__ void store_pair(int row, int col, float upper, float lower) const {
    const Product& product = block_.product;
    const float2 pair = upper_ % 2 == 0 ? float2{upper, lower} : float2{lower, upper};
    const unsigned index = static_cast<unsigned>((block_.first_row + row) * product.n + col) / 2;
    const bool exists = row < block_.rows() && col < product.n;
    const bool floats = block_.job.list.gemm.epilogue == Epilogue::kStoreFloat;
    if (exists && floats) static_cast<float2*>(product.out)[index] = pair;
    if (exists && !floats) static_cast<uint32_t*>(product.out)[index] = pack_bf16(pair.x, pair.y);
  }

  const Block<kRows>& block_;
  int panels_;  // Gate and up have the same owner.
  int upper_;
  int owned_;
  int first_owner_;  // Of this warp's fragments,
  int first_slot_;   // and where its term lies there.
};

}  // namespace lockstep::cuda::small
