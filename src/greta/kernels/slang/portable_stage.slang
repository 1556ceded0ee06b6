// Converts rows to the layout of portable_inputs.slang. A thread takes a run. With NORMED, each
// workgroup recomputes its row's RMSNorm factor.
#include "portable_inputs.slang"
#include "portable_mean.slang"

#ifdef AS_FLOATS
void store(Eight values, uint row, uint groups, uint run, uint t) {
    if (run >= EIGHTS * groups) return;
    FOR(half, 2) {
        uint4 four;
        FOR(i, 4) four[i] = asuint(shorten(values[4 * half + i], DType.AS_FLOATS));
        store16(Input.locate(a.staged, row, groups, run, half), four);
    }
}
#else
groupshared uint peaks[THREADS];
groupshared int totals[THREADS];

void store(Eight values, uint row, uint groups, uint run, uint t) {
    let part = t % EIGHTS;
    uint peak = FLOOR;
    FOR(i, RUN) peak = max(peak, magnitude(values[i]));
    peaks[t] = peak;
    GroupMemoryBarrierWithGroupSync();
    FOR(i, EIGHTS) peak = max(peak, peaks[t - part + i]);

    let exponent = int(peak >> 23) - 127 - 14;
    uint2 digits[DIGITS] = {};
    int total = 0;
    FOR(i, RUN) {
        // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
        let integer = clamp(asint(values[i] * powerOfTwo(-exponent) + 12582912.0) - 0x4b400000, -32767, 32767);
        digits[0][i / 4] |= uint(integer >> 8 & 255) << 8 * (i % 4);
        digits[1][i / 4] |= uint(integer - 128 & 255) << 8 * (i % 4);
        total += integer;
    }
    totals[t] = total;
    GroupMemoryBarrierWithGroupSync();
    if (run >= EIGHTS * groups) return;

    FOR(digit, DIGITS) {
        let at = Digits.locate(a.staged, row, groups, run / EIGHTS, 2 * digit + part / 2) + 8 * (part % 2);
        storeAligned<8>((uint2*)at, digits[digit]);
    }
    if (part == 0) {
        let halves = int2(totals[t] + totals[t + 1], totals[t + 2] + totals[t + 3]);
        let step = peak < magnitude(INFINITY) ? powerOfTwo(exponent) : NAN;
        let rest = float4(step, float(halves.x + halves.y), float(halves.x), float(halves.y));
        store16(Digits.locate(a.staged, row, groups, run / EIGHTS, 2 * DIGITS), asuint(rest));
    }
}
#endif

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let across = tiles(a.depth, RUN * THREADS);
    let row = (id.x + a.firstWorkgroup) / across;
    let run = (id.x + a.firstWorkgroup) % across * THREADS + t;
    let x = Rows(a.x.address, DType(X_TYPE), a.x.stride).row(row);
    var values = tidyRun(x, RUN * run, a.depth);
    if (NORMED) {
        let gains = tidyRun(floats(a.norm), RUN * run, a.depth);
        let inverseRms = inverseRoot(mean(x, a.depth, 0, true, t) + tidy(a.eps));
        FOR(i, RUN) values[i] = tidy(tidy(values[i] * inverseRms) * gains[i]);
    }
    store(values, row, tiles(a.depth, GROUP), run, t);
}
