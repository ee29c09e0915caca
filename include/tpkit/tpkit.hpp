#pragma once

// What builds and runs a sharded model on the CPU: tensors, partitions, collectives, weight
// formats, operations and layers. It needs only the standard library. all.hpp has the rest.

#include "tpkit/comm/any_communicator.hpp"
#include "tpkit/comm/collectives.hpp"
#include "tpkit/comm/mesh.hpp"
#include "tpkit/comm/point_to_point.hpp"
#include "tpkit/comm/sequence_parallel.hpp"
#include "tpkit/core/random.hpp"
#include "tpkit/core/span.hpp"
#include "tpkit/core/version.hpp"
#include "tpkit/layers/block.hpp"
#include "tpkit/layers/cross_attention.hpp"
#include "tpkit/layers/vocabulary.hpp"
#include "tpkit/models/h3/final_layer.hpp"
#include "tpkit/ops/generic.hpp"
#include "tpkit/ops/softmax.hpp"
#include "tpkit/ops/top_k.hpp"
#include "tpkit/partition/segments.hpp"
#include "tpkit/testing/conformance.hpp"
#include "tpkit/testing/parity.hpp"

#ifndef __NVCC__  // It cannot compile the vector kernels.
#include "tpkit/cpu/run.hpp"
#ifdef TPKIT_COMPILED
#include "tpkit/compiled/layers.hpp"
#endif
#endif
