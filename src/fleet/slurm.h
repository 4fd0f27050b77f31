#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// The tasks of one srun. They are numbered node by node.
struct SlurmStep {
  int task = 0;                   // This process.
  std::vector<int> node_of_task;  // Ascending.
  std::string node_name;          // Of this process's.

  int tasks() const { return static_cast<int>(node_of_task.size()); }
  int first_task_on(int node) const;

  // From the environment; nothing unless srun has started several tasks. Throws an input error if
  // they are dealt to the nodes in another order.
  static std::optional<SlurmStep> current();
};

}  // namespace lockstep
