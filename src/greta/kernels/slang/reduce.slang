// Reductions over a workgroup of THREADS, a multiple of 32. Every thread must call them.
//
// They go through shared memory and use no subgroup operation, so neither the result nor its bits
// depend on the subgroup's width.
#pragma once
#include "tensors.slang"

groupshared float reduceAll[THREADS];
groupshared float reduceFew[32];

float reduce(float value, uint t, bool largest) {
    reduceAll[t] = value;
    GroupMemoryBarrierWithGroupSync();
    if (t < 32) {
        for (uint i = t + 32; i < THREADS; i += 32) {
            value = largest ? max(value, reduceAll[i]) : value + reduceAll[i];
        }
        reduceFew[t] = value;
    }
    GroupMemoryBarrierWithGroupSync();
    value = reduceFew[0];
    FOR(i, 31) value = largest ? max(value, reduceFew[i + 1]) : value + reduceFew[i + 1];
    return value;
}

float groupSum(float value, uint t) { return reduce(value, t, false); }
float groupMax(float value, uint t) { return reduce(value, t, true); }
