#include "worker/load_watch.h"

#include <cstdio>

#include "model/safetensors.h"
#include "model/tensor_names.h"

namespace lockstep {

LoadWatch::LoadWatch(const std::string& folder, const WeightTable& table, WeightSink& backend,
                     RankPage& page, FaultInjector& injector)
    : backend_(backend), page_(page), injector_(injector) {
  std::multimap<std::string, Block> blocks;
  for (WeightSlice& slice : table.slices()) blocks.emplace(std::move(slice.tensor), slice.to);
  const auto add = [&](const Block& block, std::string place) {
    if (block.rows == 0) return;
    part_at_[{block.buffer, block.first_row}] = parts_.size();
    parts_.push_back({std::move(place), block.rows});
  };
  if (folder.empty()) {
    for (const auto& [tensor, block] : blocks) add(block, tensor);
  } else {
    for (const WeightFileContents& file : list_weight_files(folder)) {
      for (const StoredTensor& tensor : file.tensors) {
        for (auto [block, end] = blocks.equal_range(weight_name(tensor.name)); block != end;
             ++block) {
          add(block->second,
              fmt::format("{} at byte {} ({})", file.name, tensor.offset, tensor.name));
        }
      }
    }
  }
  show_next();
}

void LoadWatch::write(const Block& block, const void* data) {
  backend_.write(block, data);
  count(block);
}

void LoadWatch::fill_random(const Block& block, const RandomValues& values) {
  backend_.fill_random(block, values);
  count(block);
}

void LoadWatch::count(const Block& block) {
  const std::scoped_lock lock(mutex_);
  auto found = part_at_.upper_bound({block.buffer, block.first_row});
  if (found == part_at_.begin() || (--found)->first.first != block.buffer) return;
  Part& part = parts_[found->second];
  if (part.rows_left <= 0) return;
  part.rows_left -= block.rows;
  if (part.rows_left > 0) return;
  ++done_;
  injector_.while_loading(static_cast<double>(done_) / static_cast<double>(parts_.size()),
                          parts_.size());
  if (found->second == next_) show_next();
}

void LoadWatch::show_next() {
  while (next_ < parts_.size() && parts_[next_].rows_left <= 0) ++next_;
  std::snprintf(page_.reading.data(), page_.reading.size(), "%s",
                next_ < parts_.size() ? parts_[next_].place.c_str() : "");
}

}  // namespace lockstep
