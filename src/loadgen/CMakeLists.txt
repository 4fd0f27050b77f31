lockstep_library(loadgen
  SOURCES load.cc load_client.cc load_report.cc
  USES lockstep_api lockstep_config
  PRIVATE loaded_headers)
