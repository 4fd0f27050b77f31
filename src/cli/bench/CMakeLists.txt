target_sources(lockstep PRIVATE bench.cc load.cc load_client.cc load_report.cc report.cc runner.cc)
target_link_libraries(lockstep PRIVATE CURL::libcurl)
