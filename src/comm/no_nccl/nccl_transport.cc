#include "base/error.h"
#include "comm/transport.h"

namespace lockstep {

std::unique_ptr<Transport> make_nccl_transport(const Layout&, const TransportOptions&) {
  fail_input("this build has no NCCL: build with -DLOCKSTEP_CUDA=ON, or use --device cpu");
}

}  // namespace lockstep
