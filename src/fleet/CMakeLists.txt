lockstep_library(fleet SOURCES child_cell.cc fleet.cc placement.cc restart_loop.cc slurm.cc
                 USES lockstep_launch)
