#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/wire.h"
#include "control/failure_policy.h"
#include "control/ib_devices.h"
#include "control/injection.h"
#include "model/model.h"
#include "plan/layout.h"
#include "plan/progress.h"
#include "plan/step.h"
#include "program/position.h"

// What the leader and a rank say to each other, through the rank's supervisor.
namespace lockstep {

// The descriptors that a rank inherits.
inline constexpr int kRankSocketFd = 3;
inline constexpr int kRankProgressFd = 4;
inline constexpr int kRankKeeperFd = 5;
inline constexpr int kRankSentWeightsFd = 6;  // Only with RankSetup::has_sent_weights.

// Which weights a cell serves.
struct WeightSource {
  std::string digest;  // See weight_digest(). Empty for dummy weights.
  std::string folder;  // After an update. Until then each node has its NodeSpec::model_folder.
  int64_t update = 0;  // Tells apart checkpoints that differ only where the digest does not look.
  int64_t sent = 0;    // Unless 0: the trainer's update whose tensors hide the checkpoint's.

  LOCKSTEP_WIRE_FIELDS(digest, folder, update, sent)
};

// What the leader decides for the whole cell.
struct CellSpec {
  uint32_t epoch = 1;
  Layout layout;
  ModelSource model;
  WeightSource weights;
  // During an update: those to go back to, which keepers hold until Phase::kCapture if they can.
  std::optional<WeightSource> fallback;
  // Whether ranks will read the checkpoint, and so must check it before any gives up its weights.
  bool checks_files = false;
  bool keeps_host_tiers = false;  // Whether the leader has a use for what the last ones hold.
  bool dummy_weights = false;
  bool float32 = false;  // --dtype float32, under which no product may round its inputs.
  bool share_gpus = false;
  FailurePolicy policy;
  std::vector<Injection> injections;
  bool measure_bandwidth = false;
  bool profile = false;
  std::string ticket_key;     // Random: see PageTicket.
  ExpertPlacement placement;  // As the epoch begins. Empty without a table.

  LOCKSTEP_WIRE_FIELDS(epoch, layout, model, weights, fallback, checks_files, keeps_host_tiers,
                       dummy_weights, float32, share_gpus, policy, injections, measure_bandwidth,
                       profile, ticket_key, placement)
};

// What each node decides for its own ranks.
struct NodeSpec {
  std::string model_folder;
  std::string address;  // By which other nodes reach this one; empty if there are none.
  // Where the ranks of a prefill cell listen if `address` is empty. It may be a wildcard.
  std::string page_server_address;
  int32_t threads = 0;  // For each CPU rank; 0 shares out the cores.
  int32_t first_gpu = 0;
  log::Level log_level = log::Level::kInfo;
  IbDevices ib_devices;

  LOCKSTEP_WIRE_FIELDS(model_folder, address, page_server_address, threads, first_gpu, log_level,
                       ib_devices)
};

// A rank's first message. It begins Phase::kVerify.
struct RankSetup {
  RankId rank;
  CellSpec cell;
  NodeSpec node;
  bool node_holds_weights = false;  // Whether any of its keepers is from an earlier epoch.
  bool has_sent_weights = false;    // Whether the node has the file of WeightSource::sent.

  LOCKSTEP_WIRE_FIELDS(rank, cell, node, node_holds_weights, has_sent_weights)
};

struct BeginPhase {
  Phase phase = Phase::kJoin;
  std::vector<std::string> addresses;  // For kConnect, by rank.
  PoolSizes pools;                     // For kCapture: those of every lane.
  bool shared_gpus = false;            // For kPreflight: whether any two ranks have the same GPU.
  std::string peer_obstacle;           // For kRehearse: the first that any rank has reported.
  std::string overlap_obstacle;        // Likewise.
  bool native_fp4 = false;             // For kPreflight: as in Layout.
  std::string
      fp4_obstacle;  // If the model asks for that in vain: the first that any rank has reported.

  LOCKSTEP_WIRE_FIELDS(phase, addresses, pools, shared_gpus, peer_obstacle, overlap_obstacle,
                       native_fp4, fp4_obstacle)
};

struct RunStep {
  StepShape shape;
  LaneDelta delta;

  LOCKSTEP_WIRE_FIELDS(shape, delta)
};

// A rank of a prefill cell.
struct KvSourceRank {
  RankId rank;
  std::string address;      // Numeric.
  std::string page_server;  // An encoded PageServerAddress.

  LOCKSTEP_WIRE_FIELDS(rank, address, page_server)
};

// Comes before any Pull from that source. With no lanes, it ends the source and its pulls.
struct SetKvSource {
  KvSourceId source;
  std::vector<std::vector<KvSourceRank>> lanes;

  LOCKSTEP_WIRE_FIELDS(source, lanes)
};

using RankCommand = std::variant<RankSetup, BeginPhase, RunStep, SetKvSource>;

// A rank's device, as it stands before or after the weights are loaded.
struct DeviceReport {
  std::string name;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int32_t sharers = 1;
  double bytes_per_second = 0;  // Only with CellSpec::measure_bandwidth.

  LOCKSTEP_WIRE_FIELDS(name, total_bytes, free_bytes, sharers, bytes_per_second)
};

struct PhaseDone {
  Phase phase = Phase::kJoin;
  std::string gpu;      // After kVerify: its UUID, if the rank has one.
  std::string address;  // After kPreflight, its transport's; after kCapture, its PageServer's.
  DeviceReport device;  // After kVerify and kLoad.
  std::string peer_obstacle;     // After kConnect: why it cannot use peer memory, if it cannot.
  std::string overlap_obstacle;  // And why micro-batches would gain nothing.
  std::string
      fp4_obstacle;  // After kVerify: why it cannot use FP4 tensor cores, if its Program would.
  // After kCapture: its host tier has lost nothing since this epoch began.
  uint32_t host_tier_epoch = UINT32_MAX;

  LOCKSTEP_WIRE_FIELDS(phase, gpu, address, device, peer_obstacle, overlap_obstacle, fp4_obstacle,
                       host_tier_epoch)
};

struct StepDone {
  StepResult result;
  std::vector<float> op_microseconds;  // Only with CellSpec::profile.

  LOCKSTEP_WIRE_FIELDS(result, op_microseconds)
};

// A rank's last message. It then waits to be ended, so that its peers see no second failure.
struct Fault {
  ErrorKind kind = ErrorKind::kSystem;
  std::string message;
  bool of_device = false;  // A kernel has faulted, so the stamp is at the cause.

  LOCKSTEP_WIRE_FIELDS(kind, message, of_device)
};

using RankReport = std::variant<PhaseDone, StepDone, Fault, SelfTestCall, PullDone, ExpertLoads>;

}  // namespace lockstep
