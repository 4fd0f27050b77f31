#include "comm/ucx/schedule.h"

#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/range.h"
#include "comm/common.h"

namespace lockstep::ucx {
namespace {

// Up to this many bytes for each member, the number of messages costs more than their size.
constexpr int64_t kSmallPieceBytes = 4096;

class Builder {
 public:
  Builder(const Collective& collective, int me, std::vector<float>& scratch)
      : collective_(collective),
        me_(me),
        size_(static_cast<int>(collective.counts.size())),
        power_(static_cast<int>(std::bit_floor(collective.counts.size()))),
        width_(size_of(collective.dtype)),
        in_(static_cast<const std::byte*>(collective.in)),
        out_(static_cast<std::byte*>(collective.out)),
        scratch_(scratch) {}

  std::vector<Round> build() && {
    const int64_t count = collective_.counts[me_];
    const bool small = count * width_ <= kSmallPieceBytes * size_;
    switch (collective_.pattern) {
      case op::Pattern::kAllReduce:
        small ? all_reduce_by_doubling(count) : all_reduce_by_pieces(even_pieces(count));
        break;
      case op::Pattern::kBroadcast:
        small ? broadcast_by_tree(count) : broadcast_by_pieces(even_pieces(count));
        break;
      case op::Pattern::kTransfer:
        broadcast_by_tree(count);
        break;
      case op::Pattern::kGather:
        gather(comm::end_to_end(collective_.counts));
        break;
      case op::Pattern::kAllGather:
        all_gather(comm::end_to_end(collective_.counts));
        break;
      case op::Pattern::kReduceScatter:
        reduce_scatter(comm::end_to_end(collective_.counts), out_);
        break;
      case op::Pattern::kCounts:
      case op::Pattern::kDispatch:
      case op::Pattern::kReturn:
      case op::Pattern::kMove:
        all_to_all(comm::in_rooms(collective_.counts, collective_.in_rooms),
                   comm::in_rooms(collective_.arrivals, collective_.out_rooms));
        break;
    }
    return std::move(rounds_);
  }

 private:
  using Pieces = std::vector<Range>;

  // Recursive doubling: log2(size) rounds of the whole buffer.
  void all_reduce_by_doubling(int64_t count) {
    if (me_ >= power_) {
      next_round();
      send(me_ - power_, out_, count);
      next_round();
      receive(me_ - power_, out_, count);
      return;
    }
    std::byte* const theirs = reserve(count);
    const auto add_from = [&](int member) {
      next_round();
      receive(member, theirs, count);
      add(out_, theirs, out_, count);
    };
    const bool has_extra = me_ + power_ < size_;
    if (has_extra) add_from(me_ + power_);
    for (int distance = 1; distance < power_; distance *= 2) {
      add_from(me_ ^ distance);
      send(me_ ^ distance, out_, count);
    }
    if (has_extra) {
      next_round();
      send(me_ + power_, out_, count);
    }
  }

  // Each member sends less than twice the buffer, at any group size.
  void all_reduce_by_pieces(const Pieces& pieces) {
    reduce_scatter(pieces, out_at(pieces[me_]));
    exchange(pieces, 0);
  }

  // A binomial tree: those that have the data double in each round.
  void broadcast_by_tree(int64_t count) {
    const int reach = static_cast<int>(std::bit_floor(static_cast<unsigned>(me_)));
    if (me_ > 0) {
      next_round();
      receive(me_ - reach, out_, count);
    }
    next_round();
    for (int distance = me_ == 0 ? 1 : 2 * reach; me_ + distance < size_; distance *= 2) {
      send(me_ + distance, out_, count);
    }
  }

  void broadcast_by_pieces(const Pieces& pieces) {
    next_round();
    if (me_ > 0) {
      receive(0, out_at(pieces[me_]), pieces[me_].size());
    } else {
      for (int member = 1; member < size_; ++member) {
        send(member, out_at(pieces[member]), pieces[member].size());
      }
    }
    exchange(pieces, 1);
  }

  void gather(const Pieces& pieces) {
    next_round();
    if (me_ > 0) {
      send(0, in_, pieces[me_].size());
      return;
    }
    place_own(pieces[me_]);
    for (int member = 1; member < size_; ++member) {
      receive(member, out_at(pieces[member]), pieces[member].size());
    }
  }

  void all_gather(const Pieces& pieces) {
    place_own(pieces[me_]);
    exchange(pieces, 0);
  }

  void all_to_all(const Pieces& given, const Pieces& taken) {
    if (!given[me_].empty()) {
      std::memcpy(out_at(taken[me_]), in_at(given[me_]), given[me_].size() * width_);
    }
    next_round();
    for (int offset = 1; offset < size_; ++offset) {
      const int member = (me_ + offset) % size_;
      send(member, in_at(given[member]), given[member].size());
      receive(member, out_at(taken[member]), taken[member].size());
    }
  }

  // Each member's piece of `out` goes to every other member from `first_taker` on.
  void exchange(const Pieces& pieces, int first_taker) {
    next_round();
    for (int offset = 1; offset < size_; ++offset) {
      const int member = (me_ + offset) % size_;  // So that not all begin with the same one.
      if (member >= first_taker) send(member, out_at(pieces[me_]), pieces[me_].size());
      if (me_ >= first_taker) receive(member, out_at(pieces[member]), pieces[member].size());
    }
  }

  void reduce_scatter(const Pieces& pieces, std::byte* result) {
    const int64_t count = pieces[me_].size();
    std::byte* const places = reserve(count * size_);
    const auto place = [&](int member) { return places + member * count * width_; };
    std::vector<const std::byte*> terms(size_);
    terms[me_] = in_at(pieces[me_]);

    next_round();
    for (int offset = 1; offset < size_; ++offset) {
      const int member = (me_ + offset) % size_;
      send(member, in_at(pieces[member]), pieces[member].size());
      receive(member, place(member), count);
      terms[member] = place(member);
    }
    const auto merge = [&](int into, int from, std::byte* sum) {
      add(std::exchange(terms[into], sum), terms[from], sum, count);
    };
    for (int member = power_; member < size_; ++member) {
      merge(member - power_, member, place(member - power_));
    }
    for (int distance = 1; distance < power_; distance *= 2) {
      for (int member = 0; member < power_; member += 2 * distance) {
        merge(member, member + distance, 2 * distance == power_ ? result : place(member));
      }
    }
  }

  Pieces even_pieces(int64_t count) const {
    Pieces pieces(size_);
    for (int member = 0; member < size_; ++member) pieces[member] = split(count, size_, member);
    return pieces;
  }

  const std::byte* in_at(Range piece) const { return in_ + piece.begin * width_; }
  std::byte* out_at(Range piece) const { return out_ + piece.begin * width_; }

  void place_own(Range piece) const {
    if (!piece.empty() && in_ != out_at(piece)) {
      std::memmove(out_at(piece), in_, piece.size() * width_);
    }
  }

  std::byte* reserve(int64_t count) {
    LOCKSTEP_CHECK(collective_.dtype == DType::kF32);
    if (std::ssize(scratch_) < count) scratch_ = std::vector<float>(count);
    return reinterpret_cast<std::byte*>(scratch_.data());
  }

  void next_round() { rounds_.emplace_back(); }

  // Both ends know every count, so both leave out the same empty messages.
  void send(int member, const std::byte* data, int64_t count) {
    if (count > 0) rounds_.back().sends.push_back({member, std::span(data, count * width_)});
  }

  void receive(int member, std::byte* data, int64_t count) {
    if (count > 0) rounds_.back().receives.push_back({member, std::span(data, count * width_)});
  }

  void add(const std::byte* left, const std::byte* right, std::byte* out, int64_t count) {
    rounds_.back().sums.push_back({reinterpret_cast<const float*>(left),
                                   reinterpret_cast<const float*>(right),
                                   reinterpret_cast<float*>(out), count});
  }

  const Collective& collective_;
  int me_;
  int size_;
  int power_;      // The largest power of two within size_.
  int64_t width_;  // Bytes in an element.
  const std::byte* in_;
  std::byte* out_;
  std::vector<float>& scratch_;
  std::vector<Round> rounds_;
};

}  // namespace

void Sum::run() const {
  for (int64_t i = 0; i < count; ++i) out[i] = left[i] + right[i];
}

std::vector<Round> schedule(const Collective& collective, int me, std::vector<float>& scratch) {
  LOCKSTEP_CHECK(collective.counts.size() >= 2 && me >= 0 && me < std::ssize(collective.counts));
  return Builder(collective, me, scratch).build();
}

}  // namespace lockstep::ucx
