// tpkit_gpu_checks [PREFIX...]   runs the checks whose names start with a prefix, or all of them
// tpkit_gpu_checks --list        prints their names
// tpkit_gpu_checks --gpus        prints how many GPUs there are
// tpkit_gpu_checks --time        prints timings as lines of JSON
// tpkit_gpu_checks --nccl FILE   is one rank of a job, placed by RANK, WORLD_SIZE and LOCAL_RANK
// tpkit_gpu_checks --fault NAME  in the simulator, runs a kernel with a race, overrun or overflow

#include <iostream>

#include "main.hpp"

int main(int argc, char** argv) try {
  return run_checks({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
