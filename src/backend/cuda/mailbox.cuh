#pragma once

#include "backend/cuda/cluster.cuh"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/send.cuh"

namespace lockstep::cuda {

// Shared memory that any block of a cluster may write, and whose own block waits until so many
// bytes have come. Unlike sync_cluster(), that waits for nobody's other loads and stores. The users
// must see to it that nothing is sent before the last contents have been read. From Hopper on.
template <class Contents>
struct Mailbox {
  alignas(16) Contents contents;
  Barrier barrier;

  // One thread calls it for each delivery, before or after the bytes have come.
  __device__ void expect(int bytes) { barrier.arrive_expecting(bytes); }

  // Deliveries count from 0.
  __device__ void wait(int delivery) { barrier.wait(delivery % 2); }

  // Writes `value` to the same place of the contents in one of the cluster's blocks.
  __device__ void send(float4 value, const void* place, int block) const {
    send_to_block(block, shared_address(place), {value.x, value.y, value.z, value.w},
                  barrier.address());
  }
};

// All threads of the cluster call both, in this order, before any of them uses a mailbox.
template <class... Contents>
__device__ void open_mailboxes(Mailbox<Contents>&... mailboxes) {
  if (threadIdx.x == 0) {
    (mailboxes.barrier.init(1), ...);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  arrive_in_cluster();
}

__device__ inline void await_mailboxes() {
  wait_for_cluster();
}

}  // namespace lockstep::cuda
