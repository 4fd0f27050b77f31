#include "cli/options/reasons.h"
#include "cli/options/tables.h"

// The flags of trtllm-serve, and the keys of its config file, that lockstep does not act on. The
// name of a map stands for all its keys that have no row.
namespace lockstep::options {
namespace {

OptionGroup refused_trtllm_keys() {
  return group_of(
      "TensorRT-LLM flags and keys that are refused",
      {refuse(kNoSuchSpeculation, "--decoding-config="),
       refuse(kNoLora, "--enable-lora --lora-config="), refuse(kNoTls, "--grpc"),
       refuse(kNoPlugins, R"(
           --middleware= --custom-module-dirs= --post-processor-hook=
           --batched-logits-processor= --checkpoint-loader= --ray-worker-extension-cls=)"),
       refuse(kNoSuchRequests, R"(
           --max-beam-width=1 --gather-generation-logits --allow-request-chat-template
           --enable-sleep-mode --sleep-config= --mm-encoder-only --enable-visual-gen
           --visual-gen-args=)"),
       refuse(kNoSuchNumerics, R"(
           --quant-config= --force-dynamic-quantization
           --moe-config.use-low-precision-moe-combine
           --kv-cache-config.max-attention-window=... --kv-cache-config.sink-token-length=0
           --sparse-attention-config.algorithm=dsa)"),
       refuse(kOnlyTheCheckpoint, "--checkpoint-format=hf --postprocess-tokenizer-dir="),
       refuse("set those variables in the environment, where each is checked", "--env-overrides="),
       refuse("cells prove themselves with --api-key or LOCKSTEP_JOIN_TOKEN; give one of those",
              "--internal-request-auth-key="),
       refuse("lockstep registers itself nowhere; name each cell in urls or to lockstep route", R"(
           --metadata-server-config-file= --disagg-cluster-uri= --disagg-cluster=
           --report-addr=)")});
}

OptionGroup ignored_trtllm_keys() {
  return group_of(
      "TensorRT-LLM flags and keys without effect",
      {ignore(kOwnKernels, R"(
           --backend= --attn-backend= --guided-decoding-backend= --sampler-type=
           --sampler-force-async-worker --disable-flashinfer-sampling --enable-autotuner
           --enable-min-latency --enable-locality-domains --torch-compile-config=
           --nvfp4-gemm-config= --use-cute-dsl-blockscaling-mm --use-cute-dsl-blockscaling-bmm
           --moe-config.max-num-tokens= --moe-max-num-tokens=
           --moe-config.disable-finalize-fusion
           --sparse-attention-config.indexer-max-chunk-size=)"),
       ignore(kAlwaysPadded, "--cuda-graph-config.enable-padding --cuda-graph-padding-enabled"),
       ignore(kOwnCollectives, R"(
           --allreduce-strategy= --enable-lm-head-tp-in-adp --moe-cluster-parallel-size=
           --cluster-size=)"),
       ignore(kNoContextParallel, "--cp-config="),

       ignore("prefill is always chunked", "--enable-chunked-prefill"),
       ignore("a prompt may take the whole context", "--max-input-len="), ignore(kOwnScheduler, R"(
           --scheduler-config= --attention-dp-config= --batch-wait-timeout-ms=
           --batch-wait-timeout-iters= --batch-wait-max-tokens-ratio= --agent-percentage=
           --agent-types=)"),
       ignore("requests go to cells by prefix and load", "--router= --conditional-disagg-config="),
       ignore(kOwnCache, R"(
           --kv-cache-config.enable-partial-reuse --kv-cache-config.copy-on-partial-reuse
           --kv-cache-config.use-uvm --kv-cache-config.secondary-offload-min-priority=
           --kv-cache-config.cold-tier-offload-min-priority= --kv-cache-config.onboard-blocks
           --kv-cache-config.use-kv-cache-manager-v2=)"),
       ignore(kNoStorageTier, R"(
           --kv-connector-config= --kv-cache-config.disk-cache-size=
           --kv-cache-config.disk-cache-path=)"),
       ignore(kOwnTransfer, "--cache-transceiver-config="),
       ignore("tokens are sent as soon as they exist", "--stream-interval="), ignore(kOwnLogs, R"(
           --telemetry --enable-tqdm --otlp-traces-endpoint= --return-perf-metrics
           --perf-metrics-max-requests= --enable-iter-perf-stats --enable-iter-req-stats
           --iter-stats-max-iterations= --request-stats-max-iterations= --max-stats-len=
           --enable-energy-metrics --enable-layerwise-nvtx-marker
           --layer-wise-benchmarks-config= --kv-cache-config.iteration-stats-interval=)"),
       ignore("KV events are published only as --kv-events-config says", R"(
           --kv-cache-config.event-buffer-max-size= --kv-cache-config.kv-events-config=
           --kv-cache-config.attention-dp-events-gather-period-ms=)"),
       ignore(kOwnFront, R"(
           --num-postprocess-workers= --num-serve-frontends= --num-input-processor-workers=)"),
       ignore(kOwnProcesses, R"(
           --gpus-per-node= --orchestrator-type= --ray-placement-config=
           --ray-worker-nsight-options= --garbage-collection-gen0-threshold=)"),
       ignore(kOtherModels, R"(
           --media-io-kwargs= --num-media-load-workers= --video-pruning-rate=
           --kv-cache-config.cross-kv-cache-fraction= --kv-cache-config.mamba-ssm-cache-dtype=)"),
       ignore(kTunesRefused, R"(
           --peft-cache-config= --grpc-protocol= --openengine-enable-load-metrics)")});
}

}  // namespace

Groups trtllm_unused() {
  return {refused_trtllm_keys(), ignored_trtllm_keys()};
}

}  // namespace lockstep::options
