// Top-k routing: a row's best experts and their routing weights (shares). A workgroup takes a row
// of EXPERTS logits.
//
// An expert's rank is the number of experts that beat it, which PARTS threads count together. If
// GROUPED, only the experts of the best groups are eligible. Shares are normalised over the RIVALS
// best experts. BIASED and SCALED say whether there are per-expert biases, and per-expert scales
// for the shares.
#include "tensors.slang"

static const uint PARTS = THREADS >= 2 * EXPERTS ? THREADS / EXPERTS : 1;
static const uint PART = (EXPERTS + PARTS - 1) / PARTS, OWN = (EXPERTS + THREADS - 1) / THREADS;

groupshared float keys[PARTS * PART];
groupshared float scores[EXPERTS];  // of the groups, and later of the experts by their rank
groupshared uint counts[PARTS][EXPERTS], ranked[EXPERTS];

float asRanked(float key) { return magnitude(key) > magnitude(INFINITY) ? INFINITY : key; }

uint precedes(float key, uint index, float own, uint ownIndex) {
    return uint(key > own) | uint(key == own) & uint(index < ownIndex);
}

void keepBestGroups(uint t) {
    let size = EXPERTS / a.groups;
    for (uint g = t; g < a.groups; g += THREADS) {
        float best = -INFINITY, second = -INFINITY;
        for (uint e = g * size; e < (g + 1) * size; e++) {
            second = max(second, min(best, keys[e]));
            best = max(best, keys[e]);
        }
        scores[g] = asRanked(best + second);
    }
    GroupMemoryBarrierWithGroupSync();
    for (uint e = t; e < EXPERTS; e += THREADS) {
        uint rank = 0;
        for (uint g = 0; g < a.groups; g++) rank += precedes(scores[g], g, scores[e / size], e / size);
        if (rank >= a.topGroups) keys[e] = -INFINITY;
    }
    GroupMemoryBarrierWithGroupSync();
}

#ifdef PORTABLE
#include "portable_shares.slang"
#else
float scoreOf(float logit) { return SIGMOID ? 1 / (1 + exp(-logit)) : logit; }
float biased(float score, float bias) { return score + bias; }
float weight(uint rank, float peak) { return SIGMOID ? scores[rank] : exp(scores[rank] - peak); }

void writeShares(uint row, uint t) {
    for (uint rank = t; rank < a.topK; rank += THREADS) {
        float peak = -INFINITY, total = a.leastTotal;
        for (uint r = 0; r < RIVALS; r++) peak = max(peak, scores[r]);
        for (uint r = 0; r < RIVALS; r++) total += weight(r, peak);
        let share = weight(rank, peak) / total;
        a.shares[wide(row, a.topK) + rank] = SCALED ? share * a.scales[ranked[rank]] : share;
    }
}
#endif

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let row = id.x + a.firstWorkgroup;
    float own[OWN];
    FOR(i, OWN) {
        let e = t + i * THREADS;
        let logit = floats(a.logits.address).read(wide(row, a.logits.stride) + min(e, EXPERTS - 1));
        own[i] = scoreOf(logit);
        let key = asRanked(BIASED ? biased(own[i], a.bias[min(e, EXPERTS - 1)]) : own[i]);
        if (e < PARTS * PART) keys[e] = e < EXPERTS ? key : -INFINITY;
    }
    GroupMemoryBarrierWithGroupSync();
    if (GROUPED) keepBestGroups(t);

    for (uint at = t; at < PARTS * EXPERTS; at += THREADS) {
        let e = at % EXPERTS;
        let first = at / EXPERTS * PART;
        uint count = 0;
        for (uint i = 0; i < PART; i++) count += precedes(keys[first + i], first + i, keys[e], e);
        counts[at / EXPERTS][e] = count;
    }
    GroupMemoryBarrierWithGroupSync();
    FOR(i, OWN) if (t + i * THREADS < EXPERTS) {
        uint rank = 0;
        for (uint part = 0; part < PARTS; part++) rank += counts[part][t + i * THREADS];
        ranked[rank] = t + i * THREADS;
        scores[rank] = own[i];
    }
    GroupMemoryBarrierWithGroupSync();

    for (uint rank = t; rank < a.topK; rank += THREADS) a.choices[wide(row, a.topK) + rank] = ranked[rank];
    writeShares(row, t);
}
