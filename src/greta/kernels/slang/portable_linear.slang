// Linear in the portable arithmetic. A thread runs one chain of ROWS x COLUMNS sums, and a
// workgroup is TEAMS sets of chains side by side.
//
// The rows and columns are those of linear.slang. With one row a tile, pairs need no sorting.
#include "linear.slang"

static const uint WIDTH = TEAMS * COLUMNS;

typedef float Sums[ROWS][COLUMNS];

groupshared float partials[ROWS * WIDTH][CHAINS + 1];

uint rowAt(uint place) { return ROWS == 1 ? place : rowIn(place); }

Eight input(uint row, uint k) {
    let x = Rows(a.x.address, DType(X_TYPE), a.x.stride).row(row);
    Eight values = {};
    if (k < a.depth) values = x.read8(k, a.depth, ALIGNED);
    return values;
}

#ifndef AS_FLOATS
// A run is a group, whose inputs become 16-bit integers times a power of two.
Sums runChain(uint chain, uint rows[ROWS], Address weights[COLUMNS], uint groups) {
    Sums sums = {};
    for (uint group = chain; group < groups; group += CHAINS) {
        uint peaks[ROWS];
        FOR(r, ROWS) peaks[r] = FLOOR;
        for (uint part = 0; part < EIGHTS; part++) FOR(r, ROWS) {
            let x = input(rows[r], GROUP * group + 8 * part);
            FOR(i, 8) peaks[r] = max(peaks[r], magnitude(x[i]));
        }

        int dots[ROWS][COLUMNS] = {}, totals[ROWS] = {};
        for (uint part = 0; part < EIGHTS; part++) {
            int integers[ROWS][8];
            FOR(r, ROWS) {
                let x = input(rows[r], GROUP * group + 8 * part);
                let stretch = powerOfTwo(127 + 14 - int(peaks[r] >> 23));
                FOR(i, 8) {
                    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
                    let nearest = asint(flushed(x[i]) * stretch + 12582912.0) - 0x4b400000;
                    integers[r][i] = clamp(nearest, -32767, 32767);
                    totals[r] += integers[r][i];
                }
            }
            let endsShare = 8 * (part + 1) % SHARE == 0;
            FOR(c, COLUMNS) {
                let raw = quantised.fetch(weights[c], groups, group, part);
                let levels = quantised.levels(raw, part);
                FOR(r, ROWS) FOR(i, 8) dots[r][c] += int(levels[i]) * integers[r][i];
                if (endsShare) {
                    let by = quantised.scaleAndOffset(raw, part);
                    FOR(r, ROWS) {
                        var term = float(dots[r][c] - ZERO * totals[r]) * by.x;
                        if (OFFSETS) term = term + float(totals[r]) * by.y;
                        let step = powerOfTwo(int(peaks[r] >> 23) - 127 - 14);
                        sums[r][c] = sums[r][c] + term * (peaks[r] < 0x7f800000u ? step : NAN);
                        dots[r][c] = 0;
                    }
                }
            }
            if (endsShare) FOR(r, ROWS) totals[r] = 0;
        }
    }
    return sums;
}
#else
Sums runChain(uint chain, uint rows[ROWS], Address weights[COLUMNS], uint groups) {
    Sums sums = {};
    for (uint k = RUN * chain; k < a.depth; k += RUN * CHAINS) {
        let part = k / 8 % EIGHTS;
        Raw raw[COLUMNS];
        FOR(c, COLUMNS) raw[c] = FORMAT.fetch(weights[c], groups, k / GROUP, part);
        FOR(r, ROWS) {
            var x = input(rows[r], k);
            FOR(i, 8) x[i] = shorten(x[i], DType.AS_FLOATS);
            FOR(c, COLUMNS) sums[r][c] = extend(sums[r][c], x, FORMAT.decode(raw[c], part));
        }
    }
    return sums;
}
#endif

float total(uint index) {
    float chains[CHAINS];
    FOR(i, CHAINS) chains[i] = partials[index][i];
    return tree(chains);
}

[shader("compute")][numthreads(TEAMS * CHAINS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    // Workgroups that read the same weights are neighbours, so that the cache serves all but one.
    let workgroup = id.x + a.firstWorkgroup;
    let firstPlace = workgroup % tiles(places(), ROWS) * ROWS;
    let first = workgroup / tiles(places(), ROWS) * WIDTH;
    if (rowAt(firstPlace) >= a.rows) return;
    let packed = weightsOf(rowAt(firstPlace));
    uint rows[ROWS];
    FOR(r, ROWS) rows[r] = inputOf(rowAt(firstPlace + r));
    let own = t / CHAINS * COLUMNS;
    Address weights[COLUMNS];
    FOR(c, COLUMNS) weights[c] = packed.row(first + own + c);

    let sums = runChain(t % CHAINS, rows, weights, packed.groups);
    FOR(r, ROWS) FOR(c, COLUMNS) partials[r * WIDTH + own + c][t % CHAINS] = sums[r][c];
    GroupMemoryBarrierWithGroupSync();

    let sides = GATED ? 2 : 1;
    if (t >= ROWS * WIDTH || t % sides != 0) return;
    let row = rowAt(firstPlace + t / WIDTH);
    finish(row, (first + t % WIDTH) / sides, total(t), GATED ? total(t + 1) : 0);
}
