#include "cli/options/reasons.h"
#include "cli/options/tables.h"

// The flags of vLLM 0.36 that lockstep does not act on, and common ones of earlier releases.
namespace lockstep::options {
namespace {

OptionGroup refused_vllm_flags() {
  return group_of(
      "vLLM flags that are refused",
      {refuse(kNoLora, "--enable-lora --lora-modules=... --enable-tower-connector-lora"),
       refuse(kNoTls, R"(
           --ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --ssl-cert-reqs=0 --ssl-ciphers=
           --enable-ssl-refresh --uds= --grpc --grpc-port=)"),
       refuse(kNoPlugins, R"(
           --middleware= --logits-processors=... --logits-processor-pattern=
           --io-processor-plugin= --reasoning-parser-plugin= --tool-parser-plugin=
           --model-class-overrides= --worker-cls=auto --worker-extension-cls= --scheduler-cls=)"),
       refuse(kNoSuchRequests, R"(
           --runner=auto|generate --task=auto|generate --convert=auto --enable-prompt-embeds
           --enable-prompt-token-ids --return-sampling-mask
           --aux-output-config= --enable-trace-replay
           --checkpoint-prepare-on-startup --enable-elastic-ep
           --trust-request-chat-template --tool-server= --tokens-only --enable-scale-out
           --mm-encoder-only)"),
       refuse(kChangesReplies, R"(
           --logprobs-mode=raw_logprobs --masked-token-ids=... --watermark-config=
           --response-role=assistant --chat-template-content-format=auto|string
           --reasoning-effort-map= --tool-strict-level=auto
           --anthropic-disabled-thinking-effort=auto|none
           --structured-outputs-config.disable-any-whitespace
           --structured-outputs-config.disable-additional-properties
           --structured-outputs-config.enable-in-reasoning
           --guided-decoding-disable-any-whitespace --attention-config.use-non-causal)"),
       refuse(kNoSuchNumerics, R"(
           --quantization-config= --override-attention-dtype= --kv-cache-dtype-skip-layers=...
           --attention-config.indexer-kv-dtype=auto|fp8)"),
       refuse(kOnlyTheCheckpoint, "--hf-config-path= --config-format=auto|hf"),
       refuse(kChooseGpus, "--device-ids=")});
}

OptionGroup ignored_vllm_compute() {
  return group_of(
      "vLLM flags for speed and memory, without effect",
      {ignore(kExactIndexKeys, "--attention-config.use-fp4-indexer-cache"), ignore(kOwnKernels, R"(
           --attention-backend= --moe-backend= --linear-backend=
           --sparse-indexer-topk-backend= --kernel-config= --ir-op-priority=
           --enable-flashinfer-autotune --monokernel --model-impl= --optimization-level= -O=
           --performance-mode= --additional-config= --use-fp64-gumbel
           --allow-deprecated-quantization --structured-outputs-config.backend=
           --guided-decoding-backend= --disable-cascade-attn --calculate-kv-scales
           --max-seq-len-to-capture=)"),
       ignore(kOwnCollectives, R"(
           --all2all-timeout-seconds= --cpu-distributed-timeout-seconds=
           --enable-batch-sharded-sampling --dp-sync-interval=
           --disable-nccl-for-dp-synchronization --expert-placement-strategy=)"),
       ignore(kNoContextParallel, R"(
           --dcp-comm-backend= --dcp-q-replicate --dcp-kv-cache-interleave-size=
           --cp-kv-cache-interleave-size=)"),
       ignore(kOwnBalancer, "--eplb-window-size= --eplb-log-balancedness"), ignore(kNoOverlap, R"(
           --dbo-prefill-token-threshold=
           --dbo-schedule= --ubatch-size=)"),
       ignore("prefill is always chunked", "--enable-chunked-prefill"), ignore(kOwnScheduler, R"(
           --scheduling-policy= --async-scheduling-depth= --long-prefill-token-threshold=
           --long-prefill-token-threshold-adaptive --max-num-partial-prefills=
           --max-long-partial-prefills= --pp-microbatch-min-tokens=
           --scheduler-reserve-full-isl --watermark= --prefill-schedule-interval=
           --enable-prefill-hold --prefill-hold-ttft-weight= --prefill-hold-max-wait=
           --cache-aware-admission-window= --cache-aware-admission-threshold=
           --max-num-inflight-kv-loads= --max-async-kv-loads-per-step= --num-scheduler-steps=
           --preemption-mode=)"),
       ignore(kOwnCache, R"(
           --prefix-caching-hash-algo= --prefix-match-unit= --enable-extensible-kv-cache
           --enable-cumem-allocator --disable-hybrid-kv-cache-manager --kv-offloading-backend=
           --swap-space= --use-v2-block-manager)"),
       ignore(kNoOffload, R"(
           --cpu-offload-gb= --cpu-offload-params=... --offload-backend= --offload-group-size=
           --offload-num-in-group= --offload-prefetch-step= --offload-params=...)"),
       ignore(kOwnLoader, R"(
           --safetensors-load-strategy= --safetensors-prefetch-num-threads=
           --safetensors-prefetch-block-size= --shuffle-safetensors-files
           --model-loader-extra-config= --ignore-patterns=... --use-tqdm-on-load
           --release-weight-page-cache --pt-load-map-location= --enable-ep-weight-filter
           --max-parallel-loading-workers= --model-share-config= --code-revision=)")});
}

OptionGroup ignored_vllm_serving() {
  return group_of(
      "vLLM flags for the server, without effect",
      {ignore(
           "node 0 alone serves, for all lanes and on one port: point a load balancer only there",
           R"(
           --headless --api-server-count= -asc= --data-parallel-hybrid-lb -dph
           --data-parallel-external-lb -dpe --data-parallel-multi-port-external-lb -dpm
           --data-parallel-supervisor-port= --dp-supervisor-probe-interval-s=
           --dp-supervisor-probe-timeout-s= --dp-supervisor-probe-failure-threshold=
           --headless-client-handshake-address=)"),
       ignore("tool calls and reasoning are always parsed",
              "--enable-auto-tool-choice --enable-reasoning"),
       ignore("tool_choice none always leaves the tools out",
              "--exclude-tools-when-tool-choice-none"),
       ignore("usage always reports cached tokens", "--enable-prompt-tokens-details"),
       ignore("tokens are sent as soon as they exist", "--stream-interval="),
       ignore("an origin in --allowed-origins may use every route, and the API key is no cookie",
              "--allowed-methods= --allowed-headers= --allow-credentials"),
       ignore(kOwnLogs, R"(
           --enable-log-requests --disable-log-requests --enable-log-outputs
           --enable-log-deltas --max-log-len= --log-error-stack --logging-config=
           --log-config-file= --disable-log-stats --aggregate-engine-logging
           --enable-logging-iteration-details --uvicorn-log-level=
           --disable-uvicorn-access-log --disable-access-log-for-endpoints=
           --show-hidden-metrics-for-version= --otlp-traces-endpoint=
           --collect-detailed-traces=... --kv-cache-metrics --kv-cache-metrics-sample=
           --custom-histogram-buckets= --cudagraph-metrics --enable-mfu-metrics
           --enable-per-request-metrics --enable-server-load-tracking
           --enable-layerwise-nvtx-tracing --jit-monitor-mode= --jit-monitor-verbose
           --profiler-config= --fingerprint-mode= --fingerprint-value=
           --enable-request-id-headers)"),
       ignore(kOwnFront, R"(
           --max-logprobs= --max-tokenize-tokens= --max-num-queued-tokens=
           --renderer-num-workers= --root-path= --sse-keep-alive-interval=
           --enable-tokenizer-info-endpoint --disable-fastapi-docs --enable-offline-docs
           --h11-max-incomplete-event-size= --h11-max-header-count=
           --endpoint-plugin-stop-timeout= --disable-frontend-multiprocessing
           --disable-async-output-proc)"),
       ignore(kOwnProcesses, R"(
           --distributed-executor-backend= --data-parallel-backend= -dpb=
           --data-parallel-coordinator-startup-timeout-seconds= --ray-workers-use-nsight
           --numa-bind --numa-bind-nodes=... --numa-bind-cpus=... --enable-shm-tensor-arena
           --enable-fault-tolerance --fault-tolerance-config= --watchdog-config=
           --fail-on-environ-validation)")});
}

OptionGroup ignored_vllm_features() {
  return group_of("vLLM flags for other models and features, without effect",
                  {ignore(kOtherModels, R"(
           --language-model-only --limit-mm-per-prompt= --allowed-local-media-path=
           --allowed-media-domains=... --enable-mm-embeds --media-io-kwargs=
           --mm-processor-kwargs= --mm-processor-cache-gb= --mm-processor-cache-type=
           --mm-processor-device= --mm-hasher-algorithm= --mm-shm-cache-max-object-size-mb=
           --mm-shm-cache-buffer-name= --mm-encoder-tp-mode= --mm-encoder-attn-backend=
           --mm-encoder-attn-dtype= --mm-encoder-fp8-scale-path=
           --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin=
           --mm-encoder-fp8-scale-save-every-wrap --mm-tensor-ipc= --mm-tensor-refs-config=
           --mm-ipc-gpu-memory-gb= --mm-device-do-normalize --interleave-mm-strings
           --skip-mm-profiling --disable-chunked-mm-input --trust-request-mm-kwargs
           --video-pruning-rate= --video-pruning-method= --encoder-cache-size=
           --ec-events-config= --ec-transfer-config= --ec-manager-config= --pooler-config=
           --override-pooler-config= --enable-multimodal-encoder-data-parallel
           --disable-mm-preprocessor-cache --enable-flash-late-interaction --mamba-backend=
           --mamba-ssu-algorithm= --mamba-prefill-backend= --mamba-cache-dtype=
           --mamba-ssm-cache-dtype= --mamba-block-size= --mamba-cache-philox-rounds=
           --enable-mamba-cache-stochastic-rounding --enable-mamba-shared-prefix-checkpoint
           --replayssm-buffer-len= --use-replayssm --gdn-prefill-backend=
           --kda-prefill-backend= --kda-decode-backend= --disable-sliding-window
           --swa-bounded-replay --prefix-cache-retention-interval= --kv-sharing-fast-prefill
           --enable-hc-sp --engram-config= --diffusion-config= -dc=
           --cohere-is-reasoning-model --cohere-format=)"),
                   ignore(kTunesRefused, R"(
           --max-loras= --max-lora-rank= --max-expert-lora-rank= --max-cpu-loras=
           --max-lora-cls-labels= --lora-split-k-reduction= --lora-dtype= --enable-lora-bias
           --lora-extra-vocab-size= --num-lookahead-slots= --lora-target-modules=...
           --fully-sharded-loras --enable-lora-embedding-modules --default-mm-loras=
           --specialize-active-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
           --sleep-mode-backend= --sleep-mode-offload-cudagraph
           --sleep-preserve-parameter-names=... --enable-nccl-comm-suspend
           --elastic-ep-max-dp-size= --per-request-spec-decode-metrics=)")});
}

}  // namespace

Groups vllm_unused() {
  return {refused_vllm_flags(), ignored_vllm_compute(), ignored_vllm_serving(),
          ignored_vllm_features()};
}

}  // namespace lockstep::options
