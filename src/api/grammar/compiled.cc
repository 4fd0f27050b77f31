#include "api/grammar/compiled.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <condition_variable>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

// A grammar may work at normal priority while it has credit, which each mask adds to.
constexpr double kMostCreditSeconds = 0.02;
constexpr double kCreditSecondsPerMask = 0.002;
constexpr double kBackgroundTurnSeconds = 0.05;
constexpr Milliseconds kLongestRunOfMasks{1};
constexpr int64_t kLearnedBytesWhenFull = int64_t{2} << 20;

size_t worker_count() {
  return std::clamp(std::thread::hardware_concurrency() / 4, 2U, 8U);
}

}  // namespace

// On Linux, niceness belongs to a thread.
void move_this_thread_to_background() {
  thread_local bool moved = false;
  if (std::exchange(moved, true)) return;
  setpriority(PRIO_PROCESS, gettid(), std::min(getpriority(PRIO_PROCESS, gettid()) + 10, 19));
}

struct GrammarRuntime::Workers {
  boost::asio::thread_pool normal{worker_count()};
  boost::asio::thread_pool background{worker_count() / 2};
};

GrammarRuntime::GrammarRuntime(GrammarLimits limits)
    : limits(limits), workers(std::make_unique<Workers>()) {}

GrammarRuntime::~GrammarRuntime() = default;

void GrammarRuntime::stop_workers() {
  for (boost::asio::thread_pool* pool : {&workers->normal, &workers->background}) {
    pool->stop();
    pool->join();
  }
}

// One request's place in the grammar.
class CompiledGrammar::Matcher final : public Constraint,
                                       public std::enable_shared_from_this<Matcher> {
 public:
  explicit Matcher(std::shared_ptr<CompiledGrammar> grammar)
      : grammar_(std::move(grammar)), seconds_left_(limits().reserve_seconds) {}

  const Format& format() const { return grammar_->format_; }

  void request_mask(std::span<const Token> output, std::span<const Token> drafts) override {
    std::unique_lock lock(mutex_);
    LOCKSTEP_CHECK(output.size() >= tokens_given_);
    new_tokens_.insert(new_tokens_.end(), output.begin() + tokens_given_, output.end());
    tokens_given_ = output.size();
    new_drafts_.emplace(drafts.begin(), drafts.end());
    mask_.reset();
    if (failure_ || std::exchange(is_waiting_, true)) return;
    lock.unlock();
    grammar_->enqueue(weak_from_this());
  }

  std::optional<TokenMask> take_mask() override {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(ErrorKind::kInput, *failure_);
    return std::exchange(mask_, std::nullopt);
  }

  std::vector<TokenMask> take_draft_masks() override {
    const std::lock_guard lock(mutex_);
    return std::exchange(draft_masks_, {});
  }

  void on_ready(const std::function<void()>& wake) override {
    const std::lock_guard lock(mutex_);
    wake_ = wake;
  }

  void wait_until(Clock::time_point deadline) override {
    if (grammar_->credit_seconds_ <= 0) return;
    std::unique_lock lock(mutex_);
    answered_.wait_until(lock, deadline, [&] { return !is_waiting_; });
  }

  // The rest is for the grammar's worker.

  // Nothing if the budget runs out first. The next call then goes on from there.
  std::optional<TokenMask> find_mask(Budget& budget) {
    take_new_tokens();
    TokenMasks& masks = *grammar_->masks_;
    try {
      if (masks_version_ != grammar_->masks_version_) {
        state_ = masks.start(budget);
        tokens_read_ = 0;
        masks_version_ = grammar_->masks_version_;
      }
      for (; tokens_read_ < output_.size() && state_.valid(); ++tokens_read_) {
        state_ = masks.after(state_, output_[tokens_read_], budget);
      }
      return state_.valid() ? masks.allowed(state_, output_, budget) : TokenMask();
    } catch (const OverBudget&) {
      return std::nullopt;
    }
  }

  // After find_mask() has answered. Drafts only save time, so they get what is left of the budget.
  std::vector<TokenMask> find_draft_masks(Budget& budget) {
    TokenMasks& masks = *grammar_->masks_;
    std::vector<TokenMask> found;
    const size_t confirmed = output_.size();
    try {
      ParseState state = state_;
      for (const Token draft : drafts_) {
        if (state.valid()) state = masks.after(state, draft, budget);
        if (!state.valid()) break;
        output_.push_back(draft);
        TokenMask mask = masks.allowed(state, output_, budget);
        if (!has_any_token(mask)) break;
        found.push_back(std::move(mask));
      }
    } catch (const OverBudget&) {
      drafts_.clear();
    }
    output_.resize(confirmed);
    return found;
  }

  // Takes the outcome of those two, and returns whether the request has got its answer.
  bool settle(std::optional<TokenMask> mask, std::vector<TokenMask> draft_masks, double seconds) {
    seconds_left_ -= seconds;
    std::unique_lock lock(mutex_);
    if (seconds_left_ < 0) {
      failure_ =
          fmt::format("the grammar is too slow to follow after {} tokens: make it less ambiguous",
                      output_.size());
    } else if (!mask || new_drafts_) {
      return false;
    } else if (!has_any_token(*mask)) {
      failure_ = fmt::format("the grammar allows no token after {} tokens", output_.size());
    } else {
      mask_ = std::move(mask);
      draft_masks_ = std::move(draft_masks);
    }
    seconds_left_ = std::min(seconds_left_, limits().reserve_seconds);
    is_waiting_ = false;
    const std::function<void()> wake = wake_;
    lock.unlock();
    answered_.notify_all();
    if (wake) wake();
    return true;
  }

 private:
  const GrammarLimits& limits() const { return grammar_->runtime_->limits; }

  void take_new_tokens() {
    const std::lock_guard lock(mutex_);
    seconds_left_ += limits().seconds_per_token * static_cast<double>(new_tokens_.size());
    output_.insert(output_.end(), new_tokens_.begin(), new_tokens_.end());
    new_tokens_.clear();
    if (new_drafts_) drafts_ = *std::exchange(new_drafts_, std::nullopt);
  }

  const std::shared_ptr<CompiledGrammar> grammar_;

  std::vector<Token> output_;
  std::vector<Token> drafts_;
  size_t tokens_read_ = 0;  // Those that have led to state_.
  ParseState state_;
  int64_t masks_version_ = -1;
  double seconds_left_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable answered_;
  std::function<void()> wake_;
  std::vector<Token> new_tokens_;
  std::optional<std::vector<Token>> new_drafts_;  // Set by a request that the worker has not seen.
  size_t tokens_given_ = 0;
  bool is_waiting_ = false;
  std::optional<TokenMask> mask_;
  std::vector<TokenMask> draft_masks_;
  std::optional<std::string> failure_;
};

CompiledGrammar::CompiledGrammar(Format format, Network network,
                                 std::shared_ptr<GrammarRuntime> runtime, Budget& budget)
    : format_(std::move(format)),
      network_(std::move(network)),
      runtime_(std::move(runtime)),
      credit_seconds_(kMostCreditSeconds),
      masks_(std::in_place, network_, *runtime_->vocabulary) {
  masks_->allowed(masks_->start(budget), {}, budget);
  account_for_memory();
}

CompiledGrammar::~CompiledGrammar() {
  runtime_->bytes -= counted_bytes_;
}

std::shared_ptr<Constraint> CompiledGrammar::make_constraint() {
  return std::make_shared<Matcher>(shared_from_this());
}

const Format& CompiledGrammar::format_of(const Constraint& constraint) {
  return dynamic_cast<const Matcher&>(constraint).format();
}

void CompiledGrammar::enqueue(std::weak_ptr<Matcher> matcher) {
  std::unique_lock lock(mutex_);
  waiting_.push_back(std::move(matcher));
  if (std::exchange(has_turn_, true)) return;
  lock.unlock();
  post_turn();
}

// The task does not own the grammar, which owns the pools: one that never runs would keep both.
void CompiledGrammar::post_turn() {
  const bool in_background = credit_seconds_ <= 0;
  auto& [normal, background] = *runtime_->workers;
  boost::asio::post(in_background ? background : normal, [in_background, self = weak_from_this()] {
    if (in_background) move_this_thread_to_background();
    if (const auto grammar = self.lock()) grammar->take_turn();
  });
}

void CompiledGrammar::take_turn() {
  const bool in_background = credit_seconds_ <= 0;
  const Clock::time_point end = Clock::now() + kLongestRunOfMasks;
  for (bool goes_on = true;;) {
    std::unique_lock lock(mutex_);
    has_turn_ = !waiting_.empty();
    if (!has_turn_) return;
    if (!goes_on) break;
    const std::shared_ptr<Matcher> matcher = waiting_.front().lock();
    waiting_.pop_front();
    lock.unlock();
    if (matcher) serve(*matcher, in_background ? kBackgroundTurnSeconds : credit_seconds_.load());
    goes_on = Clock::now() < end && in_background == (credit_seconds_ <= 0);
  }
  post_turn();
}

void CompiledGrammar::serve(Matcher& matcher, double seconds) {
  Budget budget(seconds);
  std::optional<TokenMask> mask = matcher.find_mask(budget);
  const double used = budget.seconds_used();  // The request does not pay for its drafts.
  std::vector<TokenMask> draft_masks;
  if (mask) draft_masks = matcher.find_draft_masks(budget);
  const double earned =
      mask ? kCreditSecondsPerMask * static_cast<double>(1 + draft_masks.size()) : 0;
  credit_seconds_ = std::clamp(credit_seconds_ - budget.seconds_used() + earned,
                               -kMostCreditSeconds, kMostCreditSeconds);
  if (!matcher.settle(std::move(mask), std::move(draft_masks), used)) {
    enqueue(matcher.weak_from_this());
  }
  account_for_memory();
}

// A turn is too short to pass the limit by much.
void CompiledGrammar::account_for_memory() {
  if (masks_->bytes() >
      (runtime_->is_full() ? kLearnedBytesWhenFull : runtime_->limits.learned_bytes)) {
    masks_.emplace(network_, *runtime_->vocabulary);
    ++masks_version_;
  }
  const int64_t bytes = std::ssize(format_.json) + network_.bytes() + masks_->bytes();
  runtime_->bytes += bytes - std::exchange(counted_bytes_, bytes);
}

}  // namespace lockstep::grammar
