// What the attention kernels share.
//
// Keys are processed in fixed-size blocks at absolute positions, which are merged in ascending
// order. A fully masked block leaves a query's accumulators unchanged, so a query's result does not
// depend on the other queries of the launch.
//
// DIM is the larger of K_DIM and V_DIM, and the shorter of the two reads as padded with zeros.
// ALIKE says that k and v have the same strides. CAPPED, LENGTHS, MASK_TYPE, SINKS, LSE and
// SCREENED are defined only if the call uses that feature.
#pragma once
#include "cache_codes.slang"

static const uint KEYS = 64;
static const float UNSEEN = -1e30;  // the score of a key that a query may not see

// The keys from `begin` up to `end`.
struct Range {
    int begin, end;

    bool holds(int key) { return key >= begin && key < end; }
};

uint capacity() { return a.pageSize * a.tableWidth; }

int lengthOf(uint batch) {
#ifdef LENGTHS
    return clamp(a.lengths[batch], 0, int(capacity()));
#else
    return int(capacity());
#endif
}

Range visibleTo(uint token, int length) {
    if (a.window == 0) return { 0, length };
    let end = max(0, length - int(a.tokens - token) + 1);
    return { max(0, end - int(a.window)), end };
}

// Eight dimensions of a query, scaled.
Eight query(uint batch, uint head, uint token, uint d) {
    Eight values = {};
    if (d < K_DIM) {
        let at = wide(batch, a.qStrides.x) + wide(head, a.qStrides.y) + wide(token, a.qStrides.z);
        values = Elements(a.q, a.type).from(at).read8(d, K_DIM, ALIGNED);
        FOR(i, 8) values[i] *= a.scale;
    }
    return values;
}

enum Pool { keys, values };

uint dimOf(Pool pool) { return pool == Pool.keys ? K_DIM : V_DIM; }

static const bool QUANTISED = DType(KV_TYPE) == DType.i8;

// One key vector or value vector.
struct Row {
    Pool pool;
    uint64_t at;

    __init(Pool within, uint page, uint kvHead, uint slot) {
        let strides = ALIKE || within == Pool.keys ? a.kStrides : a.vStrides;
        pool = within;
        at = wide(page, strides.x) + wide(kvHead, strides.y) + wide(slot, strides.z);
    }

    Elements elements() { return Elements(pool == Pool.keys ? a.k : a.v, DType(KV_TYPE)).from(at); }

    uint4 codes(uint d) {
        if (pool == Pool.keys) return CacheCodes(a.k, a.kScales).load8(at + d);
        return CacheCodes(a.v, a.vScales).load8(at + d);
    }

    Eight read8(uint d) {
        return QUANTISED ? CacheCodes.decode(codes(d)) : elements().read8(d, dimOf(pool), ALIGNED);
    }
};

// The location of a key and its value in the pools. Unused slots may hold anything, so they are
// never read.
struct Slot {
    uint page, kvHead, slot;
    bool wanted;

    __init(uint batch, uint head, int key, Range range) {
        wanted = range.holds(key);
        page = batch;
        if (wanted && a.pageTable != nullptr) {
            page = a.pageTable[wide(batch, a.tableWidth) + uint(key) / a.pageSize];
        }
        kvHead = head / (a.heads / a.kvHeads);
        slot = uint(key) % a.pageSize;
    }

    // This has a single return: with several, the result's registers would stay live throughout the
    // caller's loop.
    Eight read(Pool pool, uint d) {
        Eight values = {};
        if (wanted && d < dimOf(pool)) {
            values = eight(float4(NAN), float4(NAN));
            if (page < a.pages) values = Row(pool, page, kvHead, slot).read8(d);
        }
        return values;
    }
};

#ifdef SCREENED
groupshared bool nonFinite[SCREENED];

// Values before a query's window may be NaN, which a zero weight would not cancel. This scans
// `keys` (fewer than SCREENED, one per thread) and returns the key after the last non-finite value,
// where the tile then starts. Every thread of the workgroup must call it.
int screen(uint batch, uint head, Range keys, uint t) {
    let slot = Slot(batch, head, keys.begin + int(t), keys);
    if (slot.wanted) {
        uint largest = 0;
        [loop] for (uint d = 0; d < V_DIM; d += 8) {
            let values = slot.read(Pool.values, d);
            FOR(i, 8) largest = max(largest, magnitude(values[i]));
        }
        nonFinite[t] = largest >= magnitude(INFINITY);
    }
    GroupMemoryBarrierWithGroupSync();
    var start = keys.end;
    while (start > keys.begin && !nonFinite[start - 1 - keys.begin]) start--;
    return start;
}
#endif

#if defined(CAPPED) || defined(MASK_TYPE)
#define ADJUSTED
#endif

// A score after the soft cap and the mask. The key must be one of the sequence's.
float adjusted(float score, uint batch, uint head, uint token, uint key) {
    var result = score;
#ifdef CAPPED
    let small = exp(abs(score) * (-2 / a.softcap));
    result = (score < 0 ? -a.softcap : a.softcap) * (1 - small) / (1 + small);
#endif
#ifdef MASK_TYPE
    let strides = a.maskStrides;
    let at = wide(batch, strides.x) + wide(head, strides.y) + wide(token, strides.z) + wide(key, strides.w);
    let mask = Elements(a.mask, DType(MASK_TYPE));
    let added = isFloat(mask.type) ? mask.read(at) : mask.integer(at) != 0 ? 0 : UNSEEN;
    result = added <= UNSEEN ? UNSEEN : result + added;
#endif
    return result;
}

// Returns the softmax normaliser for a query's accumulators, including any sink, and writes the
// log-sum-exp if asked. `place` is the flat [batch, token, head] index.
float finish(float peak, float total, uint64_t place, uint head, bool writes) {
    float top = peak, rescale = 1, divisor = total;
#ifdef SINKS
    top = max(peak, a.sinks[head]);
    rescale = exp(peak - top);
    divisor = total * rescale + exp(max(a.sinks[head], 2 * UNSEEN) - top);
#endif
#ifdef LSE
    if (writes) a.lse[place] = divisor == 0 ? -INFINITY : top + log(divisor);
#endif
    return divisor == 0 ? 0 : rescale / divisor;
}

float weightOf(float score, float peak) { return score == UNSEEN ? 0 : exp(score - peak); }
