#include "model/tensor_rectangle.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"

namespace lockstep {
namespace {

// Whether other nodes' columns are wide enough to hold a whole block of the file in every row.
bool skips_blocks(const TensorRectangle& part) {
  return part.stride() - part.node_cols.size() * size_of(part.dtype()) >=
         2 * part.file->block_bytes();
}

// Maps all the rows: reading would take a system call for each, or copy the other ranks' columns
// too.
void pick_columns(const TensorRectangle& part, DType wanted, std::byte* values) {
  const WeightFile& file = *part.file;
  const int64_t lead = part.offset() % sysconf(_SC_PAGESIZE);
  const int64_t span = (part.rows.size() - 1) * part.stride() + part.row_bytes();
  file.require_size(part.offset() + span);
  void* mapping = mmap(nullptr, lead + span, PROT_READ, MAP_SHARED | MAP_POPULATE, file.fd(),
                       part.offset() - lead);
  if (mapping == MAP_FAILED) fail_errno("cannot map " + file.path());
  const int64_t cols = part.cols.size();
  for (int64_t row = 0; row < part.rows.size(); ++row) {
    convert(static_cast<const std::byte*>(mapping) + lead + row * part.stride(), part.dtype(),
            values + row * cols * size_of(wanted), wanted, cols);
  }
  munmap(mapping, lead + span);
}

}  // namespace

std::byte* reserve(std::vector<std::byte>& memory, int64_t bytes) {
  if (std::ssize(memory) < bytes) memory.resize(bytes);
  return memory.data();
}

void TensorRectangle::prefetch() const {
  const int64_t first = offset() - (cols.begin - node_cols.begin) * size_of(dtype());
  const int64_t width = node_cols.size() * size_of(dtype());
  if (!skips_blocks(*this)) return file->prefetch(first, (rows.size() - 1) * stride() + width);
  for (int64_t row = 0; row < rows.size(); ++row) file->prefetch(first + row * stride(), width);
}

void TensorRectangle::read(DType wanted, void* values, std::vector<std::byte>& scratch) const {
  const bool whole_rows = row_bytes() == stride();
  if (!whole_rows && !skips_blocks(*this)) {
    return pick_columns(*this, wanted, static_cast<std::byte*>(values));
  }
  const int64_t bytes = size() * size_of(dtype());
  const bool converts = dtype() != wanted;
  std::byte* stored = converts ? reserve(scratch, bytes) : static_cast<std::byte*>(values);
  const int64_t reads = whole_rows ? 1 : rows.size();
  for (int64_t i = 0; i < reads; ++i) {
    file->read(offset() + i * stride(), bytes / reads, stored + i * row_bytes());
  }
  if (converts) convert(stored, dtype(), values, wanted, size());
}

}  // namespace lockstep
