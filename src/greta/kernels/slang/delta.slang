// What the kernels of the gated delta rule share.
#pragma once
#include "gates.slang"
#include "sequences.slang"

static const float QUERY_SCALE = rsqrt(float(KEY_DIM));

// One head's view of an array that has a row for each token (place), or for each chunk.
struct Slice {
    float* first;
    uint stride;

    float* at(uint place) { return first + wide(place, stride); }
};

Slice sliceOf(Rows x, uint offset) { return { (float*)x.address + offset, x.stride }; }

// Not all arguments fit in the push constants. This loads the spilled ones once, outside any loop.
struct Head {
    // `steps` and `rates` are the op's `a` and `b`, which give a token's decay and its beta.
    Slice queries, keys, values, steps, rates, results;
    float logDecay, bias;

    __init(uint head) {
        let offset = head / a.run % a.keyHeads * KEY_DIM;
        queries = sliceOf(a.q, offset);
        keys = sliceOf(a.k, offset);
        values = sliceOf(a.v, head * VALUE_DIM);
        steps = sliceOf(a.a, head);
        rates = sliceOf(a.b, head);
        results = { a.out + head * VALUE_DIM, a.valueHeads * VALUE_DIM };
        logDecay = a.decay[head];
        bias = a.dtBias[head];
    }

    float decay(uint place) { return exp(logDecay * softplus(*steps.at(place) + bias)); }
    float beta(uint place) { return sigmoid(*rates.at(place)); }
};

float inverseLength(float square) { return rsqrt(square + NORM_EPS); }

// The columns of a state are independent. A workgroup takes COLUMNS of them, each of which is
// spread over the registers of PARTS threads.
static const uint PARTS = 8, DEPTH = KEY_DIM / PARTS;
static const uint STRIPS = (VALUE_DIM + COLUMNS - 1) / COLUMNS;

struct Strip {
    uint sequence, head;
    uint part, lane, column;
    float state[DEPTH];

    __init(uint workgroup, uint t) {
        sequence = workgroup / STRIPS / a.valueHeads;
        head = workgroup / STRIPS % a.valueHeads;
        part = t / COLUMNS;
        lane = t % COLUMNS;
        column = workgroup % STRIPS * COLUMNS + lane;
        FOR(d, DEPTH) state[d] = 0;
    }

    bool exists() { return VALUE_DIM % COLUMNS == 0 || column < VALUE_DIM; }

    float* within(uint slot) {
        return a.state + (((wide(slot, a.valueHeads) + head) * KEY_DIM + part * DEPTH) * VALUE_DIM + column);
    }

    [mutating] void resume(Sequence from) {
        let kept = within(from.source());
        if (isSlot(from.source()) && exists()) FOR(d, DEPTH) state[d] = kept[d * VALUE_DIM];
    }

    void keep(uint slot) {
        let kept = within(slot);
        if (isSlot(slot) && exists()) FOR(d, DEPTH) kept[d * VALUE_DIM] = state[d];
    }
};

#ifdef CHUNK
// With S the state before a chunk, and q, k and v as they are given:
//
//     u[i] = BETA[i] v[i] - RECALL[i] (k[i] @ S) - the sum over j < i of SOLVE[i][j] u[j]
//     result[i] = READ[i] (q[i] @ S) + the sum over j <= i of MIX[i][j] u[j]
//     the next S = DECAY S + the sum of WRITE[j] outer(k[j], u[j])
//
// These are the offsets of those coefficients, among the COEFFICIENTS of a chunk and a head.
static const uint SOLVE = 0, MIX = SOLVE + CHUNK * CHUNK;
static const uint RECALL = MIX + CHUNK * CHUNK, READ = RECALL + CHUNK;
static const uint BETA = READ + CHUNK, WRITE = BETA + CHUNK, DECAY = WRITE + CHUNK;

Slice coefficientsOf(uint head) {
    return { a.coefficients + head * COEFFICIENTS, a.valueHeads * COEFFICIENTS };
}
#endif
