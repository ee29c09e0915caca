#pragma once

// Everything but the plug-ins that need another library: mpi/, cuda/ and nccl/.

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/comm/sequence_parallel.hpp"
#include "tpkit/core/random.hpp"
#include "tpkit/cpu/run.hpp"
#include "tpkit/io/convert.hpp"
#include "tpkit/io/facts.hpp"
#include "tpkit/io/profile_file.hpp"
#include "tpkit/layers/block.hpp"
#include "tpkit/layers/h3_final_layer.hpp"
#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/models/h3.hpp"
#include "tpkit/models/llama.hpp"
#include "tpkit/partition/segments.hpp"
#include "tpkit/pipeline/pipeline.hpp"
#include "tpkit/testing/conformance.hpp"
#include "tpkit/testing/parity.hpp"
#include "tpkit/train/trainer.hpp"
