// Flash attention for prefill. A workgroup takes QUERIES tokens of one head.
//
// Dimensions pass through shared memory one SLICE at a time, so that any head size fits in 32 KiB.
// A thread owns four queries: it computes their scores for four keys, and four output dimensions
// per slice. A wide head's accumulators would not fit in registers, so STRIPS workgroups share its
// slices.
#include "attention.slang"

static const uint THREADS = 128, QUERIES = 32, SLICE = 64;
static const uint KEY_SLICES = (K_DIM + SLICE - 1) / SLICE;
static const uint SLICES = (V_DIM + STRIPS * SLICE - 1) / (STRIPS * SLICE);  // of a strip
static const uint PITCH = SLICE / 4 + 1, WEIGHT_PITCH = QUERIES / 4 + 1;

groupshared float4 tileLeft[KEYS * WEIGHT_PITCH];  // queries, then the weights by key
groupshared float4 tileRight[KEYS * PITCH];        // keys, then values
groupshared float4 partials[THREADS];              // each thread's maxima, and at the end its totals

void fetchBlock(Pool pool, uint slice, uint batch, uint head, uint first, Range wanted, uint t) {
    FOR(i, KEYS / 16) {
        let j = t / 8 + 16 * i;
        let x = Slot(batch, head, first + j, wanted).read(pool, slice * SLICE + t % 8 * 8);
        FOR(h, 2) tileRight[j * PITCH + t % 8 * 2 + h] = FOUR_OF(x, h);
    }
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    // Later tiles attend to the most keys, so they are scheduled first.
    let workgroup = (id.x + a.firstWorkgroup) / STRIPS;
    let firstSlice = (id.x + a.firstWorkgroup) % STRIPS * SLICES;
    let down = tiles(a.tokens, QUERIES);
    let head = workgroup % a.heads;
    let batch = workgroup / a.heads / down;
    let top = (down - 1 - workgroup / a.heads % down) * QUERIES;
    let last = a.tokens - 1;
    let length = lengthOf(batch);
    let latest = visibleTo(min(top + QUERIES - 1, last), length);
    var wanted = Range(visibleTo(top, length).begin, latest.end);

    let y = t / 16;
    let x = t % 16;
    Range visible[4];
    FOR(i, 4) visible[i] = visibleTo(min(top + 4 * y + i, last), length);
    float4 peak = UNSEEN, total = 0;  // by query
    float4 sums[SLICES][4] = {};
#ifdef SCREENED
    wanted.begin = screen(batch, head, Range(wanted.begin, latest.begin), t);
    FOR(i, 4) if (visible[i].begin < wanted.begin) total[i] = NAN;
#endif

    for (uint first = wanted.begin / KEYS * KEYS; first < wanted.end; first += KEYS) {
        float4 scores[4] = {};  // by key, then query
        [loop] for (uint slice = 0; slice < KEY_SLICES; slice++) {
            GroupMemoryBarrierWithGroupSync();
            FOR(i, QUERIES / 16) {
                let row = t / 8 + 16 * i;
                let q = query(batch, head, min(top + row, last), slice * SLICE + t % 8 * 8);
                FOR(h, 2) tileLeft[row * PITCH + t % 8 * 2 + h] = FOUR_OF(q, h);
            }
            fetchBlock(Pool.keys, slice, batch, head, first, wanted, t);
            GroupMemoryBarrierWithGroupSync();
            for (uint d = 0; d < SLICE / 4; d++) {
                float4 q[4];
                FOR(i, 4) q[i] = tileLeft[(4 * y + i) * PITCH + d];
                FOR(j, 4) {
                    let k = tileRight[(x + 16 * j) * PITCH + d];
                    FOR(i, 4) scores[j][i] = chain(q[i], k, scores[j][i]);
                }
            }
        }

        var higher = peak;
        FOR(j, 4) {
            let key = first + x + 16 * j;
            FOR(i, 4) {
                let token = min(top + 4 * y + i, last);
                scores[j][i] = visible[i].holds(key) ? adjusted(scores[j][i], batch, head, token, key) : UNSEEN;
            }
            higher = max(higher, scores[j]);
        }
        partials[t] = higher;
        GroupMemoryBarrierWithGroupSync();
        FOR(i, 16) higher = max(higher, partials[16 * y + i]);
        FOR(i, 4) if (higher[i] > peak[i]) {
            let rescale = weightOf(peak[i], higher[i]);
            total[i] *= rescale;
            FOR(s, SLICES) sums[s][i] *= rescale;
        }
        peak = higher;
        FOR(j, 4) {
            float4 weights;
            FOR(i, 4) weights[i] = weightOf(scores[j][i], peak[i]);
            total += weights;
            tileLeft[(x + 16 * j) * WEIGHT_PITCH + y] = weights;
        }

        FOR(s, SLICES) {
            if (s > 0) GroupMemoryBarrierWithGroupSync();
            fetchBlock(Pool.values, firstSlice + s, batch, head, first, wanted, t);
            GroupMemoryBarrierWithGroupSync();
            for (uint j = 0; j < KEYS; j += 4) FOR(u, 4) {
                let weights = tileLeft[(j + u) * WEIGHT_PITCH + y];
                let v = tileRight[(j + u) * PITCH + x];
                FOR(i, 4) sums[s][i] = fma(float4(weights[i]), v, sums[s][i]);
            }
        }
    }

    GroupMemoryBarrierWithGroupSync();
    partials[t] = total;
    GroupMemoryBarrierWithGroupSync();
    total = 0;
    FOR(i, 16) total += partials[16 * y + i];
    FOR(i, 4) if (top + 4 * y + i <= last) {
        let row = (wide(batch, a.tokens) + top + 4 * y + i) * a.heads + head;
        let out = Elements(a.out, a.outType).from(row * V_DIM);
        let normaliser = finish(peak[i], total[i], row, head, x == 0 && firstSlice == 0);
        FOR(s, SLICES) [loop] for (uint c = 0; c < 4; c++) {
            let d = (firstSlice + s) * SLICE + 4 * x + c;
            if (d < V_DIM) out.write(d, sums[s][i][c] * normaliser);
        }
    }
}
