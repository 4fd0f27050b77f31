#include "worker/warm_up.h"

#include "worker/slot_table.h"

namespace lockstep {

StepShape decode_shape(const Layout& layout, int64_t step, int32_t rows) {
  return {.step = step,
          .shape_class = ShapeClass::kDecode,
          .lanes = std::vector(layout.lanes, LaneRows{rows, rows}),
          .pass = choose_pass(layout.passes(), rows, true)};
}

void warm_up(const Layout& layout, RankId rank, Executor& executor, Progress& progress,
             const std::function<void()>& collect) {
  const int lane = layout.place_of(rank).lane;
  // These steps count up to -1, so that a stall among them can be placed like any other.
  int64_t step = -2 * std::ssize(layout.graph_buckets) - 2;
  progress.step = step;
  const StepShape trial = decode_shape(layout, ++step, 1);
  Batch padding = padding_batch(trial, lane);
  executor.launch(trial, padding);
  collect();
  for (const int32_t bucket : layout.graph_buckets) {
    StepShape shape = decode_shape(layout, ++step, bucket);
    shape.graph_bucket = bucket;
    padding = padding_batch(shape, lane);
    executor.capture(shape, padding);
    collect();
    padding.step = shape.step = ++step;
    executor.launch(shape, padding);  // A graph's first launch is slow.
    collect();
  }
  progress.op = kNoOp;
  progress.step = 0;
}

}  // namespace lockstep
