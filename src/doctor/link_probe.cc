#include "doctor/link_probe.h"

#include <algorithm>
#include <limits>
#include <thread>

#include "base/error.h"
#include "comm/transport.h"
#include "preflight/driver.h"

namespace lockstep::checkup {
namespace {

using preflight::CudaDriver;
using Words = std::vector<uint32_t>;

constexpr int64_t kCpuWords = (8 << 20) / sizeof(uint32_t);
constexpr int64_t kGpuWords = (64 << 20) / sizeof(uint32_t);

Words pattern_of(int side, int64_t count) {
  Words words(count);
  for (int64_t i = 0; i < count; ++i)
    words[i] = static_cast<uint32_t>(2 * i + side + 1) * 0x9e3779b1U;
  return words;
}

Layout pair_layout(const ProbeSetup& setup) {
  Layout layout{.device = setup.gpu ? Device::kCuda : Device::kCpu,
                .nodes = setup.same_node ? 1 : 2,
                .lane_width = 2,
                .stage_layers = {{0, 1}}};
  layout.groups = {{"the pair", {RankId{0}, RankId{1}}}};
  return layout;
}

class Prober {
 public:
  explicit Prober(const ProbeSetup& setup)
      : side_(setup.side),
        layout_(pair_layout(setup)),
        given_(pattern_of(side_, setup.gpu ? kGpuWords : kCpuWords)),
        taken_(given_.size()) {
    const TransportOptions options{.rank = {side_},
                                   .deadline = setup.deadline,
                                   .local_address = setup.address,
                                   .shares_gpu = setup.same_gpu,
                                   .point_to_point = {{GroupId{0}, op::Pattern::kCounts}}};
    if (setup.gpu) {
      cuda_.emplace().use(*setup.gpu);
      given_on_gpu_ = cuda_->allocate(bytes());
      taken_on_gpu_ = cuda_->allocate(bytes());
      cuda_->call("cuMemcpyHtoD_v2", given_on_gpu_, given_.data(), bytes());
    }
    transport_ =
        cuda_ ? make_nccl_transport(layout_, options) : make_ucx_transport(layout_, options);
  }

  Transport& transport() { return *transport_; }

  LinkSpeed measure() {
    const LinkSpeed speed{best_seconds(2, 30) * 1e6, bytes() / best_seconds(std::ssize(given_), 2)};
    if (cuda_) cuda_->call("cuMemcpyDtoH_v2", taken_.data(), taken_on_gpu_, bytes());
    const Words expected = pattern_of(1 - side_, std::ssize(taken_));
    if (const auto wrong = std::ranges::mismatch(taken_, expected).in1; wrong != taken_.end()) {
      fail(ErrorKind::kSystem, "the data arrived wrong, from byte {} on",
           (wrong - taken_.begin()) * sizeof(uint32_t));
    }
    return speed;
  }

 private:
  size_t bytes() const { return given_.size() * sizeof(uint32_t); }

  // Of one trade. The first batch also pays for whatever the transport sets up late.
  double best_seconds(int64_t words, int trades) {
    constexpr int kBatches = 4;
    std::vector<int64_t> counts(2);
    counts[1 - side_] = words;
    const Collective trade{.pattern = op::Pattern::kDispatch,
                           .group = {0},
                           .dtype = DType::kI32,
                           .counts = counts,
                           .in = cuda_ ? reinterpret_cast<void*>(given_on_gpu_) : given_.data(),
                           .out = cuda_ ? reinterpret_cast<void*>(taken_on_gpu_) : taken_.data(),
                           .arrivals = counts};
    double best = std::numeric_limits<double>::infinity();
    for (int batch = 0; batch < kBatches; ++batch) {
      const Clock::time_point start = Clock::now();
      for (int i = 0; i < trades; ++i) transport_->finish(transport_->start(trade));
      // The parent bounds this wait.
      for (; cuda_ && !cuda_->idle(); std::this_thread::yield()) transport_->check();
      best = std::min(best, seconds_since(start) / trades);
    }
    return best;
  }

  int side_;
  Layout layout_;
  Words given_;
  Words taken_;
  std::optional<CudaDriver> cuda_;
  CudaDriver::Address given_on_gpu_ = 0;
  CudaDriver::Address taken_on_gpu_ = 0;
  std::unique_ptr<Transport> transport_;
};

}  // namespace

void probe_link(const ProbeSetup& setup, preflight::ProbeProcess::Parent& parent) {
  Prober prober(setup);
  std::vector<std::string> addresses(2, prober.transport().address());
  parent.send(addresses[0]);
  addresses[1 - setup.side] = parent.receive();
  prober.transport().connect(addresses);
  parent.send(wire::encode(prober.measure()));
  parent.receive();  // The other side may need this one until the parent ends both.
}

}  // namespace lockstep::checkup
