#include "worker/warm_up.h"

#include "worker/slot_table.h"

namespace lockstep {

StepShape decode_shape(const Layout& layout, int64_t step, int32_t rows, int32_t draft_rounds) {
  const int32_t tokens = GraphShape{rows, draft_rounds}.tokens();
  const int32_t chains = layout.speculation.on() ? rows : 0;
  return {.step = step,
          .shape_class = ShapeClass::kDecode,
          .lanes = std::vector(layout.lanes, LaneRows{tokens, tokens, chains}),
          .pass = choose_pass(layout.passes(), tokens, true),
          .draft_rounds = draft_rounds};
}

void warm_up(const Layout& layout, RankId rank, Executor& executor, Progress& progress,
             const std::function<void()>& collect) {
  const int lane = layout.place_of(rank).lane;
  // These steps count up to -1, so that a stall among them can be placed like any other.
  const std::vector<GraphShape> graphs = layout.graphs();
  int64_t step = -2 * std::ssize(graphs) - 2;
  progress.step = step;
  const StepShape trial = decode_shape(layout, ++step, 1, layout.speculation.max_rounds());
  Batch padding = padding_batch(trial, lane);
  executor.launch(trial, padding);
  collect();
  for (const auto [bucket, rounds] : graphs) {
    StepShape shape = decode_shape(layout, ++step, bucket, rounds);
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
