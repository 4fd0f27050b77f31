lockstep_library(commands SOURCES load.cc load_client.cc load_report.cc PRIVATE loaded_headers)
