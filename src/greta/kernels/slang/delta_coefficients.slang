// The part of the chunked delta rule that does not depend on the state, for one chunk and one head.
//
// A thread takes one pair of tokens. Half of the threads compute SOLVE, from two keys, and half
// compute MIX, from a query and a key. Padding after a sequence's last token neither decays nor
// updates the state.
#include "delta.slang"

static const uint THREADS = 2 * CHUNK * CHUNK, FOURS = KEY_DIM / 4;

groupshared float4 vectors[2 * CHUNK][FOURS + 1];  // the keys, then the queries
groupshared float keyScales[CHUNK], decays[CHUNK], betas[CHUNK];

// The product of the decays of the tokens from `first` to `last`. A difference of running sums of
// logarithms would lose small steps that follow a large one.
float decayOver(uint first, uint last) {
    float product = 1;
    FOR(i, CHUNK) product *= first <= i && i <= last ? decays[i] : 1;
    return product;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let chunk = workgroup / a.valueHeads;
    let head = Head(workgroup % a.valueHeads);
    let own = t / CHUNK;
    let i = own % CHUNK;
    let j = t % CHUNK;
    let isQuery = own >= CHUNK;

    let padding = paddingOf(chunk, t / (2 * CHUNK));
    if (padding >= 0) {
        for (uint d = t % (2 * CHUNK); d < VALUE_DIM; d += 2 * CHUNK) head.results.at(padding)[d] = 0;
    }
    if (a.order[chunk * CHUNK] < 0) return;

    let place = a.order[chunk * CHUNK + i];
    let given = isQuery ? head.queries.at(place) : head.keys.at(place);
    for (uint d = j; d < FOURS; d += CHUNK) {
        float4 four = 0;
        if (place >= 0) FOR(k, 4) four[k] = given[4 * d + k];
        vectors[own][d] = four;
    }
    if (!isQuery && j == 0) {
        decays[i] = place < 0 ? 1 : head.decay(place);
        betas[i] = place < 0 ? 0 : head.beta(place);
    }
    GroupMemoryBarrierWithGroupSync();

    float4 products = 0, squares = 0;
    for (uint d = 0; d < FOURS; d++) {
        let four = vectors[own][d];
        products = fma(four, vectors[j][d], products);
        squares = fma(four, four, squares);
    }
    let scale = inverseLength(chain(squares, float4(1), 0));
    if (!isQuery && j == 0) keyScales[i] = scale;
    GroupMemoryBarrierWithGroupSync();

    let out = coefficientsOf(workgroup % a.valueHeads).at(chunk);
    let weight = scale * (isQuery ? QUERY_SCALE : betas[i]);
    let overlap = weight * keyScales[j] * chain(products, float4(1), 0);
    out[SOLVE + t] = j < i + uint(isQuery) ? overlap * decayOver(j + 1, i) : 0;
    if (j == 0) out[RECALL + own] = weight * decayOver(0, i);
    if (t < CHUNK) {
        out[BETA + t] = betas[t];
        out[WRITE + t] = keyScales[t] * decayOver(t + 1, CHUNK - 1);
    }
    if (t == 0) out[DECAY] = decayOver(0, CHUNK - 1);
}
