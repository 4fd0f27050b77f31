#include "base/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "base/log.h"

namespace lockstep {

ProgressBar::ProgressBar(std::string label, Unit unit)
    : label_(std::move(label)), unit_(unit), terminal_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (line_open_) std::fputs("\r\x1b[K", stderr);
}

void ProgressBar::update(int64_t done, int64_t total) {
  if (total <= 0 || seconds_since(last_shown_) < (terminal_ ? 0.1 : 5.0)) return;
  last_shown_ = Clock::now();
  const int64_t percent = std::clamp<int64_t>(100 * done / total, 0, 100);
  const auto shown =
      unit_ == Unit::kBytes ? format_bytes : [](int64_t n) { return std::to_string(n); };
  const std::string amount = fmt::format("{}% ({} of {})", percent, shown(done), shown(total));
  if (!terminal_) {
    log::info("{}: {}", label_, amount);
    return;
  }
  const std::string filled(percent / 5, '#');
  std::fputs(fmt::format("\r{} [{:<20}] {}\x1b[K", label_, filled, amount).c_str(), stderr);
  line_open_ = true;
}

}  // namespace lockstep
