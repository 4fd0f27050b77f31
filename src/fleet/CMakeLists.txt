lockstep_library(commands SOURCES child_cell.cc fleet.cc placement.cc restart_loop.cc slurm.cc)
