// Flash attention for prefill, with both products on the matrix units.
//
// The query heads of a KV head are packed into the rows of a tile, token by token. Each of
// SUBGROUPS subgroups takes SIDE rows. In the softmax, LANES threads share a row.
//
// Operands are fp16. A query is scaled by a power of two to fit, and so is each key and each value
// of a bfloat16 or q8_0 cache. A value's exponent is added to its score, so that the softmax weight
// undoes the scaling.
//
// If HELD, the queries stay in fragments. RDNA's fragments duplicate their elements and would take
// too many registers, so there the threads keep the raw bytes and rebuild the fragments for each
// block.
#include "keys.slang"
#include "matrices.slang"

static const uint THREADS = SUBGROUPS * SUBGROUP, QUERIES = SUBGROUPS * SIDE;
static const uint BLOCK = 32;  // keys
static const uint VECTORS = DIM / 8, PITCH = VECTORS + 1, SCORE_PITCH = BLOCK / 4 + 1;
static const uint LANES = SUBGROUP / SIDE, SCORES = BLOCK / LANES;
static const uint OWN = (VECTORS + LANES - 1) / LANES;  // a thread's vectors of its query
static const uint LOADERS = THREADS / BLOCK, LOADS = (VECTORS + LOADERS - 1) / LOADERS;  // of a key
static const bool SCALED = DType(KV_TYPE) != DType.f16;

// Weights are 2^(score - peak + HEADROOM), and the peak is raised only when a score passes it by
// SLACK. That keeps small weights within fp16's range, and makes rescaling rare.
static const float HEADROOM = 10, SLACK = 5;

// A block's keys and values, and then each subgroup's scores. At first it holds the queries.
static const uint OPERANDS_END = 2 * BLOCK * PITCH, SCORES_END = OPERANDS_END + QUERIES * SCORE_PITCH;
groupshared uint4 tile[SCORES_END > QUERIES * PITCH ? SCORES_END : QUERIES * PITCH];
// For each key: its scale, its value's exponent e, and 2^-e.
groupshared float4 exponents[SCALED ? BLOCK : 1];

// The maximum over `count` lanes of the subgroup that are `stride` apart.
float maxOver(float x, uint count, uint stride) {
    FOR(i, 4) if (1 << i < count) x = max(x, WaveReadLaneAt(x, WaveGetLaneIndex() ^ stride << i));
    return x;
}

float peakOf(Eight x, float peak) {
    FOR(i, 8) peak = max(peak, abs(x[i]));
    return peak;
}

// A thread's part of one key, or of one value.
struct Part {
    Loaded loaded[LOADS];

    static uint vector(uint t, uint i) { return min(t % LOADERS + i * LOADERS, VECTORS - 1); }

    __init(Key key, Pool pool, uint kvHead, uint t) {
        FOR(i, LOADS) loaded[i] = key.load(pool, kvHead, 8 * vector(t, i));
    }

    // Stores this part in `tile` as fp16, scaled by 2^-exponent, and returns the exponent. For a key
    // on an `unmapped` page, it stores a NaN.
    int put(uint start, bool unmapped, int least, uint t) {
        int exponent = 0;
        if (SCALED) {
            float peak = 0;
            FOR(i, LOADS) peak = peakOf(loaded[i].values(), peak);
            exponent = clamp(excessOverHalf(maxOver(peak, LOADERS, 1)), least, 113);
        }
        FOR(i, LOADS) if (t % LOADERS + i * LOADERS < VECTORS) {
            var halves = loaded[i].first;
            if (SCALED || !Loaded.IN_PAIRS) halves = halvesOf(times(loaded[i].values(), powerOfTwo(-exponent)));
            if (i == 0 && unmapped) halves.x = 0x7e00;
            tile[start + t / LOADERS * PITCH + vector(t, i)] = halves;
        }
        return exponent;
    }
};

Eight padded(Elements q, uint d) {
    Eight values = {};
    if (K_DIM == DIM || d < K_DIM) values = q.read8(d, K_DIM, ALIGNED);
    return values;
}

// Stores a thread's part of a query in `tile`. Returns the factor from a q.k sum to a base-2 score.
float putQuery(Elements q, uint row, uint part) {
    float peak = 0;
    FOR_PRODUCTS(i, OWN) {
        peak = peakOf(padded(q, 8 * min(part + i * LANES, VECTORS - 1)), peak);
    }
    let exponent = clamp(excessOverHalf(maxOver(peak, LANES, SIDE)), -100, 113);
    FOR_PRODUCTS(i, OWN) if (part + i * LANES < VECTORS) {
        let values = padded(q, 8 * (part + i * LANES));
        tile[row * PITCH + part + i * LANES] = halvesOf(times(values, powerOfTwo(-exponent)));
    }
    return powerOfTwo(exponent) * a.scale * LOG2_E;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID) {
    // Later tiles attend to the most keys, so they are scheduled first.
    let sharing = a.heads / a.kvHeads;
    let count = a.tokens * sharing;
    let down = tiles(count, QUERIES);
    let workgroup = id.x + a.firstWorkgroup;
    let kvHead = workgroup % a.kvHeads;
    let reversed = a.rows / a.tokens * down - 1 - workgroup / a.kvHeads;
    let batch = reversed / down;
    let top = reversed % down * QUERIES;
    let length = lengthOf(batch);
    let latest = visibleTo((min(top + QUERIES, count) - 1) / sharing, length);
    var wanted = Range(visibleTo(top / sharing, length).begin, latest.end);

    let t = subgroupIndex() * SUBGROUP + WaveGetLaneIndex();
    let corner = subgroupIndex() * SIDE;
    let row = corner + WaveGetLaneIndex() % SIDE;
    let part = WaveGetLaneIndex() / SIDE;
    let token = min(top + row, count - 1) / sharing;
    let head = kvHead * sharing + min(top + row, count - 1) % sharing;
    let visible = visibleTo(token, length);
    let fragmentScores = OPERANDS_END + corner * SCORE_PITCH;
    let ownScores = OPERANDS_END + row * SCORE_PITCH;

    let at = wide(batch, a.qStrides.x) + wide(head, a.qStrides.y) + wide(token, a.qStrides.z);
    let factor = putQuery(Elements(a.q, DType(Q_TYPE)).from(at), row, part);
    subgroupBarrier();
    LeftFragment queries[DIM / SIDE];
    uint4 bytes[OWN];
    if (HELD) FOR(d, DIM / SIDE) queries[d] = LeftFragment.Load<BY_ROWS>(tile, corner * PITCH + d * SIDE / 8, PITCH);
    else FOR(i, OWN) bytes[i] = tile[row * PITCH + min(part + i * LANES, VECTORS - 1)];
    // The scores will overwrite other subgroups' queries.
    if (QUERIES > 2 * BLOCK) GroupMemoryBarrierWithGroupSync();
    SumFragment sums[DIM / SIDE];
    FOR(d, DIM / SIDE) sums[d] = SumFragment(0.0);

    float peak = UNSEEN, total = 0;
#ifdef SCREENED
    wanted.begin = screen(batch, head, Range(wanted.begin, latest.begin), t);
    if (visible.begin < wanted.begin) total = NAN;
#endif
    var first = wanted.begin / int(BLOCK) * int(BLOCK);
    if (first < wanted.end) {
        // Keys and values are prefetched one block ahead, and page table entries two.
        var key = Key(batch, first + int(t / LOADERS), wanted);
        var keys = Part(key, Pool.keys, kvHead, t);
        var values = Part(key, Pool.values, kvHead, t);
        var following = Key(batch, first + int(BLOCK + t / LOADERS), wanted);
        for (; first < wanted.end; first += BLOCK) {
            GroupMemoryBarrierWithGroupSync();
            let ofKey = keys.put(0, !key.mapped(), -100, t);
            let ofValue = values.put(BLOCK * PITCH, false, -64, t);
            if (SCALED && t % LOADERS == 0) {
                exponents[t / LOADERS] = float4(powerOfTwo(ofKey), ofValue, powerOfTwo(-ofValue), 0);
            }
            key = following;
            keys = Part(key, Pool.keys, kvHead, t);
            values = Part(key, Pool.values, kvHead, t);
            following = Key(batch, first + int(2 * BLOCK + t / LOADERS), wanted);
            GroupMemoryBarrierWithGroupSync();

            SumFragment products[BLOCK / SIDE];
            FOR(j, BLOCK / SIDE) products[j] = SumFragment(0.0);
            FOR_PRODUCTS(d, DIM / SIDE) {
                let vector = d * SIDE / 8;
                // The scores' region has room for eight vectors of a query at a time.
                if (!HELD && vector % 8 == 0) {
                    subgroupBarrier();
                    FOR(i, OWN) if (i * LANES / 8 == vector / 8) tile[ownScores + part + i * LANES % 8] = bytes[i];
                    subgroupBarrier();
                }
                LeftFragment rows;
                if (HELD) rows = queries[d];
                else rows = LeftFragment.Load<BY_ROWS>(tile, fragmentScores + vector % 8, SCORE_PITCH);
                FOR(j, BLOCK / SIDE) {
                    let columns = RightFragment.Load<BY_COLUMNS>(tile, j * SIDE * PITCH + vector, PITCH);
                    products[j] = coopMatMulAdd<float, false>(rows, columns, products[j]);
                }
            }
            if (!HELD) subgroupBarrier();
            FOR(j, BLOCK / SIDE) products[j].Store<BY_ROWS>(tile, fragmentScores + j * SIDE / 4, SCORE_PITCH);
            subgroupBarrier();

            float scores[SCORES];
            var higher = UNSEEN;
            FOR(i, SCORES / 4) {
                let four = asfloat(tile[ownScores + part * SCORES / 4 + i]);
                FOR(c, 4) {
                    let j = part * SCORES + 4 * i + c;
#ifdef ADJUSTED
                    let plain = (SCALED ? four[c] * exponents[j].x : four[c]) * factor / LOG2_E;
                    var score = adjusted(plain, batch, head, token, min(uint(first) + j, uint(wanted.end - 1)));
                    score = score == UNSEEN ? -INFINITY : fma(score, LOG2_E, SCALED ? exponents[j].y : 0);
#else
                    let score = SCALED ? fma(four[c] * exponents[j].x, factor, exponents[j].y) : four[c] * factor;
#endif
                    scores[4 * i + c] = visible.holds(first + int(j)) ? score : -INFINITY;
                    higher = max(higher, scores[4 * i + c]);
                }
            }
            higher = maxOver(higher, LANES, SIDE);
            subgroupBarrier();

            // The softmax weights overwrite the scores, and the rescaling factors are stored after
            // them.
            let raised = higher - peak > SLACK;
            let anyRaised = WaveActiveAnyTrue(raised);
            if (anyRaised) {
                let rescale = raised ? exp2(peak - higher) : 1;
                peak = raised ? higher : peak;
                total *= rescale;
                FOR(i, SIDE / 4) if (i % LANES == part) tile[ownScores + BLOCK / 8 + i] = asuint(rescale);
            }
            FOR(i, SCORES / 8) {
                Eight weights;
                FOR(c, 8) {
                    weights[c] = exp2(scores[8 * i + c] - peak + HEADROOM);
                    total = fma(weights[c], SCALED ? exponents[part * SCORES + 8 * i + c].z : 1, total);
                }
                tile[ownScores + part * SCORES / 8 + i] = halvesOf(weights);
            }
            subgroupBarrier();

            if (anyRaised) {
                let factors = SumFragment.Load<BY_ROWS>(tile, fragmentScores + BLOCK / 8, SCORE_PITCH);
                FOR(d, DIM / SIDE) sums[d] = sums[d] * factors;
            }
            FOR_PRODUCTS(j, BLOCK / SIDE) {
                let weights = LeftFragment.Load<BY_ROWS>(tile, fragmentScores + j * SIDE / 8, SCORE_PITCH);
                FOR(d, DIM / SIDE) {
                    let rows = RightFragment.Load<BY_ROWS>(tile, (BLOCK + j * SIDE) * PITCH + d * SIDE / 8, PITCH);
                    sums[d] = coopMatMulAdd<float, false>(weights, rows, sums[d]);
                }
            }
        }
    }

    FOR(i, 2) if (1 << i < LANES) total += WaveReadLaneAt(total, WaveGetLaneIndex() ^ SIDE << i);
    let place = (wide(batch, a.tokens) + token) * a.heads + head;
    let normaliser = finish((peak - HEADROOM) / LOG2_E, total, place, head, top + row < count && part == 0);
    let out = Elements(a.out, a.outType).from(place * V_DIM);
    [loop] for (uint start = 0; start < DIM; start += BLOCK) {
        subgroupBarrier();
        FOR(d, DIM / SIDE) if (d * SIDE / BLOCK * BLOCK == start) {
            sums[d].Store<BY_ROWS>(tile, fragmentScores + d * SIDE % BLOCK / 4, SCORE_PITCH);
        }
        subgroupBarrier();
        [loop] for (uint i = part; i < BLOCK / 8; i += LANES) {
            let values = eight(asfloat(tile[ownScores + 2 * i]), asfloat(tile[ownScores + 2 * i + 1]));
            if (top + row < count && start + 8 * i < V_DIM) {
                out.write8(start + 8 * i, V_DIM, times(values, normaliser), ALIGNED);
            }
        }
    }
}
