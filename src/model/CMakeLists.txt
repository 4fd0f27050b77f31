lockstep_library(model
  SOURCES
    attention.cc block_scales.cc checkpoint.cc config.cc decoder.cc draft_layer.cc expert_exchange.cc
    expert_table.cc feed_forward.cc hub.cc
    hub_blob.cc hub_cache.cc hub_client.cc hub_download.cc hub_settings.cc model.cc parallel.cc
    piece_reader.cc rope.cc safetensors.cc sent_weights.cc shard_builder.cc vocabulary.cc weights.cc
    four_bit_reader.cc module_list.cc quantization_config.cc stored_weight.cc tensor_index.cc
    tensor_names.cc tensor_rectangle.cc weight_chunk.cc weight_digest.cc
    compressed_attention.cc dspark.cc expert_ids.cc stage.cc streams.cc
    families/deepseek.cc families/deepseek_v4.cc families/glm.cc families/granitemoe.cc
    families/llama.cc families/qwen3.cc
  USES lockstep_program
  PRIVATE loaded_headers PkgConfig::PCRE2)
