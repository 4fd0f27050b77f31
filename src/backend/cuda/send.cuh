#pragma once

#include <cstdint>

// Stores into the shared memory of one of the cluster's blocks, from Hopper on. The bytes count
// towards a Barrier there, so unlike sync_cluster() this waits for no other store. Both addresses
// are those of the same variables in this block.
namespace lockstep::cuda {

__device__ inline uint32_t address_in_block(uint32_t own, int block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(own) : "r"(block));
  return own;
}

__device__ inline void send_to_block(int block, uint32_t place, int32_t value, uint32_t barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   address_in_block(place, block)),
               "r"(value), "r"(address_in_block(barrier, block))
               : "memory");
}

__device__ inline void send_to_block(int block, uint32_t place, const float (&values)[4],
                                     uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address_in_block(place, block)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]),
      "r"(address_in_block(barrier, block))
      : "memory");
}

}  // namespace lockstep::cuda
