#include "comm/peer/peer_links.h"

#include "base/error.h"

namespace lockstep {

std::unique_ptr<PeerLinks> make_cuda_peer_links(const Layout&, const Program&,
                                                const TransportOptions&, Progress&) {
  fail_input("this build has no CUDA: build with -DLOCKSTEP_CUDA=ON, or use --device cpu");
}

}  // namespace lockstep
