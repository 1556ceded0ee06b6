// The scores and shares of route.slang, as intents/portable/experts.py defines them.
#pragma once
#include "portable.slang"

groupshared float terms[EXPERTS];  // of the total, by expert

// The sigmoid of expressions/functions.py.
float sigmoid(float x) {
    let t = x * LOG2_E;
    let small = portableExp2(asfloat(asuint(t) | 0x80000000u));
    let large = reciprocal(1 + small);
    return asint(t) < 0 ? small * large : large;
}

float scoreOf(float logit) { return SIGMOID ? tidy(sigmoid(tidy(logit))) : tidy(logit); }
float biased(float score, float bias) { return tidy(score + tidy(bias)); }

float weight(uint rank, float peak) {
    return SIGMOID ? scores[rank] : portableExp2((scores[rank] - peak) * LOG2_E);
}

float totalOfTerms() {
    float chains[CHAINS] = {};
    for (uint first = 0; first < EXPERTS; first += RUN * CHAINS) {
        for (uint place = 0; place < RUN; place++) FOR(chain, CHAINS) {
            let e = first + RUN * chain + place;
            if (RUN * chain < EXPERTS && e < EXPERTS) chains[chain] = chains[chain] + terms[e];
        }
    }
    return tree(chains);
}

// Every thread must call it. A NaN in any expert's key makes the total NaN, even if that expert is
// not among the RIVALS.
void writeShares(uint row, uint t) {
    float peak = LOWEST;
    if (!SIGMOID && t < EXPERTS) for (uint r = 0; r < RIVALS; r++) peak = max(peak, scores[r]);
    for (uint rank = t; rank < EXPERTS; rank += THREADS) {
        let e = ranked[rank];
        let key = BIASED ? biased(scores[rank], a.bias[e]) : scores[rank];
        terms[e] = magnitude(key) > magnitude(INFINITY) ? key : rank < RIVALS ? weight(rank, peak) : 0;
    }
    GroupMemoryBarrierWithGroupSync();

    for (uint rank = t; rank < a.topK; rank += THREADS) {
        let total = totalOfTerms() + a.leastTotal;  // Without rivals, it is 1 or NaN.
        let share = tidy(weight(rank, peak) * (RIVALS > 0 ? reciprocal(total) : total));
        a.shares[wide(row, a.topK) + rank] = SCALED ? tidy(share * tidy(a.scales[ranked[rank]])) : share;
    }
}
