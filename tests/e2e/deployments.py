"""Four multi-node launch commands in other engines' flags, with the program's name changed."""

TP16_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "bond0",
    "NCCL_NET_PLUGIN": "nope",
    "NCCL_NET_GDR_READ": "1",
    "NCCL_DEBUG": "TRACE",
    "NCCL_SOCKET_IFNAME": "bond0",
    "NCCL_IB_HCA": "mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1",
}


def tp16(model: object, leader: str, node: int, host: str, port: int) -> list[object]:
    """SGLang: one tensor-parallel group over two nodes."""
    flags = f"""--tp 16 --dist-init-addr {leader} --nnodes 2 --node-rank {node} --trust-remote-code
        --host {host} --port {port} --disable-cuda-graph --max-running-requests 256
        --mem-fraction-static 0.95"""
    return ["--model-path", model, *flags.split()]


OFFLINE_EP16_ENVIRONMENT = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_ALL2ALL_BACKEND": "deepep_high_throughput",
    "NVSHMEM_HCA_LIST": "mlx5_2",
    "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "eth0",
    "NCCL_SOCKET_IFNAME": "eth0",
    "GLOO_SOCKET_IFNAME": "eth0",
    "NCCL_IB_HCA": "mlx5_2",
}


def offline_ep16(model: object, port: int, node: int, dp: int = 2) -> list[object]:
    """vLLM's offline script: data-parallel attention, and experts over all 16 ranks."""
    flags = f"""--dialect vllm --dp-size={dp} --tp-size={16 // dp} --node-size=2 --node-rank={node}
        --master-addr=127.0.0.1 --master-port={port}"""
    return [f"--model={model}", *flags.split()]


def disaggregated_config(model: object, port: int = 8336) -> str:
    """TensorRT-LLM: four prefill ranks and eight decode ranks, both cells on `port`."""

    def cell(ranks: int, batch: int, tokens: int, length: int, fraction: float) -> str:
        return f"""
  num_instances: 1
  tensor_parallel_size: {ranks}
  moe_expert_parallel_size: {ranks}
  pipeline_parallel_size: 1
  enable_attention_dp: true
  max_batch_size: {batch}
  max_num_tokens: {tokens}
  max_seq_len: {length}
  kv_cache_config: {{free_gpu_memory_fraction: {fraction}, dtype: fp8}}
  cache_transceiver_config: {{backend: default, max_tokens_in_buffer: 8320}}
  print_iter_log: true
  urls: ["localhost:{port}"]"""

    return f"""model: {model}
hostname: localhost
port: 8333
backend: pytorch
context_servers:{cell(4, 4, 4480, 1152, 0.85)}
  disable_overlap_scheduler: true
generation_servers:{cell(8, 1024, 1024, 2176, 0.7)}
  cuda_graph_config:
    enable_padding: true
    batch_sizes: [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 768, 1024, 2048, 1024]
  moe_config: {{backend: WIDEEP}}
"""


def pp4_dp8(model: object, leader: str, node: int) -> list[object]:
    """SGLang: four pipeline stages of eight lanes, on four nodes."""
    graphs = " ".join(str(size) for size in [1, 2, *range(4, 64, 4), *range(64, 129, 8)])
    flags = f"""--nccl-init-addr {leader} --nnodes 4 --node-rank {node} --trust-remote-code
        --host 127.0.0.1 --schedule-policy fcfs --port 0 --decode-log-interval 1
        --context-length 128000 --tokenizer-worker-num 4 --enable-hierarchical-cache
        --hicache-ratio 3 --cuda-graph-bs {graphs} --tp-size 8 --pp-size 4
        --pp-async-batch-depth 1 --dp-size 8 --enable-dp-attention --max-running-requests 5120
        --pp-max-micro-batch-size 1024 --chunked-prefill-size 32768
        --schedule-conservativeness 3.333 --tokenizer-worker-num 1 --tool-call-parser deepseekv32
        --mem-fraction-static 0.82 --reasoning-parser deepseek-v3 --disable-custom-all-reduce"""
    return ["--model-path", model, *flags.split()]
