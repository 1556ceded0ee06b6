// Drawing a token, as intents/sample.py defines it. A workgroup takes a row.
#include "reduce.slang"
#ifdef PORTABLE
#include "portable_mass.slang"
#endif

static const uint BATCH = 8;  // loads in flight for each thread

// Runs the statement for each of this thread's logits, which are padded with -inf.
#define EACH_LOGIT(statement) \
    for (uint start = t; start < a.vocabulary; start += BATCH * THREADS) { \
        float batch[BATCH]; \
        FOR(i, BATCH) batch[i] = at(start + i * THREADS); \
        FOR(i, BATCH) { \
            let logit = batch[i]; \
            let token = start + i * THREADS; \
            statement; \
        } \
    }

// A uniform number in [0, 1), from the first word of Philox4x32-10.
float uniformDraw(uint64_t seed, uint choice, uint position) {
    var c = uint4(position, choice, 0, 0);
    var key = uint2(uint(seed), uint(seed >> 32));
    FOR(round, 10) {
        let p0 = wide(0xD2511F53u, c.x);
        let p1 = wide(0xCD9E8D57u, c.z);
        c = uint4(uint(p1 >> 32) ^ c.y ^ key.x, uint(p1), uint(p0 >> 32) ^ c.w ^ key.y, uint(p0));
        key += uint2(0x9E3779B9u, 0xBB67AE85u);
    }
#ifdef PORTABLE
    return float(c.x >> 8) * powerOfTwo(-24);  // A division need not be exact.
#else
    return float(c.x >> 8) / 16777216.0;
#endif
}

// Maps floats to integers (ranks) in the same order. +0 and -0 have the same rank.
uint rankOf(float x) {
    let bits = asuint(x);
    return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}

groupshared float rangeTotals[THREADS];

struct Row {
    Elements logits;
    uint t;
    float peak, temperature;

#ifdef PORTABLE
#include "portable_draw.slang"
#else
    float at(uint token) { return token < a.vocabulary ? logits.read(token) : -INFINITY; }
    float weight(float logit) { return logit == peak ? 1 : exp((logit - peak) / temperature); }

    // The count, or if `weighed` the total weight, of the logits of at least this rank.
    float above(uint rank, bool weighed) {
        float sum = 0;
        EACH_LOGIT(if (rankOf(logit) >= rank) sum += weighed ? weight(logit) : 1)
        return groupSum(sum, t);
    }

    // The highest rank for which `above` reaches `wanted`, by binary search.
    uint threshold(float wanted, bool weighed) {
        uint rank = 0;
        [loop] for (uint bit = 1u << 31; bit != 0; bit >>= 1) {
            if ((rank | bit) <= rankOf(peak) && above(rank | bit, weighed) >= wanted) rank |= bit;
        }
        return rank;
    }

    // Only thread 0 returns the token.
    int draw(uint r) {
        uint least = 0;
        if (a.topK[r] > 0 && a.topK[r] < a.vocabulary) least = threshold(a.topK[r], false);
        if (a.topP[r] < 1) least = threshold(a.topP[r] * above(least, true), true);

        // Each thread sums the weights of one range of tokens. Thread 0 then finds the range, and
        // the token within it.
        let run = tiles(a.vocabulary, THREADS);
        let lightest = min(a.minP[r], 1);
        float rangeTotal = 0;
        for (uint i = 0; i < run; i++) rangeTotal += kept(t * run + i, least, lightest);
        rangeTotals[t] = rangeTotal;
        var left = groupSum(rangeTotal, t) * uniformDraw(a.seed[r], a.choice[r], a.position[r]);
        if (t != 0) return -1;

        // Rounding may leave a remainder at the end, which goes to the last token with any weight.
        uint chosen = 0;
        float within = 0;
        for (uint i = 0; i < THREADS && left >= 0; i++) {
            if (rangeTotals[i] == 0) continue;
            chosen = i;
            within = left;
            left -= rangeTotals[i];
        }
        int token = -1;
        for (uint i = chosen * run; i < (chosen + 1) * run && within >= 0; i++) {
            let one = kept(i, least, lightest);
            if (one > 0) token = i;
            within -= one;
        }
        return token;
    }

    float kept(uint token, uint least, float lightest) {
        let logit = at(token);
        let one = weight(logit);
        return rankOf(logit) >= least && one >= lightest ? one : 0;
    }

    float logTotal() {
        float sum = 0;
        EACH_LOGIT(sum += exp(logit - peak))
        return log(groupSum(sum, t));
    }
#endif

    // Sets `peak` to the largest logit, and returns its first token. It returns -1 if the row has a
    // NaN or +inf, or is all -inf.
    [mutating] int scan() {
        float best = -INFINITY;
        uint where = 0;
        EACH_LOGIT(
            // A compiler may assume that no float is NaN, so look at the bits.
            let ranked = (asuint(logit) & 0x7fffffffu) > 0x7f800000u ? INFINITY : logit;
            if (ranked > best) { best = ranked; where = token; })
        peak = groupMax(best, t);
        let first = -groupMax(best == peak ? -float(where) : -INFINITY, t);
        return (asuint(peak) & 0x7fffffffu) == 0x7f800000u ? -1 : int(first);
    }
};

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let r = id.x + a.firstWorkgroup;
    var row = Row(Rows(a.logits.address, DType.f32, a.logits.stride).row(r), t, 0, a.temperature[r]);
#ifdef PORTABLE
    row.temperature = tidy(row.temperature);
#endif
    var token = row.scan();
    let logTotal = a.logprobs != nullptr ? row.logTotal() : 0;
    if (token >= 0 && row.temperature > 0) token = row.draw(r);
    if (t != 0) return;
    a.tokens[r] = token;
    if (a.logprobs != nullptr) a.logprobs[r] = token < 0 ? NAN : row.at(max(token, 0)) - row.peak - logTotal;
}
