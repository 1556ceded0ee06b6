// A row's mean in the portable arithmetic. Every thread loads one run, and the first CHAINS threads
// add them up.
#pragma once
#include "portable.slang"

groupshared float terms[RUN][THREADS];
groupshared float chains[CHAINS];

// Loads and tidies one run. Elements from `end` on are zero.
Eight tidyRun(Elements x, uint d, uint end) {
    Eight values = {};
    if (d < end) values = x.read8(d, end, ALIGNED);
    FOR(i, RUN) values[i] = tidy(values[i]);
    return values;
}

// The mean of x - `centre`, or of its squares. Every thread must call it.
float mean(Elements x, uint dim, float centre, bool squares, uint t) {
    float sum = 0;
    var values = tidyRun(x, RUN * t, dim);
    for (uint d = RUN * t; d - RUN * t < dim; d += RUN * THREADS) {
        FOR(i, RUN) {
            let value = d + i < dim ? tidy(values[i] - centre) : 0;
            terms[i][t] = squares ? value * value : value;
        }
        values = tidyRun(x, d + RUN * THREADS, dim);
        GroupMemoryBarrierWithGroupSync();
        if (t < CHAINS) {
            FOR(round, THREADS / CHAINS) FOR(i, RUN) sum = sum + terms[i][round * CHAINS + t];
            chains[t] = sum;
        }
        GroupMemoryBarrierWithGroupSync();
    }
    return tree(chains) * reciprocal(float(dim));
}
