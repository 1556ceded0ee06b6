// RoPE of q and k, and the write of k and v to the cache. A thread takes one pair of one head.
//
// A head has DIM values of TYPE. Its first PAIRS pairs, INTERLEAVED or not, are rotated and
// multiplied by SCALE. With EPS, q and k first go through RMSNorm. With QUANTISED, the cache is in
// q8_0. With either, a workgroup has whole heads. POOLS is 1 for a latent cache, which has no v,
// and otherwise 2.
#include "cache_codes.slang"

#ifdef PORTABLE
#include "portable.slang"
#define TIDY(pair) tidyPair(pair)
float2 tidyPair(float2 pair) { return float2(tidy(pair.x), tidy(pair.y)); }
#else
#define TIDY(pair) pair
#endif

// The cosine and sine of an angle in units of 2^-32 turns. Vulkan's built-in functions guarantee
// only 11 bits.
float2 unitCircle(uint turn) {
    let quarter = (turn + (1u << 29)) >> 30;
    let x = float(int(turn - (quarter << 30))) * (6.283185307179586 / 4294967296.0);
    let s = x * x;
    let cos = 1 + s * (-1.0 / 2 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
    let sin = x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
    let point = quarter % 2 == 0 ? float2(cos, sin) : float2(-sin, cos);
    return quarter < 2 ? point : -point;
}

#ifdef EPS
groupshared float squares[THREADS];

// Every thread of the workgroup must call it.
float normFactor(float2 x, uint t) {
    squares[t] = dot(x, x);
    GroupMemoryBarrierWithGroupSync();
    float sum = 0;
    FOR(i, DIM / 2) sum += squares[t - t % (DIM / 2) + i];
    return rsqrt(sum / DIM + EPS);
}
#endif

#ifdef QUANTISED
groupshared float staged[2 * THREADS];

// A pair's two elements may lie in different q8_0 groups, so the threads exchange them through
// shared memory: thread t stores values 2t and 2t + 1 of the workgroup. Every thread must call it.
void quantise(CacheCodes to, uint64_t start, bool stored, float2 x, uint2 at, uint t) {
    let pair = t % (DIM / 2);
    FOR(i, 2) staged[2 * (t - pair) + at[i]] = x[i];
    GroupMemoryBarrierWithGroupSync();
    uint peak = 0;  // As bits, a NaN is the largest.
    FOR(i, CacheCodes.GROUP) peak = max(peak, magnitude(staged[2 * t / CacheCodes.GROUP * CacheCodes.GROUP + i]));
    if (stored) to.write2(start + 2 * pair, float2(staged[2 * t], staged[2 * t + 1]), asfloat(peak));
}
#endif

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let pairs = DIM / 2;
    let heads = a.heads + POOLS * a.kvHeads;
    let across = tiles(heads * pairs, THREADS);
    let workgroup = id.x + a.firstWorkgroup;
    let token = workgroup / across;
    let index = workgroup % across * THREADS + t;
    let pair = index % pairs;
    let head = min(index / pairs, heads - 1);
    let isQuery = head < a.heads;
    let isValue = head >= a.heads + a.kvHeads;
    let own = isQuery ? head : head - a.heads - (isValue ? a.kvHeads : 0);
    let position = a.positions[token];

    let source = Rows(isQuery ? a.q : isValue ? a.v : a.k, DType(TYPE), isQuery ? a.qStride : isValue ? a.vStride : a.kStride);
    let from = source.row(token).from(own * DIM);
    let at = INTERLEAVED || pair >= PAIRS ? uint2(2 * pair, 2 * pair + 1) : uint2(pair, PAIRS + pair);
    var x = TIDY(float2(from.read(at.x), from.read(at.y)));
    let frequency = pair < PAIRS ? a.turns[pair] : 0;

    var to = Elements(a.out, a.outType);
    var slot = wide(token, a.heads) + head;
    var stored = index / pairs < heads;
    if (!isQuery) {
        let entry = uint(position) / a.pageSize;
        var page = a.pages;
        let at = wide(token / a.tokens, a.tableWidth) + min(entry, a.tableWidth - 1);
        if (position >= 0 && entry < a.tableWidth) page = a.pageTable[at];
        to = Elements(isValue ? a.values : a.keys, a.cacheType);
        slot = (wide(page, a.kvHeads) + own) * a.pageSize + uint(position) % a.pageSize;
        stored = stored && page < a.pages;
    }
#ifdef EPS
    let gains = floats(isQuery ? a.qNorm : a.kNorm);
    let normed = float2(gains.read(at.x), gains.read(at.y)) * (x * normFactor(x, t));
    if (!isValue) x = normed;
#endif
    if (!isValue && pair < PAIRS) {
        let by = TIDY(SCALE * unitCircle(uint(frequency * uint64_t(int64_t(position)) >> 32)));
        x = TIDY(float2(x.x * by.x - x.y * by.y, x.y * by.x + x.x * by.y));
    }
#ifdef QUANTISED
    quantise(CacheCodes(to.address, isValue ? a.valueScales : a.keyScales), slot * DIM, stored && !isQuery, x, at, t);
    if (!isQuery) return;
#endif
    if (stored) FOR(i, 2) to.from(slot * DIM).write(at[i], x[i]);
}
