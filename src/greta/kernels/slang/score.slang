// Scoring, as intents/logits.py defines it. A workgroup takes a row, and makes one pass per
// alternative.
#include "reduce.slang"

#ifdef PORTABLE
#include "portable_mass.slang"
#define TIDY(logit) tidyLogit(logit)
#else
#define TIDY(logit) logit
#endif

static const uint BATCH = 8;  // loads in flight for each thread

struct Choice {
    float logit;
    uint token;
};

struct Row {
    Elements logits;
    uint t;

    Eight batch(uint start) {
        Eight values;
        FOR(i, BATCH) {
            let token = start + i * THREADS;
            values[i] = token < a.vocabulary ? TIDY(logits.read(token)) : -INFINITY;
        }
        return values;
    }

    // The token after `last`, in order of descending logit and then of ascending id.
    Choice after(Choice last) {
        var mine = Choice(-INFINITY, 0);
        for (uint start = t; start < a.vocabulary; start += BATCH * THREADS) {
            let values = batch(start);
            FOR(i, BATCH) {
                let token = start + i * THREADS;
                let later = values[i] < last.logit || (values[i] == last.logit && token > last.token);
                if (later && values[i] > mine.logit) mine = Choice(values[i], token);
            }
        }
        let logit = groupMax(mine.logit, t);
        return { logit, uint(-groupMax(mine.logit == logit ? -float(mine.token) : -INFINITY, t)) };
    }

    float logTotal(float peak) {
#ifdef PORTABLE
        return portableLogTotal(logits, a.vocabulary, peak, t);
#else
        float sum = 0;
        for (uint start = t; start < a.vocabulary; start += BATCH * THREADS) {
            let values = batch(start);
            FOR(i, BATCH) sum += exp(values[i] - peak);
        }
        return log(groupSum(sum, t));
#endif
    }
};

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let r = id.x + a.firstWorkgroup;
    let row = Row(floats(a.logits).from(wide(r, a.vocabulary)), t);
    let out = a.out + wide(r, 1 + a.alternatives);
    let best = a.best + wide(r, a.alternatives);
    if (t == 0) {
        for (uint i = 0; i <= a.alternatives; i++) out[i] = NAN;
        for (uint i = 0; i < a.alternatives; i++) best[i] = -1;
    }
    if (a.counts[r] < 0) return;

    var choice = row.after(Choice(INFINITY, 0));
    let peak = choice.logit;
    let logTotal = row.logTotal(peak);
    let logit = TIDY(row.logits.read(min(uint(a.tokens[r]), a.vocabulary - 1)));
    if (t == 0 && a.tokens[r] < a.vocabulary) out[0] = logit - peak - logTotal;
    [loop] for (uint i = 0; i < min(uint(a.counts[r]), a.alternatives); i++) {
        if (i > 0) choice = row.after(choice);
        if (t == 0 && choice.logit > -INFINITY) {
            best[i] = choice.token;
            out[1 + i] = choice.logit - peak - logTotal;
        }
    }
}
